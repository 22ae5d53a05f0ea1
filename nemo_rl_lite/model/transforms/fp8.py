"""Makes the layers' linears compute in FP8, and fuses each norm that feeds one with the cast of its result."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.checkpoint.tensors import Reader
from nemo_rl_lite.config.schema import Fp8Config
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.fp8_scaling import HEADROOM, DelayedScaling
from nemo_rl_lite.model.transforms.linears import is_plain_linear, matrix_of
from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.fp8 import FORWARD, Quantized, fp8_linear, quantize
from nemo_rl_lite.ops.fp8.cuda import forces_memset
from nemo_rl_lite.ops.norm_fp8 import layer_norm_fp8, rms_norm_fp8
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.utils.errors import InputError

_LEFT_OUT = re.compile(r"lora_|router|(\.|_expert_)gate(\.base_layer)?$")  # a router's rounding would change its choice


class _FromNorm(NamedTuple):
    """Rides on a norm's result through the model's own code, to the linears that read it."""

    norm: str
    version: int  # of the tensor, which the model might change in place
    cast: tuple[Quantized, Tensor] | None  # with its scale


def _layer_modules(lm: LogprobModel) -> dict[str, nn.Module]:
    inside = {module for layer in find_layers(lm) for module in layer.modules()}
    return {name: module for name, module in lm.model.named_modules() if module in inside}


def fp8_linears(lm: LogprobModel) -> list[str]:
    """The names of the linears that compute in FP8 when it is enabled."""
    modules = _layer_modules(lm).items()
    return [name for name, module in modules if not _LEFT_OUT.search(name) and is_plain_linear(module)]


class Fp8:
    def __init__(
        self,
        policy: LogprobModel,
        reference: LogprobModel | None,
        config: Fp8Config,
        layout: ParallelDims,
        keeps_weights: bool,
    ) -> None:
        """`keeps_weights` says that there is room for all the weights in FP8, unsharded."""
        if layout.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            raise InputError(f"policy.fp8_cfg.enabled: {torch.cuda.get_device_name()} has no FP8; Ada or later has")
        modules, linears = _layer_modules(policy), fp8_linears(policy)
        if not linears:
            raise InputError("policy.fp8_cfg.enabled: the model's layers have no plain linear module")
        self.scaling, self._config, self._policy = DelayedScaling(linears, config, layout), config, policy
        self.rows = {name: row for row, name in enumerate(linears)}
        self.fed_rows: dict[str, int] = {}  # for each norm, the first linear seen to read its result
        self.is_off = False
        self._keeps_weights = keeps_weights
        self._weight_casts: dict[nn.Module, Quantized] | None = None
        forwards = dict.fromkeys(linears, _linear_forward) | {n: _norm_forward for n, m in modules.items() if _fuses(m)}
        for lm in filter(None, (policy, reference)):
            for name, forward in forwards.items():
                module = lm.model.get_submodule(name)
                vars(module).update(fp8=self, fp8_name=name, wide_forward=module.forward)
                replace_forward(module, forward)

    def calibrate(self, packs: list[Pack], totals: Totals) -> str:
        """Finds the first step's scales, which the reference keeps. Returns what to tell the user."""
        self._sample = packs, totals
        self._measure(is_first=True)
        group = "each replica's ranks" if self._config.tp_only_amax_red else "all ranks"
        clearing = "memset, as NEMO_RL_LITE_FORCE_MEMSET asks" if forces_memset() else "a fill kernel"
        path = f"their buffers cleared by {clearing}" if self.scaling.scales.is_cuda else "emulated on the CPU"
        casts = "once a step" if self._keeps_weights else "at each use, since there is no room to keep them"
        layers = f"{len(self.rows)} linears and {len(self.fed_rows)} fused norms"
        return f"FP8: {layers}, {path}; amax over {group}; weights cast {casts}"

    @contextmanager
    def casting_once(self) -> Iterator[None]:
        """Inside, each weight is cast at its first use only. Neither weights nor scales may change there."""
        self._weight_casts = {} if self._keeps_weights else None
        try:
            yield
        finally:
            self._weight_casts = None

    def weight_cast(self, linear: nn.Module, scale: Tensor) -> Quantized:
        casts = {} if self._weight_casts is None else self._weight_casts
        if linear not in casts:
            casts[linear] = quantize(matrix_of(linear), scale, FORWARD)
        return casts[linear]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self.is_off = True
        try:
            yield
        finally:
            self.is_off = False

    def restore(self, reader: Reader) -> str:
        """Once the policy has the checkpoint's weights. Returns what to tell the user."""
        if done := self.scaling.restore(reader):
            return f"FP8: {done}"
        self._measure(is_first=False)
        return "FP8: the checkpoint was saved without it, so its scales were measured anew"

    def _measure(self, is_first: bool) -> None:
        packs, totals = self._sample
        with self.scaling.calibrating(is_first):
            for pack in packs:
                self.scaling.is_recording = not pack.is_filler
                # With the headroom, the scales then suit a loss that weighs a token by up to 1 / sequences.
                (self._policy(pack).logprobs.sum() / (totals.sequences * HEADROOM[-1])).backward()
        self.scaling.take_counts()
        self._policy.zero_grad()


def _fuses(module: nn.Module) -> bool:
    is_layer_norm = type(module) is nn.LayerNorm and module.weight is not None and module.weight.dim() == 1
    return is_layer_norm or hasattr(module, "rms_norm_options")


@torch.compiler.disable
def _norm_forward(self: Any, x: Tensor) -> Tensor:
    scaling, row = self.fp8.scaling, self.fp8.fed_rows.get(self.fp8_name)
    if scaling.is_calibrating or self.fp8.is_off or row is None:
        y, cast = self.wide_forward(x), None
    else:
        scale, weight = scaling.scales[row, 0], self.weight.to(x.dtype)
        if isinstance(self, nn.LayerNorm):
            y, y8 = layer_norm_fp8(x, weight, None if self.bias is None else self.bias.to(x.dtype), self.eps, scale)
        else:
            y, y8 = rms_norm_fp8(x, weight, scale=scale, **self.rms_norm_options)
        cast = y8, scale
    y.from_norm = _FromNorm(self.fp8_name, y._version, cast)
    return y


@torch.compiler.disable  # it reads and writes the scaling's tables
def _linear_forward(self: Any, x: Tensor) -> Tensor:
    if self.fp8.is_off:
        return self.wide_forward(x)
    scaling, row, source = self.fp8.scaling, self.fp8.rows[self.fp8_name], getattr(x, "from_norm", None)
    source = source if source and source.version == x._version else None
    if scaling.is_calibrating:
        if source:
            self.fp8.fed_rows.setdefault(source.norm, row)
        return _measured(self, x, scaling, row)
    scales, x8 = scaling.scales[row], None
    if source and source.cast:
        x8, scales = source.cast[0], torch.cat([source.cast[1][None], scales[1:]])
    weight8 = self.fp8.weight_cast(self, scales[1])
    return fp8_linear(x, matrix_of(self), self.bias, scales, functools.partial(scaling.record, row), x8, weight8)


def _measured(linear: Any, x: Tensor, scaling: DelayedScaling, row: int) -> Tensor:
    def note(column: int, tensor: Tensor) -> None:
        if tensor.numel():
            scaling.note_amax(row, column, tensor.detach().abs().amax())

    note(0, x)
    note(1, linear.weight)
    if (y := linear.wide_forward(x)).requires_grad:
        y.register_hook(functools.partial(note, 2))
    return y
