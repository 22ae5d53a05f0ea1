"""torch's private APIs for a tensor subclass that handles operators itself. Tested with the torch that we allow."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class StoragelessTensor(Tensor):
    """A CPU tensor with a shape and no memory. A subclass gets every operator in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, meta: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )


def changes_arguments(operator: Any) -> bool:
    """Tells whether an operator works in place. Only its schema says so."""
    return operator._schema.is_mutable


def find_nested(kind: type, nested: Any) -> list[Any]:
    """Returns the values of this type in nested tuples, lists and dicts."""
    return [value for value in tree_leaves(nested) if isinstance(value, kind)]


def map_nested(kind: type, convert: Callable[[Any], Any], nested: Any) -> Any:
    """Converts the values of this type in nested tuples, lists and dicts."""
    return tree_map_only(kind, convert, nested)
