"""RMSNorm and LayerNorm as opaque operators that also cast their output to FP8, for the linear layers that follow."""

from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.ops.fp8 import Quantized
from nemo_rl_lite.ops.fp8 import cuda as fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import cuda as norm_fp8_cuda
from nemo_rl_lite.ops.norm_fp8 import pytorch as norm_fp8_torch
from nemo_rl_lite.ops.norm_fp8.cuda import new_outputs, new_statistic
from nemo_rl_lite.ops.rms_norm import as_matrix, check_parameter
from nemo_rl_lite.utils.compat.torch_ops import layer_norm_backward


def rms_norm_fp8(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, *, unit_offset: bool = False, round_first: bool = False
) -> tuple[Tensor, Quantized]:
    """Applies RMSNorm, and returns y and quantize(y, scale, FORWARD). y and the gradients are bitwise `rms_norm`'s.

    x: (..., hidden). weight: (hidden,). scale: 0-dim fp32.
    """
    y, data, amax, counts, _ = _rms_norm(x, weight, eps, scale, unit_offset, round_first)
    saturated, underflowed = counts.unbind()
    return y, Quantized(data, amax, saturated, underflowed)


def layer_norm_fp8(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, Quantized]:
    """Applies LayerNorm, computing in fp32, and returns y and quantize(y, scale, FORWARD).

    x: (..., hidden). weight, bias: (hidden,). scale: 0-dim fp32.
    """
    y, data, amax, counts, _, _ = _layer_norm(x, weight, bias, eps, scale)
    saturated, underflowed = counts.unbind()
    return y, Quantized(data, amax, saturated, underflowed)


def _check_inputs(x: Tensor, weight: Tensor, scale: Tensor) -> None:
    check_parameter(x, weight)
    if scale.dtype != torch.float32 or scale.device != x.device or scale.dim() != 0:
        raise ValueError(
            f"an FP8 scale is a 0-dim fp32 tensor on the input's device, {x.device}; "
            f"got {scale.dtype} {tuple(scale.shape)} on {scale.device}"
        )


@torch.library.custom_op("nemo_rl_lite::rms_norm_fp8", mutates_args=())
def _rms_norm(
    x: Tensor, weight: Tensor, eps: float, scale: Tensor, unit_offset: bool, round_first: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_inputs(x, weight, scale)
    arguments = (as_matrix(x), weight.contiguous(), eps, scale, unit_offset, round_first)
    if x.is_cuda and x.numel():
        launch, memset = fp8_cuda.driver(norm_fp8_cuda.SOURCE, x)
        y, data, amax, counts, rstd = norm_fp8_cuda.rms_norm(launch, memset, *arguments)
    else:
        y, data, amax, counts, rstd = norm_fp8_torch.rms_norm(*arguments)
    return y.view(x.shape), data.view(x.shape), amax, counts, rstd.view(x.shape[:-1])


def _fake_rms_norm(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *new_outputs(x), new_statistic(x)


def _setup_rms_norm_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, _, unit_offset, round_first = inputs
    _, data, amax, counts, rstd = output
    ctx.unit_offset = unit_offset
    ctx.round_first = round_first
    ctx.mark_non_differentiable(data, amax, counts, rstd)
    ctx.save_for_backward(x, weight, rstd)


def _rms_norm_gradients(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    dx, dw = torch.ops.nemo_rl_lite.rms_norm_backward(dy, x, weight, rstd, ctx.unit_offset, ctx.round_first)
    return dx, dw, None, None, None, None


@torch.library.custom_op("nemo_rl_lite::layer_norm_fp8", mutates_args=())
def _layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_inputs(x, weight, scale)
    if bias is not None:
        check_parameter(x, bias, "bias")
        bias = bias.contiguous()
    arguments = (as_matrix(x), weight.contiguous(), bias, eps, scale)
    if x.is_cuda and x.numel():
        launch, memset = fp8_cuda.driver(norm_fp8_cuda.SOURCE, x)
        y, data, amax, counts, mean, rstd = norm_fp8_cuda.layer_norm(launch, memset, *arguments)
    else:
        y, data, amax, counts, mean, rstd = norm_fp8_torch.layer_norm(*arguments)
    return y.view(x.shape), data.view(x.shape), amax, counts, mean.view(x.shape[:-1]), rstd.view(x.shape[:-1])


def _fake_layer_norm(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *new_outputs(x), new_statistic(x), new_statistic(x)


def _setup_layer_norm_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, *_ = inputs
    _, data, amax, counts, mean, rstd = output
    ctx.mark_non_differentiable(data, amax, counts, mean, rstd)
    ctx.save_for_backward(x, weight, mean, rstd)


def _layer_norm_gradients(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mean, rstd = ctx.saved_tensors
    mean = mean[..., None]
    rstd = rstd[..., None]
    # torch's formula overflows on huge inputs, so it gets them normalized, and dx is scaled by rstd afterwards.
    normalized = norm_fp8_torch.normalize(x - mean, rstd)
    dx, dw, db = layer_norm_backward(
        dy.float(),
        normalized,
        mean=torch.zeros_like(mean),
        rstd=torch.ones_like(rstd),
        weight=weight.float(),
        needs_bias_grad=ctx.needs_input_grad[2],
    )
    dx = dx * rstd
    if db is not None:
        db = db.to(x.dtype)
    return dx.to(x.dtype), dw.to(x.dtype), db, None, None


_rms_norm.register_fake(_fake_rms_norm)
_rms_norm.register_autograd(_rms_norm_gradients, setup_context=_setup_rms_norm_context)
_layer_norm.register_fake(_fake_layer_norm)
_layer_norm.register_autograd(_layer_norm_gradients, setup_context=_setup_layer_norm_context)
