"""Makes the layers' linears compute in FP8, and fuses each norm that feeds one with the cast of its output."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.checkpoint.tensors import Reader
from nemo_rl_lite.config.schema import Fp8Config
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.fp8_scaling import HEADROOM, INPUT, OUTPUT_GRADIENT, WEIGHT, DelayedScaling
from nemo_rl_lite.model.transforms.linears import is_plain_linear, matrix_of
from nemo_rl_lite.model.transforms.patch import replace_forward
from nemo_rl_lite.ops.fp8 import FORWARD, Quantized, fp8_linear, quantize
from nemo_rl_lite.ops.fp8.cuda import forces_memset
from nemo_rl_lite.ops.norm_fp8 import layer_norm_fp8, rms_norm_fp8
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.utils.compat.torch import mutation_count
from nemo_rl_lite.utils.errors import InputError

# Adapters, and MoE routers, where rounding would change the choice of experts.
_EXCLUDED = re.compile(r"lora_|router|(\.|_expert_)gate(\.base_layer)?$")


class _FromNorm(NamedTuple):
    """Tags a norm's output, which carries it through the model's own code to the linears that read it."""

    norm: str
    mutations: int  # of the output, which the model might change in place
    cast: tuple[Quantized, Tensor] | None  # the output in FP8, and its scale


def _layer_modules(lm: LogprobModel) -> dict[str, nn.Module]:
    in_layers = {module for layer in find_layers(lm) for module in layer.modules()}
    return {name: module for name, module in lm.model.named_modules() if module in in_layers}


def fp8_linears(lm: LogprobModel) -> list[str]:
    """Returns the names of the linears that compute in FP8 when it is enabled."""
    modules = _layer_modules(lm)
    return [name for name, module in modules.items() if not _EXCLUDED.search(name) and is_plain_linear(module)]


def _is_fusable_norm(module: nn.Module) -> bool:
    is_layer_norm = type(module) is nn.LayerNorm and module.weight is not None and module.weight.dim() == 1
    return is_layer_norm or hasattr(module, "rms_norm_options")


class Fp8:
    """Patches a policy and its reference to compute in FP8, and holds the state that they share."""

    def __init__(
        self,
        policy: LogprobModel,
        reference: LogprobModel | None,
        config: Fp8Config,
        layout: ParallelDims,
        keeps_weights: bool,
    ) -> None:
        """`keeps_weights` says that there is memory for all the weights in FP8, unsharded."""
        if layout.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            raise InputError(f"policy.fp8_cfg.enabled: {torch.cuda.get_device_name()} has no FP8; Ada or later has")
        linears = fp8_linears(policy)
        if not linears:
            raise InputError("policy.fp8_cfg.enabled: the model's layers have no plain linear module")
        norms = [name for name, module in _layer_modules(policy).items() if _is_fusable_norm(module)]

        self.scaling = DelayedScaling(linears, config, layout)
        self.rows = {name: row for row, name in enumerate(linears)}  # of the scaling's tables
        self.fed_rows: dict[str, int] = {}  # for each norm, that of the first linear seen to read its output
        self.is_off = False
        self._config = config
        self._policy = policy
        self._keeps_weights = keeps_weights
        self._weight_casts: dict[nn.Module, Quantized] | None = None
        for lm in (policy, reference):
            if lm is not None:
                self._patch(lm, linears, _linear_forward)
                self._patch(lm, norms, _norm_forward)

    def _patch(self, lm: LogprobModel, names: list[str], forward: Callable[..., Tensor]) -> None:
        for name in names:
            module = lm.model.get_submodule(name)
            vars(module).update(fp8=self, fp8_name=name, forward_without_fp8=module.forward)
            replace_forward(module, forward)

    def calibrate(self, packs: list[Pack], totals: Totals) -> str:
        """Measures the first step's scales, which the reference keeps. Returns what to tell the user."""
        self._calibration_batch = (packs, totals)
        self._measure(is_first=True)
        return self._describe()

    def _describe(self) -> str:
        if not self.scaling.scales.is_cuda:
            path = "emulated on the CPU"
        elif forces_memset():
            path = "their buffers cleared by memset, as NEMO_RL_LITE_FORCE_MEMSET asks"
        else:
            path = "their buffers cleared by a fill kernel"
        modules = f"{len(self.rows)} linears and {len(self.fed_rows)} fused norms"
        group = "each replica's ranks" if self._config.tp_only_amax_red else "all ranks"
        casts = "once a step" if self._keeps_weights else "at each use, since there is no room to keep them"
        return f"FP8: {modules}, {path}; amax over {group}; weights cast {casts}"

    @contextmanager
    def casting_once(self) -> Iterator[None]:
        """Caches each weight's cast at its first use. Neither weights nor scales may change inside."""
        self._weight_casts = {} if self._keeps_weights else None
        try:
            yield
        finally:
            self._weight_casts = None

    def weight_cast(self, linear: nn.Module, scale: Tensor) -> Quantized:
        """Returns a linear's weight in FP8."""
        if self._weight_casts is None:
            return quantize(matrix_of(linear), scale, FORWARD)
        if linear not in self._weight_casts:
            self._weight_casts[linear] = quantize(matrix_of(linear), scale, FORWARD)
        return self._weight_casts[linear]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Makes the models compute without FP8."""
        self.is_off = True
        try:
            yield
        finally:
            self.is_off = False

    def restore(self, reader: Reader) -> str:
        """Restores the scales, once the policy has the checkpoint's weights. Returns what to tell the user."""
        outcome = self.scaling.restore(reader)
        if outcome:
            return f"FP8: {outcome}"
        self._measure(is_first=False)
        return "FP8: the checkpoint was saved without it, so its scales were measured anew"

    def _measure(self, is_first: bool) -> None:
        """Measures amaxes by a forward and backward pass over the calibration batch."""
        packs, totals = self._calibration_batch
        # With the headroom, the scales then suit a loss that weighs a token by up to 1 / sequences.
        divisor = totals.sequences * HEADROOM[OUTPUT_GRADIENT]
        with self.scaling.calibrating(is_first):
            for pack in packs:
                self.scaling.is_recording = not pack.is_filler
                loss = self._policy(pack).logprobs.sum() / divisor
                loss.backward()
        self.scaling.take_counts()
        self._policy.zero_grad()


def _norm_and_cast(norm: Any, x: Tensor, scale: Tensor) -> tuple[Tensor, Quantized]:
    weight = norm.weight.to(x.dtype)
    if not isinstance(norm, nn.LayerNorm):
        return rms_norm_fp8(x, weight, scale=scale, **norm.rms_norm_options)
    bias = None if norm.bias is None else norm.bias.to(x.dtype)
    return layer_norm_fp8(x, weight, bias, norm.eps, scale)


@torch.compiler.disable
def _norm_forward(self: Any, x: Tensor) -> Tensor:
    scaling = self.fp8.scaling
    row = self.fp8.fed_rows.get(self.fp8_name)
    if scaling.is_calibrating or self.fp8.is_off or row is None:
        y = self.forward_without_fp8(x)
        cast = None
    else:
        scale = scaling.scales[row, INPUT]
        y, y8 = _norm_and_cast(self, x, scale)
        cast = (y8, scale)
    y.from_norm = _FromNorm(self.fp8_name, mutation_count(y), cast)
    return y


def _source_norm(x: Tensor) -> _FromNorm | None:
    """Returns the tag of the norm that made `x`, unless `x` has changed since."""
    tag = getattr(x, "from_norm", None)
    if tag is None or tag.mutations != mutation_count(x):
        return None
    return tag


@torch.compiler.disable  # it reads and writes the scaling's tables
def _linear_forward(self: Any, x: Tensor) -> Tensor:
    if self.fp8.is_off:
        return self.forward_without_fp8(x)
    scaling = self.fp8.scaling
    row = self.fp8.rows[self.fp8_name]
    source = _source_norm(x)
    if scaling.is_calibrating:
        if source:
            self.fp8.fed_rows.setdefault(source.norm, row)
        return _calibration_forward(self, x, scaling, row)

    scales = scaling.scales[row]
    x8 = None
    if source and source.cast:
        x8, input_scale = source.cast
        scales = torch.cat([input_scale[None], scales[WEIGHT:]])
    weight8 = self.fp8.weight_cast(self, scales[WEIGHT])
    record = functools.partial(scaling.record, row)
    return fp8_linear(x, matrix_of(self), self.bias, scales, record, x8, weight8)


def _calibration_forward(linear: Any, x: Tensor, scaling: DelayedScaling, row: int) -> Tensor:
    """Runs a linear without FP8, and notes the amaxes of its input, weight and output gradient."""

    def note(role: int, tensor: Tensor) -> None:
        if tensor.numel():
            scaling.note_amax(row, role, tensor.detach().abs().amax())

    note(INPUT, x)
    note(WEIGHT, linear.weight)
    y = linear.forward_without_fp8(x)
    if y.requires_grad:
        y.register_hook(functools.partial(note, OUTPUT_GRADIENT))
    return y
