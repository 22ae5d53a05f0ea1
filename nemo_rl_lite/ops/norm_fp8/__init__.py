"""RMSNorm and LayerNorm as opaque operators that also give their result in FP8, for the linear layers that follow."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.ops.fp8 import Quantized
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import cuda as norm_fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import pytorch as norm_fp8_torch
from nemo_rl_lite.ops.norm_fp8.cuda import new_outputs, new_statistic
from nemo_rl_lite.ops.rms_norm import as_rows, check_parameter


def rms_norm_fp8(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, *, unit_offset: bool = False, round_first: bool = False
) -> tuple[Tensor, Quantized]:
    """Returns y, with the bits and gradients of `rms_norm`, and quantize(y, scale, FORWARD)."""
    y, data, amax, counts, _ = _rms_norm(x, weight, eps, scale, unit_offset, round_first)
    return y, Quantized(data, amax, *counts.unbind())


def layer_norm_fp8(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, Quantized]:
    """Returns y, the last dimension normalized in fp32, and quantize(y, scale, FORWARD)."""
    y, data, amax, counts, _, _ = _layer_norm(x, weight, bias, eps, scale)
    return y, Quantized(data, amax, *counts.unbind())


def _check(x: Tensor, weight: Tensor, scale: Tensor) -> None:
    check_parameter(x, weight)
    if (scale.dtype, scale.device, scale.dim()) != (torch.float32, x.device, 0):
        raise ValueError(
            f"an FP8 scale is a 0-dim fp32 tensor on the input's device, {x.device}; "
            f"got {scale.dtype} {tuple(scale.shape)} on {scale.device}"
        )


@torch.library.custom_op("nemo_rl_lite::rms_norm_fp8", mutates_args=())
def _rms_norm(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check(x, weight, scale)
    arguments = as_rows(x), weight.contiguous(), eps, scale, unit_offset, round_first
    if x.is_cuda and x.numel():
        launch, memset = fp8_cuda.driver(norm_fp8_cuda.SOURCE, x)
        y, data, amax, counts, rstd = norm_fp8_cuda.rms_norm(launch, memset, *arguments)
    else:
        y, data, amax, counts, rstd = norm_fp8_torch.rms_norm(*arguments)
    return y.view(x.shape), data.view(x.shape), amax, counts, rstd.view(x.shape[:-1])


def _save_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, _, *ctx.style = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, output[-1])


def _differentiate_rms_norm(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.nemo_rl_lite.rms_norm_backward(dy, *ctx.saved_tensors, *ctx.style), None, None, None, None


@torch.library.custom_op("nemo_rl_lite::layer_norm_fp8", mutates_args=())
def _layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check(x, weight, scale)
    if bias is not None:
        check_parameter(x, bias, "bias")
        bias = bias.contiguous()
    arguments = as_rows(x), weight.contiguous(), bias, eps, scale
    if x.is_cuda and x.numel():
        launch, memset = fp8_cuda.driver(norm_fp8_cuda.SOURCE, x)
        y, data, amax, counts, mean, rstd = norm_fp8_cuda.layer_norm(launch, memset, *arguments)
    else:
        y, data, amax, counts, mean, rstd = norm_fp8_torch.layer_norm(*arguments)
    return y.view(x.shape), data.view(x.shape), amax, counts, mean.view(x.shape[:-1]), rstd.view(x.shape[:-1])


def _save_layer_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:2], *output[-2:])


def _differentiate_layer_norm(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mean, rstd = ctx.saved_tensors
    mean, rstd, wide = mean[..., None], rstd[..., None], weight.float()
    # aten's formula overflows on huge rows, so it is given them normalized. Of the bias it reads only the shape.
    normalized = norm_fp8_torch.normalize(x - mean, rstd)
    statistics, wanted = (torch.zeros_like(mean), torch.ones_like(rstd)), [True, True, ctx.needs_input_grad[2]]
    dx, dw, db = torch.ops.aten.native_layer_norm_backward(
        dy.float(), normalized, weight.shape, *statistics, wide, wide, wanted
    )
    return (dx * rstd).to(x.dtype), dw.to(x.dtype), db.to(x.dtype) if wanted[2] else None, None, None


_rms_norm.register_fake(lambda x, *_: (*new_outputs(x), new_statistic(x)))
_rms_norm.register_autograd(_differentiate_rms_norm, setup_context=_save_rms_norm)
_layer_norm.register_fake(lambda x, *_: (*new_outputs(x), new_statistic(x), new_statistic(x)))
_layer_norm.register_autograd(_differentiate_layer_norm, setup_context=_save_layer_norm)
