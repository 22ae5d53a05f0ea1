"""Draws vLLM's tokens as the built-in sampler does. This runs inside each vLLM worker.

vLLM's own sampler keeps a generator for each request, which on a CPU it cannot rewind after a chunk of a prefill. Its
top-p and its log-softmax also round otherwise than the trainer's.
"""

from typing import Any

from torch import Tensor

from nemo_rl_lite.ops.draw import draw_each, uniform_for
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.compat import vllm as vllm_compat


def extra_args(seed: int, sampling: Sampling) -> dict[str, Any]:
    """Returns what a request must carry for our sampler, in values that vLLM can send between processes."""
    return {"seed": seed, "sampling": (sampling.temperature, sampling.top_p, sampling.top_k)}


def draw(logits: Tensor, requests: list[vllm_compat.RunningRequest]) -> tuple[Tensor, Tensor]:
    """Returns each request's next token and its logprob."""
    uniforms = [uniform_for(request.extra_args["seed"], request.sampled_tokens) for request in requests]
    return draw_each(logits, uniforms, [Sampling(*request.extra_args["sampling"]) for request in requests])
