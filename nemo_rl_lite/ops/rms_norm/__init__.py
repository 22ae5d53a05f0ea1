"""RMSNorm as an opaque operator: neither grad mode nor torch.compile can change its summation order."""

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
    """Normalizes the last dimension in fp32.

    `unit_offset` scales by 1 + weight, as Gemma does. `round_first` rounds to the input's dtype before the weight
    is applied, as Llama does.
    """
    return _forward(x, weight, eps, unit_offset, round_first)[0]


def as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def check_parameter(x: Tensor, parameter: Tensor, name: str = "weight") -> None:
    """The kernels take bare pointers, so nothing after this would notice a mismatch."""
    found = parameter.dtype, parameter.device, parameter.shape
    if x.dtype not in DTYPES or found != (x.dtype, x.device, x.shape[-1:]):
        raise ValueError(
            f"a norm needs an fp32, bf16 or fp16 input and a {name} of its dtype, device and width; got {x.dtype} "
            f"{tuple(x.shape)} on {x.device} and {parameter.dtype} {tuple(parameter.shape)} on {parameter.device}"
        )


def _forward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("nemo_rl_lite::rms_norm", mutates_args=())
def _forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, round_first: bool) -> tuple[Tensor, Tensor]:
    check_parameter(x, weight)
    if x.numel() == 0:
        return _forward_outputs(x)
    arguments = as_rows(x), weight.contiguous(), eps, unit_offset, round_first
    if x.is_cuda:
        y, rstd = rms_norm_cuda.forward(nvrtc.launcher(rms_norm_cuda.SOURCE, x.device.index), *arguments)
    else:
        y, rstd = (rms_norm_cpu if cpu_backend.supports(x) else rms_norm_torch).forward(*arguments)
    return y.view(x.shape), rstd.view(x.shape[:-1])


@torch.library.custom_op("nemo_rl_lite::rms_norm_backward", mutates_args=())
def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        return x.new_empty(x.shape), weight.new_zeros(weight.shape)
    arguments = as_rows(dy), as_rows(x), weight.contiguous(), rstd.contiguous().view(-1), unit_offset, round_first
    if x.is_cuda:
        dx, dw = rms_norm_cuda.backward(nvrtc.launcher(rms_norm_cuda.SOURCE, x.device.index), *arguments)
    else:
        dx, dw = (rms_norm_cpu if cpu_backend.supports(x, dy) else rms_norm_torch).backward(*arguments)
    return dx.view(x.shape), dw


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, *ctx.style = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, weight, output[1])


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(dy, *ctx.saved_tensors, *ctx.style), None, None, None


_forward.register_fake(_forward_outputs)
_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
_backward.register_fake(lambda dy, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
