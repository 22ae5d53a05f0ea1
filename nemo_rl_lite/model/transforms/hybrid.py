"""Lets hybrid models run on a CPU where their GPU kernels (fla, causal_conv1d, mamba_ssm) are installed.

transformers then calls those kernels whatever the device. But the probe runs on the CPU, and so may a whole job.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from nemo_rl_lite.utils.compat.transformers import torch_fallback, unwrap_kernel_layer


def _replaced_function(entry: object) -> Callable[..., Any] | None:
    """Returns the PyTorch function that a global of a model's file replaces, if that global is a GPU kernel."""
    return torch_fallback(unwrap_kernel_layer(entry))


def _dispatch_by_device(kernel: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    accepted = inspect.signature(fallback).parameters

    @functools.wraps(fallback)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(value, Tensor) and value.is_cuda for value in (*arguments, *options.values())):
            return kernel(*arguments, **options)
        return fallback(*arguments, **{name: value for name, value in options.items() if name in accepted})

    return dispatch


def keep_gpu_kernels_to_gpus(model: nn.Module) -> None:
    """Makes the model's source files call a GPU kernel only for CUDA tensors. This lasts for the process."""
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    for source in sources:
        if source is None or not source.__name__.startswith("transformers.models."):
            continue
        for name, entry in list(vars(source).items()):
            fallback = _replaced_function(entry)
            if fallback is not None:
                setattr(source, name, _dispatch_by_device(entry, fallback))
