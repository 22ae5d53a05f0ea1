"""The largest logits at each token, computed in chunks so that the full logits are never held."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_lite.ops.logprobs import LogitTransform, head_chunks, head_logits
from nemo_rl_lite.ops.softmax import WHOLE, Softmax


class TopK(NamedTuple):
    """Each token's k largest logits."""

    logits: Tensor  # fp32 (tokens, k), largest first
    token_ids: Tensor  # (tokens, k)
    log_normalizer: Tensor  # (tokens,): over the whole vocabulary, so a logit minus this is a logprob


@torch.no_grad()
def top_k_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, k: int, softmax: Softmax = WHOLE
) -> TopK:
    """Computes each token's k largest logits, without a gradient.

    hidden: (tokens, hidden). weight: (vocabulary, hidden). bias: (vocabulary,).
    """
    result = TopK(
        logits=hidden.new_empty(len(hidden), k, dtype=torch.float32),
        token_ids=hidden.new_empty(len(hidden), k, dtype=torch.int64),
        log_normalizer=hidden.new_empty(len(hidden), dtype=torch.float32),
    )
    weight = weight.to(hidden.dtype)
    for chunk in head_chunks(hidden, weight):
        logits = head_logits(hidden[chunk], weight, bias, transform)
        result.logits[chunk], result.token_ids[chunk] = softmax.largest(logits, k)
        result.log_normalizer[chunk] = softmax.log_normalizer(logits)
        del logits  # or two chunks would be in memory at once
    return result
