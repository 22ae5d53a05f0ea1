"""Runs vLLM as a generation engine. vLLM needs a process of its own, and is imported only there."""

import os
import tempfile
import uuid
from typing import Any

import torch
from pydantic import ValidationError

from nemo_rl_lite.data.chat.tokenizer import with_added_tokens
from nemo_rl_lite.generation.engine import CPU_CACHE_BLOCK_TOKENS, Completion, EngineConfig, Request
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.generation.vllm.checksums import mismatched_tensors
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.compat import vllm as vllm_compat
from nemo_rl_lite.utils.errors import InputError, summarize

TRANSFER_BACKEND = "nemo_rl_lite"
_ENV = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine lives in this process
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica is within one node; vLLM would otherwise probe a public address
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",  # it logs errors about optional kernels; real ones are raised
}
_CPU_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # `speed_up` replaces a part of the V1 runner's sampler
}


def _device_options(config: EngineConfig) -> dict[str, Any]:
    settings = config.generation.vllm_cfg
    if config.on_gpu:
        return {
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "enable_sleep_mode": config.generation.colocated.enabled,
        }
    cache_bytes = settings.cpu_kv_cache_mib * 2**20
    return {"enforce_eager": True, "block_size": CPU_CACHE_BLOCK_TOKENS, "kv_cache_memory_bytes": cache_bytes}


def _resizing_options(config: EngineConfig) -> dict[str, Any]:
    if config.vocabulary is None:
        return {}
    return {"hf_overrides": {"vocab_size": config.vocabulary}, "load_format": "dummy"}  # the first refit sets them


def _refusal_reason(error: Exception) -> str:
    if isinstance(error, ValidationError):  # its first line only counts the errors
        return error.errors()[0]["msg"]
    return summarize(error)


def _as_completion(output: Any, weight_version: int) -> Completion:
    tokens = list(output.token_ids)
    logprobs = [by_token[token].logprob for token, by_token in zip(tokens, output.logprobs, strict=True)]
    return Completion(tokens, logprobs, truncated=output.finish_reason == "length", weight_version=weight_version)


class VllmEngine:
    """Implements `Engine` with one vLLM replica, which may be tensor parallel."""

    def load(self, config: EngineConfig) -> None:
        """Starts vLLM. Raises InputError if it refuses the model, the settings or the machine."""
        variables = _ENV if config.on_gpu else _ENV | _CPU_ENV
        for name, value in variables.items():
            os.environ.setdefault(name, value)
        vllm_compat.silence_import_warnings()
        self.config = config
        self._asleep = False
        settings = config.generation.vllm_cfg
        try:
            from vllm import LLM

            self.llm = LLM(
                config.model_name,
                revision=config.revision,
                tokenizer=self._tokenizer_name(),
                tokenizer_revision=config.tokenizer_revision,
                skip_tokenizer_init=not config.generation.stop_strings,
                dtype=str(config.dtype).removeprefix("torch."),
                max_model_len=config.max_length,
                tensor_parallel_size=settings.tensor_parallel_size,
                distributed_executor_backend="mp" if settings.tensor_parallel_size > 1 else "uni",
                enable_prefix_caching=settings.enable_prefix_caching,
                generation_config="vllm",  # not the model's generation_config.json
                logprobs_mode="processed_logprobs",  # after temperature, top-k and top-p
                weight_transfer_config={"backend": TRANSFER_BACKEND},
                worker_extension_cls="nemo_rl_lite.generation.vllm.transfer.WorkerExtension",
                disable_log_stats=True,
                use_tqdm_on_load=False,
                **_device_options(config),
                **_resizing_options(config),
            )
        except Exception as error:  # vLLM's refusals share no base class
            raise InputError(
                f"vLLM cannot start: {_refusal_reason(error)}. logger.verbose=true shows its log, "
                "and policy.generation.backend=transformers does without it"
            ) from None

    def _tokenizer_name(self) -> str:
        """Returns a name that vLLM can load the tokenizer by, with its added tokens."""
        if not self.config.added_tokens:
            return self.config.tokenizer_name
        self._tokenizer_folder = tempfile.TemporaryDirectory()
        tokenizer = with_added_tokens(
            self.config.tokenizer_name, self.config.tokenizer_revision, self.config.added_tokens
        )
        tokenizer.save_pretrained(self._tokenizer_folder.name)
        return self._tokenizer_folder.name

    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        """Samples a completion for each request. Without `use_cache`, a fresh salt bypasses the prefix cache."""
        from vllm import SamplingParams

        stop_strings = self.config.generation.stop_strings
        parameters = [
            SamplingParams(
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                logprobs=0,  # only the sampled token's
                ignore_eos=True,  # `stop_ids` has them all, and is the same for every backend
                stop_token_ids=self.config.stop_ids,
                stop=stop_strings,
                detokenize=bool(stop_strings),
                skip_special_tokens=False,
            )
            for request in requests
        ]
        salt = {} if use_cache else {"cache_salt": uuid.uuid4().hex}
        prompts = [{"prompt_token_ids": list(request.prompt), **salt} for request in requests]
        results = self.llm.generate(prompts, parameters, use_tqdm=False)
        version = int(self.llm.get_weight_version())
        return [_as_completion(result.outputs[0], version) for result in results]

    def sleep(self) -> None:
        """Frees the weights and the KV cache."""
        self.llm.sleep(level=2)  # level 1 would pin in host memory the weights that the refit replaces
        self._asleep = True

    def open_link(self, link: Link) -> None:
        """Connects each of vLLM's workers to the policy."""
        self.llm.init_weight_transfer_engine({"init_info": {"link": link}})

    def begin_refit(self) -> None:
        """Starts a weight update, allocating the weights again after `sleep`."""
        if self._asleep:
            self.llm.wake_up(["weights"])  # the KV cache's memory stays free for the buckets
        self.llm.start_weight_update()

    def load_bucket(self, bucket: Bucket) -> None:
        """Has each of vLLM's workers receive a bucket and load its shard."""
        self.llm.update_weights({"update_info": {"bucket": bucket}})

    def finish_refit(self, version: int, sent: dict[str, int], dtype: torch.dtype) -> list[str]:
        """Ends the update, clears the prefix cache, and returns the names of the tensors that differ from `sent`."""
        self.llm.finish_weight_update(str(version))
        if self._asleep:
            self.llm.wake_up()
            self._asleep = False
        if not self.config.on_gpu:
            self.llm.collective_rpc("speed_up_on_cpu")
        self.llm.reset_prefix_cache()
        by_rank = self.llm.collective_rpc("parameter_checksums", args=(dtype,))
        return mismatched_tensors(sent, by_rank)
