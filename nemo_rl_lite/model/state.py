"""Saves and restores a worker's part of a checkpoint. Weights are in fp32, so any precision and layout loads them."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from nemo_rl_lite.checkpoint.tensors import Part, Reader, write_parts
from nemo_rl_lite.model.optimizer import CompensatedAdamW
from nemo_rl_lite.parallel.dtensor import is_first_copy
from nemo_rl_lite.utils.compat.torch import shard_region

WEIGHT = "weight"  # a checkpoint holds a parameter as WEIGHT/NAME


def _trained(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Returns the weights to save. Frozen ones are loaded from the model's own files again."""
    return [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


@torch.no_grad()
def snapshot(model: nn.Module, optimizer: CompensatedAdamW, rank: int) -> dict[str, Part]:
    """Copies this rank's weights and optimizer state to host memory, so training can go on while they are written."""
    parts: dict[str, Part] = {}
    for name, parameter in _trained(model):
        state = optimizer.saved_state(parameter)
        offset = tuple(span.start for span in shard_region(parameter))
        if is_first_copy(parameter) and state["weight"].numel():
            for kind in (WEIGHT, *optimizer.moments_of(parameter)):
                parts[f"{kind}/{name}"] = Part(state[kind].to("cpu", copy=True), offset)
        if rank == 0:
            parts[f"step/{name}"] = Part(state["step"].to("cpu", copy=True)[None], (0,))
    return parts


@torch.no_grad()
def restore(model: nn.Module, optimizer: CompensatedAdamW, reader: Reader) -> None:
    """Loads this rank's shards of the weights and the optimizer state."""
    for name, parameter in _trained(model):
        kinds = (WEIGHT, *optimizer.moments_of(parameter))
        state = {kind: reader.read(f"{kind}/{name}", shard_region(parameter)) for kind in kinds}
        state["step"] = reader.read(f"step/{name}")[0]
        optimizer.load_state(parameter, state)


class BackgroundWrite:
    """Writes a snapshot to a file, on a thread of its own."""

    def __init__(self, path: Path, parts: dict[str, Part]) -> None:
        thread = ThreadPoolExecutor(1)
        self._writing: Future[str] = thread.submit(write_parts, path, parts)
        thread.shutdown(wait=False)

    def outcome(self, wait: bool) -> str | OSError | None:
        """Returns the file's checksum, what went wrong, or None while it is being written."""
        if not wait and not self._writing.done():
            return None
        try:
            return self._writing.result()
        except (OSError, SafetensorError) as error:
            return OSError(str(error))
