"""Replaces a module's `forward`. Its parameters and their names stay as they were."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor


@functools.cache
def _subclass(base: type, forward: Callable[..., Tensor]) -> type:
    return type(base.__name__, (base,), {"forward": forward})


def replace_forward(module: Any, forward: Callable[..., Tensor]) -> None:
    """Moves the module to a subclass. With an attribute of each module, torch.compile would recompile every layer."""
    module.__class__ = _subclass(module.__class__, forward)
