"""A list of packs that is cheap to send to a worker."""

from collections.abc import Callable
from typing import Any

import torch

from nemo_rl_lite.batch import Pack

_TENSORS = ("input_ids", "position_ids", "predictors", "targets", "routes")


def _converted(fields: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    values = {name: convert(value) for name, value in fields["values"].items()}
    tensors = {name: convert(fields[name]) for name in _TENSORS if fields[name] is not None}
    return fields | tensors | {"values": values}


def _unpickled(packs: list[dict[str, Any]]) -> list[Pack]:
    return [Pack(**_converted(fields, torch.tensor)) for fields in packs]  # copies, since Ray's arrays are read-only


class PackList(list[Pack]):
    """Is pickled with arrays in place of tensors, since torch pickles each tensor by a slow `torch.save`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, ([_converted(vars(pack), torch.Tensor.numpy) for pack in self],)
