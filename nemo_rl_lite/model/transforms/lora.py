"""LoRA through peft. With the adapters' scale at zero, the model is its own reference, on the same graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.config.schema import LoraConfig, PolicyConfig
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.lazy import whole_on_host
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.score import SCORE
from nemo_rl_lite.model.transforms.expert_lora import add_expert_adapters, expert_factors, in_peft_format
from nemo_rl_lite.model.transforms.experts import find_experts, projections
from nemo_rl_lite.model.transforms.freezing import find_modules, freeze
from nemo_rl_lite.model.transforms.linears import is_plain_linear
from nemo_rl_lite.utils.errors import InputError, summarize

_KEY = "policy.dtensor_cfg.lora_cfg"
PEFT_PREFIX = "base_model.model."  # of every name in an adapter's file


def is_adapter(weight_name: str) -> bool:
    return ".lora_" in weight_name


def stock_name(weight_name: str) -> str:
    """Undoes peft's renaming of a weight that has an adapter."""
    return weight_name.replace(".base_layer.", ".")


def _has_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _targets(model: PreTrainedModel, layers: list[nn.Module], suffixes: list[str] | None) -> dict[str, nn.Module]:
    """Returns the layers' linears whose names end in one of the suffixes, or all if there are none."""
    in_layers = {module for layer in layers for module in layer.modules()}
    linears = {
        name: module for name, module in model.named_modules() if module in in_layers and is_plain_linear(module)
    }
    if not suffixes:
        return linears
    for suffix in suffixes:
        if not any(_has_suffix(name, suffix) for name in linears):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise InputError(f"{_KEY}.target_modules: the model's layers have no linear {suffix!r}; they have {known}")
    return {name: module for name, module in linears.items() if any(_has_suffix(name, suffix) for suffix in suffixes)}


class Adapters:
    """Adds adapters to the model in place, and freezes all but them and `modules_to_save`."""

    def __init__(
        self, model: PreTrainedModel, layers: list[nn.Module], config: LoraConfig, seed: int, device: torch.device
    ) -> None:
        import peft  # slow, and only LoRA needs it

        trained_in_full = find_modules(model, config.modules_to_save, f"{_KEY}.modules_to_save")
        exempt = {inner for module in trained_in_full for inner in module.modules()}
        linears = _targets(model, layers, config.target_modules)
        targets = {name: linear for name, linear in linears.items() if linear not in exempt}
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.dim,
            lora_alpha=config.alpha,
            target_modules=list(targets),
            fan_in_fan_out=any(type(module) is Conv1D for module in targets.values()),
        )
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self._peft = peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise InputError(f"{_KEY}.target_modules: {summarize(error)}") from None
        for module in trained_in_full:  # in place, since peft would wrap a second copy
            module.requires_grad_(True)
        self._model = model
        self._adapted = {name: model.get_submodule(name) for name in targets}
        self.scale = config.alpha / config.dim
        self._live_scale = torch.tensor(self.scale, device=device)  # a tensor, so that a compiled graph reads it
        for module in self._adapted.values():
            module.scaling["default"] = self._live_scale
        self._has_experts = bool(find_experts(model))
        self._experts = find_experts(model) if config.target_experts else {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + 1)  # or they would begin as the first linear's do
            for experts in self._experts.values():
                add_expert_adapters(experts, config.dim, self._live_scale)

    def __str__(self) -> str:
        trained, total = self._peft.get_nb_trainable_parameters()
        on_experts = f", and those of {len(self._experts)} layer(s) of experts," if self._experts else ""
        frozen = "; the experts have none (see target_experts)" if self._has_experts and not self._experts else ""
        return f"{len(self._adapted)} adapters{on_experts} with {trained:,} of {total:,} parameters{frozen}"

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Makes the model compute as the base model."""
        self._live_scale.zero_()
        try:
            yield
        finally:
            self._live_scale.fill_(self.scale)

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Returns (left, right), where `scale * left @ right` is added to the weight with this stock name, or None."""
        module_name, _, kind = name.rpartition(".")
        experts = self._experts.get(module_name)
        if experts is not None:
            return expert_factors(experts, kind) if kind in projections(experts) else None
        module = self._adapted.get(module_name)
        if kind != "weight" or module is None:
            return None
        down = module.lora_A["default"].weight
        up = module.lora_B["default"].weight
        return (down.T, up.T) if module.fan_in_fan_out else (up, down)

    def save(self, folder: Path, writes: bool) -> None:
        """Saves the adapters in peft's format. Every rank must call this, and one of them `writes`."""
        weights = self._model.named_parameters(remove_duplicate=False)
        trained = {name: weight for name, weight in weights if weight.requires_grad}
        factors = [name for name in trained if is_adapter(name) and name.endswith(".weight")]
        state = {PEFT_PREFIX + name: whole_on_host(trained[name]) for name in factors}
        # peft's own saving knows only the adapters that peft made.
        in_full = [name for name in trained if not is_adapter(name)]
        others = {PEFT_PREFIX + name: whole_on_host(trained[name]) for name in in_full}
        for name, experts in self._experts.items():
            others |= {f"{PEFT_PREFIX}{name}.{key}": own for key, own in in_peft_format(experts).items()}
        if not writes:
            return
        targets = [f"{name}.{own}" for name, experts in self._experts.items() for own in projections(experts)]
        self._peft.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        if others:
            settings = type(self._peft.peft_config["default"]).from_pretrained(str(folder))
            settings.target_parameters = targets or None
            settings.modules_to_save = list(dict.fromkeys(name.rpartition(".")[0] for name in in_full)) or None
            if SCORE in in_full:
                settings.task_type = "SEQ_CLS"
            settings.save_pretrained(str(folder))
            file = folder / "adapter_model.safetensors"
            save_file(load(file.read_bytes()) | others, file, metadata={"format": "pt"})


def choose_trained(lm: LogprobModel, config: PolicyConfig, seed: int, device: torch.device) -> Adapters | None:
    """Decides which weights are trained: with LoRA new adapters, which it returns, and else all that are not frozen."""
    lora = config.dtensor_cfg.lora_cfg
    if not lora.enabled:
        freeze(lm.model, config.frozen_modules)
        return None
    return Adapters(lm.model, find_layers(lm), lora, seed, device)
