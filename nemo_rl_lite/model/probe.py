"""Turns a stock model into a LogprobModel, checking each change against the stock forward on a few tokens.

A model that cannot share a pack runs one sequence at a time. One that cannot be scored rightly at all is refused.
"""

import itertools
import re

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemo_rl_lite.batch import Group, build_pack
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.pretrained import fastest_stock_attention
from nemo_rl_lite.model.transforms import attention
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.utils.errors import InputError, summarize

TOLERANCE = 1e-3  # of the logits' standard deviation; fp32 rounding stays about a hundred times below it
BF16_TOLERANCE = 0.1  # a wrong split is off by about the deviation itself


class Probe:
    """Two small groups of distinct tokens, and what the stock model makes of them, one sequence at a time."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        vocabulary = model.get_input_embeddings().weight.shape[0]
        ids = (token % vocabulary for token in itertools.count(vocabulary // 3))  # special tokens lie at the ends
        runs = [list(itertools.islice(ids, length)) for length in (5, 3, 2, 3, 4, 4)]
        self.groups = [Group(runs[0], runs[1:3]), Group(runs[3], runs[4:])]
        logits = torch.cat(
            [
                model(torch.tensor([[*group.prompt, *reply]]), use_cache=False).logits[0, len(group.prompt) - 1 : -1]
                for group in self.groups
                for reply in group.continuations
            ]
        )
        self.expected = logits.log_softmax(1).gather(1, build_pack(self.groups).targets[:, None])[:, 0]
        self.spread = logits.std().item()

    @torch.enable_grad()
    def check(self, lm: LogprobModel) -> None:
        embedded: list[tuple[Tensor, Tensor]] = []

        def watch(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            embedded.append((inputs[0], output))
            return output.clone()

        pack = build_pack(self.groups, lm.shares_prompts)
        with lm.model.get_input_embeddings().register_forward_hook(watch):
            logprobs = lm(pack).logprobs

        # A gradient shows the faintest leak exactly, where a tolerance would let it pass.
        prompt, reply = self.groups[-1].prompt, self.groups[-1].continuations[-1]
        gradients = torch.autograd.grad(logprobs[1 - len(reply)], [output for _, output in embedded])
        for (ids, _), gradient in zip(embedded, gradients, strict=True):
            if not set(ids[gradient.ne(0).any(-1)].tolist()) <= {*prompt, reply[0]}:
                raise ValueError(
                    "its layers carry state from one sequence into the next"
                    if lm.shares_prompts
                    else "a token's logprob depends on later tokens, so it is not causal"
                )
        with torch.no_grad():  # a model that keeps its last activations could not be copied with a graph behind them
            error = (lm(pack).logprobs - self.expected).abs().max().item()
        if not error <= TOLERANCE * self.spread + 1e-5:
            raise ValueError(f"its logprobs differ from the stock forward's by {error:.2g}")

    @torch.no_grad()
    def check_split(self, lm: LogprobModel, device: torch.device) -> None:
        """For a model whose layers or rows are split over ranks. Every rank must call this."""
        try:
            # A pack for each group, so that a sequence is longer than one rank's share of the rows.
            packs = [build_pack([group], lm.shares_prompts).to(device) for group in self.groups]
            logprobs = torch.cat([lm(pack).logprobs for pack in packs])
            error = (logprobs.cpu() - self.expected).abs().mean().item()
            if not error <= (TOLERANCE if lm.compute == torch.float32 else BF16_TOLERANCE) * self.spread + 1e-5:
                raise ValueError(f"its logprobs differ from the stock forward's by {error:.2g}")
        except (dist.DistError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"{type(lm.model).__name__} cannot run as {lm.dims}: {summarize(error)}. "
                "Set policy.dtensor_cfg.tensor_parallel_size and context_parallel_size to 1"
            ) from error


@torch.no_grad()
def _find_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """Feeds large values through whatever follows the head, and finds the config's numbers that explain the result."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise ValueError("its output head is not a linear layer")
    ramp = torch.linspace(-100, 100, head.out_features)
    with head.register_forward_hook(lambda _, inputs, output: ramp.expand_as(output).clone()):
        observed = model(torch.tensor([[3, 4, 5]]), use_cache=False).logits[0, -1]

    numbers = [
        float(value)
        for key, value in model.config.get_text_config().to_dict().items()
        if re.search("logit|lm_head|output_mult", key) and type(value) in (int, float) and value > 0
    ]
    for scale, softcap in itertools.product([1.0, *numbers, *(1 / n for n in numbers)], [None, *numbers]):
        transform = LogitTransform(scale, softcap)
        if observed.shape == ramp.shape and torch.allclose(transform.apply_(ramp.clone()), observed, atol=1e-5):
            return transform
    raise ValueError("it changes its logits by more than a scale and a softcap")


def _length_dependence(model: PreTrainedModel, max_length: int) -> str | None:
    """What would make a token's result depend on the pack's length. A short probe cannot see these."""
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention temperature depends on a token's place in the input"
    rope = [(key.rpartition(".")[2], value) for key, value in leaves(getattr(config, "rope_parameters", None))]
    if ("rope_type", "dynamic") in rope or ("rope_type", "longrope") in rope:
        originals = [value for key, value in rope if key == "original_max_position_embeddings"]
        limit = min([config.max_position_embeddings, *originals])
        if max_length > limit:
            return f"its RoPE changes with the length past {limit} tokens, and policy.max_total_sequence_length is more"
    return None


def _share_prompts(model: PreTrainedModel, transform: LogitTransform, probe: Probe, max_length: int) -> LogprobModel:
    if reason := _length_dependence(model, max_length):
        raise ValueError(reason)
    model.set_attn_implementation(attention.IMPLEMENTATION)
    if model.config._attn_implementation != attention.IMPLEMENTATION:
        raise ValueError("it does not use transformers' attention interface")
    lm = LogprobModel(model, transform, shares_prompts=True)
    probe.check(lm)
    return lm


def _keep_apart(model: PreTrainedModel, transform: LogitTransform, probe: Probe) -> LogprobModel:
    model.set_attn_implementation(fastest_stock_attention(model))
    lm = LogprobModel(model, transform, shares_prompts=False)
    probe.check(lm)
    return lm


def build_logprob_model(model: PreTrainedModel, max_length: int) -> tuple[LogprobModel, list[str], Probe]:
    """Takes an fp32 model on the CPU with eager attention, and patches it. Also returns what to tell the user."""
    # Hundreds of architectures can fail in any way here, and every failure has the same answer.
    try:
        versions = [parameter._version for parameter in model.eval().parameters()]
        probe, transform = Probe(model), _find_logit_transform(model)
        if versions != [parameter._version for parameter in model.parameters()]:
            raise ValueError("its forward pass changes its weights")
        norms = patch_norms(model)
        try:
            lm, layout = _share_prompts(model, transform, probe, max_length), "packs with each prompt stored once"
        except Exception as error:
            lm = _keep_apart(model, transform, probe)
            reason = "it works on the attention mask itself" if "PackMask" in str(error) else summarize(error)
            layout = f"one sequence at a time, since this model cannot share a pack: {reason}"
    except Exception as error:
        raise InputError(f"{type(model).__name__} is not supported: {summarize(error)}") from error
    return lm, [f"Norms: {norms}", f"Layout: {layout}"], probe
