"""Reads and writes a model's weight files in transformers' format, a few tensors at a time."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 5 * 10**9  # the writer holds one shard in memory


class WeightFiles:
    """A checkpoint's tensors, under the names that its files give them."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self.meta: dict[str, Tensor] = {}
        self._path_of: dict[str, str] = {}
        self._unpickled: dict[str, Tensor] = {}  # a .bin file is slow to open, so it stays mapped
        for path in paths:
            if path.endswith(".safetensors"):
                tensors = load_state_dict(path, map_location="meta")
                self._path_of |= dict.fromkeys(tensors, path)
            else:
                tensors = load_state_dict(path)
                self._unpickled |= tensors
            for name, tensor in tensors.items():
                self.meta[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    @property
    def can_be_mapped(self) -> bool:
        """False for the .bin format of torch before 1.6, which has been read whole."""
        return all(path.endswith(".safetensors") or zipfile.is_zipfile(path) for path in self.paths)

    def reader(self) -> Callable[[str], Tensor]:
        """Returns a function that maps a tensor into memory. The pages count as ours until it and they are dropped."""
        opened = functools.cache(functools.partial(safe_open, framework="pt"))

        def read(name: str) -> Tensor:
            if name in self._unpickled:
                return self._unpickled[name]
            return opened(self._path_of[name]).get_tensor(name)

        return read


def write_weight_files(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes tensors as they come: in one file, or in shards with an index."""
    written: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    total_bytes = 0

    def flush() -> None:
        path = folder / f"shard-{len(written)}"  # its real name has the number of shards
        save_file(shard, path, {"format": "pt"})
        written[path] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = tensor.contiguous()
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    if len(written) == 1:
        next(iter(written)).rename(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(written.items(), start=1):
        file_name = f"model-{number:05d}-of-{len(written):05d}.safetensors"
        path.rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
