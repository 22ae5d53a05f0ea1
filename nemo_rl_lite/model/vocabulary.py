"""Gives a model the tokens of `policy.tokenizer.add_tokens`, and finds tokens that it was never trained to give."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

ALIGNMENT = 64  # a GPU's matmuls are several times slower on a head of an odd size
_SAME_DIRECTION = 0.99  # the cosine at which two rows are taken for copies
_NEGLIGIBLE_NORM = 0.01  # of the median row's


def resized_vocabulary(size: int, new_ids: Collection[int]) -> int:
    """Returns the size that holds the new tokens. Many models have spare rows for some."""
    needed = max(new_ids, default=0) + 1
    return size if needed <= size else math.ceil(needed / ALIGNMENT) * ALIGNMENT


@torch.no_grad()
def add_token_rows(model: PreTrainedModel, spellings: dict[int, list[int]]) -> None:
    """Resizes the embedding and the head. A new token gets the mean row of those that spelt it, and padding of all."""
    if not spellings:
        return
    old_size = model.config.get_text_config().vocab_size
    size = resized_vocabulary(old_size, spellings)
    if size > old_size:
        with torch.random.fork_rng(devices=[]):  # it draws rows that are overwritten below
            model.resize_token_embeddings(size, mean_resizing=False)
    for table in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        table[old_size:] = table[:old_size].mean(0)
        for token, pieces in spellings.items():
            table[token] = table[pieces or slice(old_size)].mean(0)


@torch.no_grad()
def untrained_rows(head: Tensor, tokens: Sequence[int]) -> list[int]:
    """Returns those of the tokens whose row in the head cannot tell them from other tokens.

    Tokens that pretraining never saw all get the same gradient, so their rows end as zeros or as copies of each other.
    """
    norms = head.norm(dim=1)
    untrained = []
    for token in tokens:
        cosines = (head @ head[token]) / (norms * norms[token]).clamp(min=1e-30)
        cosines[token] = 0
        if norms[token] < _NEGLIGIBLE_NORM * norms.median() or cosines.max() > _SAME_DIRECTION:
            untrained.append(token)
    return untrained
