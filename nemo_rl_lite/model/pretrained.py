"""Loads a model's config and weights from a folder or the hub."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.utils.errors import InputError, summarize


def quiet_transformers() -> None:
    levels = transformers.logging.log_levels
    transformers.logging.set_verbosity(levels.get(os.environ.get("TRANSFORMERS_VERBOSITY"), levels["error"]))
    transformers.logging.disable_progress_bar()


def absolute_name(name: str) -> str:
    """A hub id as it is, and a folder by its whole path, since a cluster's workers start in another directory."""
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def model_fingerprint(name: str) -> str:
    """A hub id as it is, and a folder by samples of its files, so that it may move but not change."""
    if not Path(name).is_dir():
        return name
    digest, block = hashlib.sha256(), 1 << 16
    for path in sorted(
        p for p in Path(name).iterdir() if p.name == "config.json" or p.suffix in (".safetensors", ".bin")
    ):
        with suppress(OSError), path.open("rb") as file:  # loading says more about one that cannot be read
            size = path.stat().st_size
            for offset in range(0, size, max(block, size // 256)):
                digest.update(os.pread(file.fileno(), block, offset))
    return digest.hexdigest()


def load_model_config(name: str, key: str = "policy.model_name") -> PreTrainedConfig:
    """Refuses what can be refused without reading any weights."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client, JSON and each config class raise their own kinds
        problem = "holds no model that transformers knows" if Path(name).is_dir() else "is no folder or readable hub id"
        raise InputError(f"{key}: {name!r} {problem}: {summarize(error)}") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"{key}: {name!r} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{key}: {name!r} is quantized; training needs unquantized weights")
    return config


def position_limit(config: PreTrainedConfig, samples: bool) -> int | None:
    """The length past which a model has no positions. RoPE has none, but vLLM tabulates it only that far."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    return limit if limit and limit > 0 and (samples or not getattr(text, "rope_parameters", None)) else None


def load_model(name: str) -> PreTrainedModel:
    """In fp32 on the CPU with eager attention, which is the form that the probe trusts."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise InputError(f"the weights of {name!r} cannot be loaded: {summarize(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    keep_gpu_kernels_to_gpus(model)
    return model


def fastest_stock_attention(model: PreTrainedModel) -> str:
    # transformers' SDPA path leaves an attention softcap out.
    softcapped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not softcapped else "eager"
