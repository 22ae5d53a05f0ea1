"""Draws the next tokens from logits, with the trainer's own filters and log-softmax."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.batch import to_device
from nemo_rl_lite.ops.logprobs import CHUNK_ELEMENTS, apply_temperature
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.ops.softmax import target_logprobs
from nemo_rl_lite.utils.errors import RunError

_BLOCK = 32  # uniform numbers made at once, since seeding a generator is slow
_CPU_CHUNK_ELEMENTS = 1 << 19  # of logits, so that the passes over them stay in the cache


@functools.lru_cache(maxsize=1 << 12)
def _uniforms(seed: int, block: int) -> list[float]:
    bits = np.random.PCG64(seed).advance(block * _BLOCK)
    return np.random.Generator(bits).random(_BLOCK).tolist()


def uniform_for(seed: int, index: int) -> float:
    """Returns the random number behind a request's token at `index`. Having no state, it survives any rescheduling."""
    block, offset = divmod(index, _BLOCK)
    return _uniforms(seed, block)[offset]


def _inverse_cdf(logits: Tensor, uniforms: Tensor) -> Tensor:
    weights = (logits - logits.amax(1, keepdim=True)).exp_()
    cdf = weights.cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)
    return tokens.clamp_(max=logits.shape[1] - 1)  # only NaN gets that far, and its logprob shows it


def _draw_chunk(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()
    if sampling.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        logits = apply_temperature(logits, sampling)
        if sampling.filters:
            logits.masked_fill_(logits < sampling.cutoffs(logits), -torch.inf)
        tokens = _inverse_cdf(logits, uniforms)
    return tokens[:, 0], target_logprobs(logits, tokens)


def draw_tokens(logits: Tensor, uniforms: Sequence[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Samples each sequence's next token from one uniform number, and may overwrite the logits.

    logits: (sequences, vocabulary). Returns the tokens and their logprobs, both (sequences,).
    """
    numbers = to_device(torch.tensor(uniforms, dtype=torch.float64), logits.device)
    elements = CHUNK_ELEMENTS if logits.is_cuda else _CPU_CHUNK_ELEMENTS
    rows = max(torch.get_num_threads(), elements // logits.shape[1])
    chunks = zip(logits.split(rows), numbers.split(rows), strict=True)
    drawn = [_draw_chunk(chunk, own_numbers, sampling) for chunk, own_numbers in chunks]
    tokens, logprobs = map(torch.cat, zip(*drawn, strict=True))
    if logprobs.isnan().any():
        raise RunError("the sampler's logits are not numbers; the model has diverged, so check the lr")
    return tokens, logprobs


def draw_each(logits: Tensor, uniforms: Sequence[float], samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Like `draw_tokens`, for sequences that each have sampling parameters of their own."""
    rows_by_sampling = defaultdict(list)
    for row, sampling in enumerate(samplings):
        rows_by_sampling[sampling].append(row)
    if len(rows_by_sampling) == 1:
        return draw_tokens(logits, uniforms, samplings[0])
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    for sampling, rows in rows_by_sampling.items():
        tokens[rows], logprobs[rows] = draw_tokens(logits[rows], [uniforms[row] for row in rows], sampling)
    return tokens, logprobs
