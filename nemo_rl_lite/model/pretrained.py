"""Loads a model's config and weights from a folder or the hub."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from nemo_rl_lite.model.lazy import lazy_tensors
from nemo_rl_lite.model.other_folders import refuse_other_folder
from nemo_rl_lite.model.towers import auto_class, build_on_meta, is_language_model, remove_towers
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.weight_files import WeightFiles
from nemo_rl_lite.utils.compat.transformers import supports_sdpa
from nemo_rl_lite.utils.errors import InputError, summarize

_SAMPLE_BYTES = 1 << 16
_SAMPLES_PER_FILE = 256
_SMALL_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")  # a model or a tokenizer has one of them


def quiet_transformers() -> None:
    """Hides transformers' progress bars, and its warnings unless TRANSFORMERS_VERBOSITY asks for them."""
    levels = transformers.logging.get_log_levels_dict()
    level = levels.get(os.environ.get("TRANSFORMERS_VERBOSITY"), levels["error"])
    transformers.logging.set_verbosity(level)
    transformers.logging.disable_progress_bar()


def absolute_name(name: str) -> str:
    """Makes a folder's path absolute, since a cluster's workers start in another directory. A hub id is unchanged."""
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def model_fingerprint(name: str) -> str:
    """Identifies a model by its hub id, or by samples of its files, so that a folder may move but not change."""
    folder = Path(name)
    if not folder.is_dir():
        return name
    files = [path for path in folder.iterdir() if path.name == "config.json" or path.suffix in (".safetensors", ".bin")]
    digest = hashlib.sha256()
    for path in sorted(files):
        with suppress(OSError), path.open("rb") as file:  # loading says more about one that cannot be read
            size = path.stat().st_size
            stride = max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)
            for offset in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def describe_model(name: str, revision: str | None) -> str:
    return f"{name!r} at revision {revision}" if revision else repr(name)


def hub_commit(name: str, revision: str | None) -> str:
    """Returns the commit that a hub model's branch or tag now stands for. Offline, the hub's cache answers.

    Raises LookupError if there is none.
    """
    errors = []
    for file in _SMALL_FILES:
        try:
            return Path(cached_file(name, file, revision=revision)).parent.name  # it is in snapshots/COMMIT
        except Exception as error:  # the hub's client raises its own kinds
            errors.append(error)
    raise LookupError(summarize(errors[0]))


def load_model_config(name: str, key: str = "policy.model_name", revision: str | None = None) -> PreTrainedConfig:
    """Loads a model's config, and refuses a model whose config shows that it cannot be trained."""
    refuse_other_folder(name, key)
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # the hub's client, JSON and each config class raise their own kinds
        problem = "holds no model that transformers knows" if Path(name).is_dir() else "is no folder or readable hub id"
        raise InputError(f"{key}: {describe_model(name, revision)} {problem}: {summarize(error)}") from None
    if not is_language_model(config):
        raise InputError(f"{key}: {name!r} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{key}: {name!r} is quantized; training needs unquantized weights")
    text = config.get_text_config()
    if text.model_type == "qwen3_vl_text":  # it has Qwen3's layers, but transformers gives it no tensor-parallel plan
        text.base_model_tp_plan = transformers.Qwen3Config.base_model_tp_plan
    return config


def position_limit(config: PreTrainedConfig, samples: bool) -> int | None:
    """Returns the model's context length, where that is a hard limit.

    With RoPE it is one only for a job that `samples`, since vLLM tabulates RoPE only that far.
    """
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    has_rope = bool(getattr(text, "rope_parameters", None))
    return None if has_rope and not samples else limit


def _from_pretrained(loader: Any, name: str | None, **options: Any) -> tuple[PreTrainedModel, list[str]]:
    """Loads a model in the form that the probe trusts. Also returns the names of the weights that it lacks."""
    model, report = loader.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )
    remove_towers(model)
    keep_gpu_kernels_to_gpus(model)
    return model, sorted(report["missing_keys"] & model.state_dict().keys())


def _refuse_missing(name: str, missing: list[str]) -> None:
    if missing:
        raise InputError(f"the model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")


def unreadable_weights(name: str, revision: str | None, error: Exception) -> InputError:
    return InputError(f"the weights of {describe_model(name, revision)} cannot be loaded: {summarize(error)}")


def load_model(name: str, revision: str | None = None) -> PreTrainedModel:
    """Loads a model, without its towers, in fp32 on the CPU and with eager attention."""
    config = load_model_config(name, revision=revision)
    try:
        model, missing = _from_pretrained(auto_class(config), name, config=config, revision=revision)
    except Exception as error:
        raise unreadable_weights(name, revision, error) from None
    _refuse_missing(name, missing)
    return model


def open_model(config: PreTrainedConfig, files: WeightFiles) -> PreTrainedModel:
    """Returns the model that `load_model` would, with lazy weights and the default generation config."""
    empty = build_on_meta(config)
    model, missing = _from_pretrained(type(empty), None, config=empty.config, state_dict=lazy_tensors(files))
    _refuse_missing(config.name_or_path, missing)
    model.name_or_path = config.name_or_path  # an adapter names its base by it
    model.config.name_or_path = config.name_or_path
    return model


def load_generation_config(name: str, revision: str | None, default: GenerationConfig) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:
        return default


def fastest_stock_attention(model: PreTrainedModel) -> str:
    """Returns the fastest of transformers' attention implementations that is correct for this model."""
    # transformers' SDPA path leaves an attention softcap out.
    softcapped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if supports_sdpa(model) and not softcapped else "eager"
