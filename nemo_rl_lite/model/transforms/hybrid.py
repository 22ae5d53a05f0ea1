"""Lets hybrid models run on a CPU where their GPU kernels (fla, causal_conv1d, mamba_ssm) are installed.

transformers then calls those kernels whatever the device. But the probe runs on the CPU, and so may a whole job.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn


def _replaced_function(entry: object) -> Callable[..., Any] | None:
    """The PyTorch function that `use_kernel_func_from_hub_with_fallback` has put a package's kernel in place of."""
    if isinstance(entry, nn.Module):  # where the package `kernels` is installed, it wraps the function in one
        entry = _captured(type(entry).forward).get("func")
    captured = _captured(entry)
    return captured.get("torch_function") if captured.get("is_new_implementation") else None


def _captured(function: object) -> dict[str, Any]:
    if not isinstance(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _by_device(kernel: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    known = inspect.signature(plain).parameters

    @functools.wraps(plain)
    def call(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(value, Tensor) and value.is_cuda for value in (*arguments, *options.values())):
            return kernel(*arguments, **options)
        return plain(*arguments, **{name: value for name, value in options.items() if name in known})

    return call


def keep_gpu_kernels_to_gpus(model: nn.Module) -> None:
    """Makes the model's source files choose by their tensors' device. This lasts for the process."""
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        if source and source.__name__.startswith("transformers.models."):
            for name, entry in list(vars(source).items()):
                if plain := _replaced_function(entry):
                    setattr(source, name, _by_device(entry, plain))
