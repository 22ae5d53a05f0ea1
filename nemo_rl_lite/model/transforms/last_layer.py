"""Runs the last layer only at the tokens that the head reads. At the others, only its keys and values are needed."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.attention import LAST_LAYER

_TOKENS = -2  # the dimension
# Modules that map each token on its own, and feed no key or value. The probe checks that they do so in a given model.
_TOKENWISE = {"q_proj", "o_proj", "out_proj", "c_proj", "dense", "mlp", "feed_forward", "block_sparse_moe"}


def _tokenwise_modules(parent: nn.Module) -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if name in _TOKENWISE:
            yield child
        else:
            yield from _tokenwise_modules(child)


def _select(lm: LogprobModel, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if lm.read_tokens is None:
        return inputs
    x, *others = inputs
    return x.index_select(_TOKENS, lm.read_tokens.indices), *others


def _spread(lm: LogprobModel, filler: float, _: nn.Module, __: Any, y: Any) -> Any:
    if lm.read_tokens is None:
        return y
    if not isinstance(y, Tensor):
        raise TypeError("one of its modules returns more than a tensor")
    shape = list(y.shape)
    shape[_TOKENS] = lm.read_tokens.pack_length
    return y.new_full(shape, filler).index_copy(_TOKENS, lm.read_tokens.indices, y)


def skip_unread_tokens(lm: LogprobModel, filler: float = 0.0) -> ExitStack:
    """Makes the last layer skip unread tokens, where its modules then give `filler`. Closing the result undoes it."""
    layer = find_layers(lm)[-1]
    undo = ExitStack()
    lm.skipping_modules = list(_tokenwise_modules(layer))
    undo.callback(lm.skipping_modules.clear)
    for module in lm.skipping_modules:
        undo.enter_context(module.register_forward_pre_hook(functools.partial(_select, lm)))
        undo.enter_context(module.register_forward_hook(functools.partial(_spread, lm, filler)))
    for module in layer.modules():
        setattr(module, LAST_LAYER, True)
        undo.callback(delattr, module, LAST_LAYER)
    return undo
