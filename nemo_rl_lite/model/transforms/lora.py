"""Low-rank adapters through peft. With their scale at zero the model is its own reference, on the very same graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.config.schema import LoraConfig, PolicyConfig
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.linears import is_plain_linear
from nemo_rl_lite.utils.errors import InputError, summarize

_KEY = "policy.dtensor_cfg.lora_cfg"


def _targets(model: PreTrainedModel, layers: list[nn.Module], wanted: list[str] | None) -> dict[str, nn.Module]:
    inside = {module for layer in layers for module in layer.modules()}
    linears = {n: m for n, m in model.named_modules() if m in inside and is_plain_linear(m)}
    for ending in wanted or ():
        if not any(f".{name}".endswith(f".{ending}") for name in linears):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise InputError(f"{_KEY}.target_modules: the model's layers have no linear {ending!r}; they have {known}")
    endings = tuple(f".{ending}" for ending in wanted) if wanted else ""
    return {name: module for name, module in linears.items() if f".{name}".endswith(endings)}


class Adapters:
    """Adds adapters to the model in place, and freezes all else."""

    def __init__(
        self, model: PreTrainedModel, layers: list[nn.Module], config: LoraConfig, seed: int, device: torch.device
    ) -> None:
        import peft

        targets = _targets(model, layers, config.target_modules)
        transposed = any(type(module) is Conv1D for module in targets.values())
        options = {"r": config.dim, "lora_alpha": config.alpha, "target_modules": list(targets)}
        settings = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=transposed, **options)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self._peft = peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise InputError(f"{_KEY}.target_modules: {summarize(error)}") from None
        self._adapted = {name: model.get_submodule(name) for name in targets}
        self.scale = config.alpha / config.dim
        self._live_scale = torch.tensor(self.scale, device=device)  # a tensor, so that a compiled graph reads it
        for module in self._adapted.values():
            module.scaling["default"] = self._live_scale

    def __str__(self) -> str:
        trained, total = self._peft.get_nb_trainable_parameters()
        return f"{len(self._adapted)} adapters with {trained:,} of {total:,} parameters"

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self._live_scale.zero_()
        try:
            yield
        finally:
            self._live_scale.fill_(self.scale)

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """For a weight's stock name, the two matrices whose scaled product is added to it, if any."""
        module_name, _, kind = name.rpartition(".")
        if kind != "weight" or (module := self._adapted.get(module_name)) is None:
            return None
        down, up = module.lora_A["default"].weight, module.lora_B["default"].weight
        return (down.T, up.T) if module.fan_in_fan_out else (up, down)

    def save(self, folder: Path, writes: bool) -> None:
        """Every rank must call this."""
        state = {name: p.detach().full_tensor().cpu() for name, p in self._peft.named_parameters() if p.requires_grad}
        if writes:
            self._peft.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)


def add_adapters(lm: LogprobModel, config: PolicyConfig, seed: int, device: torch.device) -> Adapters | None:
    """Adds adapters to the model, if the config enables LoRA."""
    lora = config.dtensor_cfg.lora_cfg
    return Adapters(lm.model, find_layers(lm), lora, seed, device) if lora.enabled else None
