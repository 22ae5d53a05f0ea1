"""Writes and reads a checkpoint's tensors: one safetensors file for each rank, with each part's offset in the whole.

torch.distributed.checkpoint is not used. It keeps its index in a pickle, whose loading can run code, and it plans
through collectives, which a background thread cannot share with training.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import sync

Region = tuple[slice, ...]  # a slice for each dimension of the whole tensor


class Part(NamedTuple):
    """One rank's shard of a tensor, and where it starts in each dimension of the whole."""

    tensor: Tensor
    offset: tuple[int, ...]


class _SavedPart(NamedTuple):
    data: Any  # safetensors' lazy slice, which reads only what is indexed
    region: Region


def file_name(rank: int) -> str:
    return f"rank_{rank}.safetensors"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_or_error(path: Path) -> str | OSError:
    try:
        return sha256(path)
    except OSError as error:
        return error


def checksums_of(files: list[Path]) -> list[str | OSError]:
    """Hashes files in parallel. A file that cannot be read gives its error instead."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(_checksum_or_error, files))


def write_parts(path: Path, parts: dict[str, Part]) -> str:
    """Writes one rank's file, flushes it to the disk, and returns its checksum."""
    tensors = {name: part.tensor for name, part in parts.items()}
    offsets = {name: part.offset for name, part in parts.items()}
    save_file(tensors, path, {"offsets": json.dumps(offsets)})
    sync(path)
    return sha256(path)


class Reader:
    """Reads any region of a saved tensor, from whichever ranks' parts overlap it."""

    def __init__(self, files: list[Path]) -> None:
        self._parts: dict[str, list[_SavedPart]] = defaultdict(list)
        for path in files:
            file = safe_open(path, "pt")
            offsets = json.loads(file.metadata()["offsets"])
            for name, offset in offsets.items():
                data = file.get_slice(name)
                region = tuple(slice(start, start + size) for start, size in zip(offset, data.get_shape(), strict=True))
                self._parts[name].append(_SavedPart(data, region))

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def shape(self, name: str) -> list[int]:
        regions = [part.region for part in self._parts[name]]
        shape = []
        for spans in zip(*regions, strict=True):
            shape.append(max(span.stop for span in spans))
        return shape

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a region of a tensor, by default all of it."""
        if name not in self:
            raise InputError(f"the checkpoint has no tensor {name}, which this model needs")
        if not region:
            region = tuple(slice(0, size) for size in self.shape(name))
        result = torch.empty(_sizes(region))
        filled = 0
        for part in self._parts[name]:
            overlap = _intersection(region, part.region)
            sizes = _sizes(overlap)
            if all(size > 0 for size in sizes):
                result[_relative(overlap, region)] = part.data[_relative(overlap, part.region)]
                filled += math.prod(sizes)
        if filled != result.numel():
            raise InputError(f"the checkpoint's {name} has the shape {self.shape(name)}, which is not this model's")
        return result


def _sizes(region: Region) -> list[int]:
    return [span.stop - span.start for span in region]


def _intersection(first: Region, second: Region) -> Region:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _relative(inner: Region, outer: Region) -> Region:
    """Expresses `inner` as an index into a tensor that holds only `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
