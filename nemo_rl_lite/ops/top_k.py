"""The largest logits at each token, computed in chunks so that the full logits are never held."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.logprobs import LogitTransform, _head_chunks, _logits, _operand


class TopK(NamedTuple):
    logits: Tensor  # fp32 (tokens, k), largest first
    token_ids: Tensor  # (tokens, k)
    log_normalizer: Tensor  # (tokens,): over the whole vocabulary, so a logit minus this is a logprob


@torch.no_grad()
def top_k_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, k: int) -> TopK:
    """Projects `hidden` (tokens, features) by `weight` (vocabulary, features), and keeps each token's top k."""
    result = TopK(
        logits=hidden.new_empty(len(hidden), k, dtype=torch.float32),
        token_ids=hidden.new_empty(len(hidden), k, dtype=torch.int64),
        log_normalizer=hidden.new_empty(len(hidden), dtype=torch.float32),
    )
    weight = _operand(weight.to(hidden.dtype))
    hidden = _operand(hidden)
    for chunk in _head_chunks(hidden, weight):
        logits = _logits(hidden[chunk], weight, bias, transform)
        result.logits[chunk], result.token_ids[chunk] = logits.topk(k)
        result.log_normalizer[chunk] = logits.logsumexp(1)
        del logits  # or two chunks would be held at once
    return result
