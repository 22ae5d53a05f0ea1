"""Tensors that stay in a checkpoint's files, and are read anew by each operator that needs their values.

An operator that only rearranges values is recorded and not run. So transformers renames, fuses and ties such weights
with no memory, and a model of them runs forward and backward with about one weight in memory at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import heap
from nemo_rl_lite.parallel.dtensor import gathered
from nemo_rl_lite.utils.compat.torch_dispatch import StoragelessTensor, changes_arguments, find_nested, map_nested

aten = torch.ops.aten
_JOINS = (aten.cat.default, aten.stack.default)
_COPIES = (*_JOINS, aten.clone.default, aten._unsafe_view.default)  # the last follows the copy in a reshape
_RECENT_COPIES = 2  # a loop over experts takes a slice of each of two fused weights in turn


class Files(Protocol):
    """Named tensors on a disk."""

    meta: dict[str, Tensor]

    def reader(self) -> Callable[[str], Tensor]: ...


@dataclass(eq=False)
class _Stored:
    """The source of a tensor that is in the files."""

    name: str
    changed: Tensor | None = None  # its values, kept in memory once an operator has written to them


@dataclass(eq=False)
class _Rearranged:
    """The source of a tensor that an operator makes of other lazy ones."""

    operator: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    index: int | None  # among the operator's results, if it has several
    changed: Tensor | None = None

    def run(self, value_of: Callable[["LazyTensor"], Tensor]) -> Tensor:
        result = self.operator(*map_nested(LazyTensor, value_of, self.arguments), **self.options)
        return result if self.index is None else result[self.index]


@dataclass
class _Checkpoint:
    files: Files
    recent_copies: dict[_Rearranged, Tensor] = field(default_factory=dict)


class LazyTensor(StoragelessTensor):
    checkpoint: _Checkpoint
    source: _Stored | _Rearranged
    memory: Tensor | None = None

    @classmethod
    def of(cls, checkpoint: _Checkpoint, source: _Stored | _Rearranged, meta: Tensor) -> "LazyTensor":
        tensor = cls.like(meta)
        tensor.checkpoint = checkpoint
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        tensors = find_nested(Tensor, (arguments, options))
        if operator in (aten.detach.default, aten.alias.default):
            return cls.of(tensors[0].checkpoint, tensors[0].source, tensors[0])
        if (operator.is_view or operator in _COPIES) and all(isinstance(tensor, cls) for tensor in tensors):
            return _record(tensors[0].checkpoint, operator, arguments, options)
        if changes_arguments(operator) and isinstance(arguments[0], cls):
            _keep_in_memory(arguments[0])
        arguments, options = map_nested(cls, _read, (arguments, options))
        return operator(*arguments, **options)

    def data_ptr(self) -> int:
        """Reads the values for one of our CPU kernels. They stay in memory for as long as this object lives."""
        if self.memory is None:
            self.memory = _read(self)
        if self.memory.stride() != self.stride():
            self.memory = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype).copy_(self.memory)
        return self.memory.data_ptr()


def lazy_tensors(files: Files) -> dict[str, Tensor]:
    """Returns the files' tensors. Those of floats read as fp32."""
    checkpoint = _Checkpoint(files)
    return {
        name: LazyTensor.of(checkpoint, _Stored(name), meta.float() if meta.is_floating_point() else meta)
        for name, meta in files.meta.items()
    }


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _record(checkpoint: _Checkpoint, operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
    def result(meta: Tensor, index: int | None) -> LazyTensor:
        return LazyTensor.of(checkpoint, _Rearranged(operator, arguments, options, index), meta)

    metas = operator(*map_nested(LazyTensor, _on_meta, arguments), **options)
    if isinstance(metas, Tensor):
        return result(metas, None)
    return [result(meta, index) for index, meta in enumerate(metas)]


def _keep_in_memory(tensor: LazyTensor) -> None:
    source = tensor.source
    if isinstance(source, _Rearranged) and source.operator.is_view:
        _keep_in_memory(source.arguments[0])
    elif source.changed is None:
        source.changed = read(tensor).clone()


def read(tensor: Tensor) -> Tensor:
    """Returns a lazy tensor's values, or any other tensor as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    values = _read(tensor)
    tensor.checkpoint.recent_copies.clear()
    return values


def whole_on_host(weight: Tensor) -> Tensor:
    """Returns a copy of all of a sharded or lazy weight. Every rank must call this."""
    return gathered(read(weight.detach()), weight.dtype).to("cpu", copy=True)


def _read(tensor: LazyTensor) -> Tensor:
    return _values(tensor.checkpoint.files.reader(), tensor).to(tensor.dtype)


def _values(read_stored: Callable[[str], Tensor], tensor: LazyTensor) -> Tensor:
    """Computes a tensor. A view of a stored one keeps the file's dtype, so that only the part in view is read."""
    source = tensor.source
    if source.changed is not None:
        return source.changed
    if isinstance(source, _Stored):
        return read_stored(source.name).contiguous()
    if source.operator.is_view:
        return source.run(functools.partial(_values, read_stored))
    recent = tensor.checkpoint.recent_copies
    if source not in recent:
        if len(recent) >= _RECENT_COPIES:
            del recent[next(iter(recent))]
        recent[source] = _copy_into(heap.empty(*tensor.shape, dtype=tensor.dtype), read_stored, tensor)
    return recent[source]


def _copy_into(out: Tensor, read_stored: Callable[[str], Tensor], tensor: LazyTensor) -> Tensor:
    """Computes a tensor in `out`. Joined parts go straight to their places, so each expert is copied only once."""
    source = tensor.source
    if isinstance(source, _Stored) or source.changed is not None:
        return out.copy_(_values(read_stored, tensor))
    if source.operator not in _JOINS:
        return out.copy_(source.run(functools.partial(_values, read_stored)))
    parts = source.arguments[0]
    dim = source.arguments[1] if len(source.arguments) > 1 else 0
    is_stack = source.operator is aten.stack.default
    places = out.unbind(dim) if is_stack else out.split([part.shape[dim] for part in parts], dim)
    for part, place in zip(parts, places, strict=True):
        _copy_into(place, read_stored, part)
    return out


def stored_names(tensor: Tensor) -> set[str]:
    """Returns the names of the files' tensors that a tensor is made of. One that is not lazy has none."""
    if not isinstance(tensor, LazyTensor):
        return set()
    if isinstance(tensor.source, _Stored):
        return {tensor.source.name}
    return {name for part in find_nested(LazyTensor, tensor.source.arguments) for name in stored_names(part)}


def _replay(leaves: dict[str, Tensor], dtype: torch.dtype, tensor: LazyTensor) -> Tensor:
    """Rearranges uninitialized tensors, which it adds to `leaves`, as the stored ones were."""
    if isinstance(tensor.source, _Rearranged):
        return tensor.source.run(functools.partial(_replay, leaves, dtype))
    return leaves.setdefault(tensor.source.name, torch.empty(tensor.shape, dtype=dtype, requires_grad=True))


@torch.enable_grad()
def as_stored(replacements: list[tuple[LazyTensor, Tensor]]) -> dict[str, Tensor]:
    """Returns what the files would hold if each lazy tensor had these values. They must cover whole stored tensors.

    A rearrangement's backward pass is its inverse, so autograd undoes whatever transformers did.
    """
    stored = {}
    leaves: dict[str, Tensor] = {}
    for tensor, values in replacements:
        if isinstance(tensor.source, _Stored):
            stored[tensor.source.name] = values
        else:
            _replay(leaves, values.dtype, tensor).backward(values)
    return stored | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
