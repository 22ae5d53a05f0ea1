"""RMSNorm as an opaque operator, so that neither grad mode nor torch.compile can change its summation order."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.ops.backends import cpu as cpu_backend
from nemo_rl_lite.ops.backends import nvrtc
from nemo_rl_lite.ops.rms_norm import cpu as rms_norm_cpu
from nemo_rl_lite.ops.rms_norm import cuda as rms_norm_cuda
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, unit_offset: bool = False, round_first: bool = False) -> Tensor:
    """Applies RMSNorm to the last dimension, computing in fp32.

    x: (..., hidden). weight: (hidden,). Returns x's shape and dtype.
    `unit_offset` scales by 1 + weight, as Gemma does. `round_first` rounds to the input's dtype before the weight
    is applied, as Llama does.
    """
    y, _ = _forward(x, weight, eps, unit_offset, round_first)
    return y


def as_matrix(x: Tensor) -> Tensor:
    """Flattens (..., hidden) to a contiguous (tokens, hidden)."""
    return x.contiguous().view(-1, x.shape[-1])


def check_parameter(x: Tensor, parameter: Tensor, name: str = "weight") -> None:
    """Raises ValueError unless a norm's parameter fits its input. The kernels take raw pointers, and check nothing."""
    fits = parameter.dtype == x.dtype and parameter.device == x.device and parameter.shape == x.shape[-1:]
    if x.dtype not in DTYPES or not fits:
        raise ValueError(
            f"a norm needs an fp32, bf16 or fp16 input and a {name} of its dtype, device and width; got {x.dtype} "
            f"{tuple(x.shape)} on {x.device} and {parameter.dtype} {tuple(parameter.shape)} on {parameter.device}"
        )


@torch.library.custom_op("nemo_rl_lite::rms_norm", mutates_args=())
def _forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    """Returns y and each token's rstd, which is 1 / sqrt(mean(x^2) + eps)."""
    check_parameter(x, weight)
    if x.numel() == 0:
        return _fake_forward(x)
    arguments = (as_matrix(x), weight.contiguous(), eps, unit_offset, round_first)
    if x.is_cuda:
        launch = nvrtc.launcher(rms_norm_cuda.SOURCE, x.device.index)
        y, rstd = rms_norm_cuda.forward(launch, *arguments)
    elif cpu_backend.supports(x):
        y, rstd = rms_norm_cpu.forward(*arguments)
    else:
        y, rstd = rms_norm_torch.forward(*arguments)
    return y.view(x.shape), rstd.view(x.shape[:-1])


@torch.library.custom_op("nemo_rl_lite::rms_norm_backward", mutates_args=())
def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the weight."""
    if x.numel() == 0:
        return x.new_empty(x.shape), weight.new_zeros(weight.shape)
    rstd = rstd.contiguous().view(-1)
    arguments = (as_matrix(dy), as_matrix(x), weight.contiguous(), rstd, unit_offset, round_first)
    if x.is_cuda:
        launch = nvrtc.launcher(rms_norm_cuda.SOURCE, x.device.index)
        dx, dw = rms_norm_cuda.backward(launch, *arguments)
    elif cpu_backend.supports(x) and dy.dtype == x.dtype:
        dx, dw = rms_norm_cpu.backward(*arguments)
    else:
        dx, dw = rms_norm_torch.backward(*arguments)
    return dx.view(x.shape), dw


def _fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _fake_backward(dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, unit_offset, round_first = inputs
    _, rstd = output
    ctx.unit_offset = unit_offset
    ctx.round_first = round_first
    ctx.mark_non_differentiable(rstd)
    ctx.save_for_backward(x, weight, rstd)


def _gradients(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    dx, dw = _backward(dy, x, weight, rstd, ctx.unit_offset, ctx.round_first)
    return dx, dw, None, None, None


_forward.register_fake(_fake_forward)
_forward.register_autograd(_gradients, setup_context=_setup_context)
_backward.register_fake(_fake_backward)
