"""Reads the peft adapter that a run continues from: its settings on the driver, and its weights on the first rank."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, cached_file

from nemo_rl_lite.config.schema import LoraConfig, PolicyConfig
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.score import SCORE
from nemo_rl_lite.model.towers import build_on_meta
from nemo_rl_lite.model.transforms.expert_lora import from_peft_format
from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.model.transforms.lora import PEFT_PREFIX, is_adapter, stock_name
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.text_files import read_text

ADAPTER_KEY = "policy.dtensor_cfg.lora_cfg.adapter"
# peft's options that change what an adapter computes.
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_OUTER_NAMES = re.compile(r"^((model|language_model)\.)+")


def _open(name: str) -> tuple[Path, dict[str, Any], list[str]]:
    """Returns an adapter's folder, its settings, and the names of its tensors."""
    try:
        folder = Path(cached_file(name, ADAPTER_CONFIG_NAME)).parent.absolute()
        settings = dict(json.loads(read_text(folder / ADAPTER_CONFIG_NAME)))
        with safe_open(cached_file(name, ADAPTER_SAFE_WEIGHTS_NAME), "pt") as file:
            return folder, settings, [key.removeprefix(PEFT_PREFIX) for key in file.keys()]  # noqa: SIM118
    except Exception as error:  # the hub's client, JSON and safetensors raise their own kinds
        inner = Path(name, "adapter")
        cause = f"it is in {inner}" if inner.is_dir() else summarize(error)
        raise InputError(f"{ADAPTER_KEY}: {name!r} holds no readable peft adapter: {cause}") from None


def with_adapters_settings(config: PolicyConfig) -> PolicyConfig:
    """Returns the config with the rank, the scale and the modules of the adapter that it continues, if it names one."""
    name = config.dtensor_cfg.lora_cfg.adapter
    if name is None:
        return config
    folder, settings, tensors = _open(str(Path(name).expanduser()))
    variants = [option for option in _VARIANTS if settings.get(option)]
    if settings.get("peft_type") != "LORA" or variants:
        kind = f"uses {variants[0]}" if variants else f"is of the type {settings.get('peft_type')}"
        raise InputError(
            f"{ADAPTER_KEY}: {name!r} {kind}, and only plain LoRA can be continued; merge it with peft first"
        )
    model = build_on_meta(load_model_config(config.model_name, revision=config.revision))
    modules = dict(model.named_modules()).keys() - find_experts(model).keys()
    adapted = {tensor.partition(".lora_")[0] for tensor in tensors if is_adapter(tensor)} & modules
    if not adapted:
        base = settings.get("base_model_name_or_path")
        raise InputError(f"{ADAPTER_KEY}: {name!r} fits no linear of {config.model_name!r}; it was made for {base!r}")
    in_full = {tensor.rpartition(".")[0] for tensor in tensors if not is_adapter(tensor)} & modules
    asked = [pattern for pattern in config.dtensor_cfg.lora_cfg.modules_to_save if pattern not in in_full]
    values = {"dim": settings.get("r"), "alpha": settings.get("lora_alpha"), "adapter": str(folder)}
    values |= {"target_modules": sorted(adapted), "modules_to_save": [*sorted(in_full), *asked]}
    values["target_experts"] = bool(settings.get("target_parameters"))
    try:
        lora = LoraConfig.model_validate(values)
    except ValueError:
        raise InputError(f"{ADAPTER_KEY}: the r and lora_alpha of {name!r} should be whole numbers above 0") from None
    return config.model_copy(update={"dtensor_cfg": config.dtensor_cfg.model_copy(update={"lora_cfg": lora})})


def _refuse_unused(folder: str, unused: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    """Refuses tensors that the model has no place for, unless they repeat another under a multimodal model's name."""
    used = {_OUTER_NAMES.sub("", name): tensor for name, tensor in stored.items() if name not in unused}
    for name, tensor in unused.items():
        twin = used.get(_OUTER_NAMES.sub("", name))
        if twin is None or not torch.equal(twin, tensor):
            raise InputError(f"{ADAPTER_KEY}: {folder} has {name}, which is no weight that is trained here")


def first_weights(folder: str, model: PreTrainedModel, is_scoring: bool) -> dict[str, Tensor]:
    """Returns the adapter's tensors by the names of their parameters, in a model that has been given its settings."""
    file = load_file(Path(folder, ADAPTER_SAFE_WEIGHTS_NAME))
    stored = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in file.items()}
    left = dict(stored)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {SCORE: left.pop(SCORE)} if is_scoring and SCORE in left else {}
    for module_name, experts in find_experts(model).items():
        if f"{module_name}.lora_A.weight" in left and f"{module_name}.base_layer.lora_A.weight" in left:
            weights |= from_peft_format(experts, left, module_name)
    for name, parameter in parameters.items():
        stored_name = stock_name(name).replace(".default.", ".")
        if parameter.requires_grad and stored_name in left:
            weights[name] = left.pop(stored_name)
    _refuse_unused(folder, left, stored)

    for name, parameter in parameters.items():
        if is_adapter(name) and name not in weights:
            raise InputError(f"{ADAPTER_KEY}: {folder} lacks {name}")
        if name in weights and weights[name].shape != parameter.shape:
            shapes = f"{list(weights[name].shape)}, and this model's {list(parameter.shape)}"
            raise InputError(f"{ADAPTER_KEY}: {folder} was made for another model: its {name} has the shape {shapes}")
    tied = [name for name, parameter in parameters.items() if parameter is model.get_input_embeddings().weight]
    given = [weights[name] for name in tied if name in weights]
    if given and (len(given) < len(tied) or not torch.equal(given[0], given[-1])):
        raise InputError(f"{ADAPTER_KEY}: {folder} trained {' and '.join(tied)} apart, and here they are one weight")
    return weights
