"""Turns an engine's config into vLLM's environment variables and arguments."""

import json
import os
from pathlib import Path
from typing import Any

from nemo_rl_lite.generation.engine import EngineConfig
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.model.towers import is_multimodal
from nemo_rl_lite.ops.attention.paged import CPU_PAGE_TOKENS, page_tokens
from nemo_rl_lite.utils.environment import shows_vllm_logs

TRANSFER_BACKEND = "nemo_rl_lite"
_ENV = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica is within one node; vLLM would otherwise probe a public address
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",  # it logs errors about optional kernels; real ones are raised
}
_CPU_ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def uses_our_sampler(config: EngineConfig) -> bool:
    return config.decoder is not None or not config.on_gpu


def is_eager(config: EngineConfig) -> bool:
    asked = config.generation.vllm_cfg.enforce_eager
    return uses_our_sampler(config) if asked is None else asked


def _log_errors_to(path: Path) -> None:
    """Sends the errors of vLLM's processes to a file. Only their log says why one of them could not start."""
    handler = {"class": "logging.FileHandler", "filename": str(path), "level": "ERROR"}
    logger = {"handlers": ["file"], "level": "ERROR", "propagate": False}
    settings = {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"file": handler},
        "loggers": {"vllm": logger},
    }
    path.with_suffix(".json").write_text(json.dumps(settings))
    os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(path.with_suffix(".json")))


def set_environment(config: EngineConfig, error_log: Path) -> None:
    """Sets vLLM's variables, which it reads when it is imported. The user's stay, but for those that we rely on."""
    if config.generation.vllm_cfg.tensor_parallel_size > 1 and not shows_vllm_logs():
        _log_errors_to(error_log)
    for name, value in (_ENV if config.on_gpu else _ENV | _CPU_ENV).items():
        os.environ.setdefault(name, value)
    if uses_our_sampler(config):
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # it is the V1 runner's sampler that ours replaces
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # we step the engine ourselves, in this process


def _device_arguments(config: EngineConfig) -> dict[str, Any]:
    settings = config.generation.vllm_cfg
    if config.on_gpu:
        return {
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "enable_sleep_mode": config.generation.colocated.enabled,
        }
    return {"block_size": CPU_PAGE_TOKENS, "kv_cache_memory_bytes": settings.cpu_kv_cache_mib * 2**20}


def _model_arguments(config: EngineConfig) -> dict[str, Any]:
    has_towers = is_multimodal(load_model_config(config.model_name, revision=config.revision))
    overrides: dict[str, Any] = {"vocab_size": config.vocabulary} if config.vocabulary else {}
    if overrides and has_towers:
        overrides = {"text_config": overrides}
    if config.decoder:
        from nemo_rl_lite.generation.vllm import model

        return {
            "hf_overrides": overrides | {"architectures": [model.ExactModel.__name__]},
            "load_format": model.NAME,
            "model_loader_extra_config": {"decoder": config.decoder},
            "block_size": page_tokens(config.on_gpu),
            "async_scheduling": False,  # our sampler counts a request's tokens on the host
        }
    return {
        "hf_overrides": overrides,
        "language_model_only": has_towers,  # they then take no memory
        "load_format": "dummy" if config.vocabulary else "auto",  # the weights on disk do not fit a resized model
        "weight_transfer_config": {"backend": TRANSFER_BACKEND},
    }


def llm_arguments(config: EngineConfig, tokenizer: str) -> dict[str, Any]:
    """Returns the arguments of `vllm.LLM`, with the user's `vllm_kwargs` over ours."""
    settings = config.generation.vllm_cfg
    ours = {
        "model": config.model_name,
        "revision": config.revision,
        "tokenizer": tokenizer,
        "tokenizer_revision": config.tokenizer_revision,
        "skip_tokenizer_init": not (config.generation.stop_strings or config.takes_stop_strings),
        "dtype": str(config.dtype).removeprefix("torch."),
        "max_model_len": config.max_length,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "distributed_executor_backend": "mp" if settings.tensor_parallel_size > 1 else "uni",
        "enable_prefix_caching": settings.enable_prefix_caching,
        "enforce_eager": is_eager(config),
        "generation_config": "vllm",  # not the model's generation_config.json
        "logprobs_mode": "processed_logprobs",  # after temperature, top-k and top-p
        "worker_extension_cls": "nemo_rl_lite.generation.vllm.worker.WorkerExtension",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    ours |= _device_arguments(config) | _model_arguments(config)
    theirs = config.generation.vllm_kwargs
    return ours | theirs | {"hf_overrides": theirs.get("hf_overrides", {}) | ours["hf_overrides"]}
