"""A checkpoint's tensors: one safetensors file a rank, which says where each of its parts lies in the whole.

torch.distributed.checkpoint keeps its index in a pickle, whose loading can run code, and plans through collectives,
which a background thread cannot share with training.
"""

import hashlib
import json
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import sync


class Part(NamedTuple):
    tensor: Tensor
    offset: tuple[int, ...]


def file_name(rank: int) -> str:
    return f"rank_{rank}.safetensors"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums_of(files: list[Path]) -> list[str | OSError]:
    """Each file's checksum, or what kept it from being read."""
    with ThreadPoolExecutor() as threads:
        hashing = [threads.submit(sha256, file) for file in files]
    return [error if isinstance(error := one.exception(), OSError) else one.result() for one in hashing]


def write_parts(path: Path, parts: dict[str, Part]) -> str:
    """Returns the file's checksum once it is on the disk."""
    offsets = json.dumps({name: part.offset for name, part in parts.items()})
    save_file({name: part.tensor for name, part in parts.items()}, path, {"offsets": offsets})
    sync(path)
    return sha256(path)


class Reader:
    """Reads any region of a saved tensor, from whichever ranks' parts overlap it."""

    def __init__(self, files: list[Path]) -> None:
        self._parts: dict[str, list[tuple[Any, list[int]]]] = defaultdict(list)
        for path in files:
            file = safe_open(path, "pt")
            for name, offset in json.loads(file.metadata()["offsets"]).items():
                self._parts[name].append((file.get_slice(name), offset))

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def _shape(self, name: str) -> list[int]:
        ends = [map(sum, zip(offset, part.get_shape(), strict=True)) for part, offset in self._parts[name]]
        return [max(along) for along in zip(*ends, strict=True)]

    def read(self, name: str, region: tuple[slice, ...] | None = None) -> Tensor:
        if name not in self:
            raise InputError(f"the checkpoint has no tensor {name}, which this model needs")
        region = region or tuple(slice(0, size) for size in self._shape(name))
        result, filled = torch.empty([span.stop - span.start for span in region]), 0
        for part, offset in self._parts[name]:
            spans = zip(region, offset, part.get_shape(), strict=True)
            overlap = [(max(span.start, at), min(span.stop, at + size)) for span, at, size in spans]
            if all(start < stop for start, stop in overlap):
                result[_within(overlap, [span.start for span in region])] = part[_within(overlap, offset)]
                filled += math.prod(stop - start for start, stop in overlap)
        if filled != result.numel():
            raise InputError(f"the checkpoint's {name} has the shape {self._shape(name)}, which is not this model's")
        return result


def _within(overlap: list[tuple[int, int]], origin: list[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(overlap, origin, strict=True))
