"""vLLM as an engine. It needs a process of its own, and is imported only there."""

import logging
import os
import uuid
import warnings
from typing import Any

import torch

from nemo_rl_lite.generation.engine import Completion, EngineConfig, Request
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.ops.checksum import MODULUS
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.errors import InputError, summarize

TRANSFER_BACKEND = "nemo_rl_lite"
_ENV = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine lives in this process
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica is within one node; vLLM would otherwise probe a public address
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",  # it logs errors about optional kernels; real ones are raised
}
_CPU_ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def _device_options(config: EngineConfig) -> dict[str, Any]:
    settings = config.generation.vllm_cfg
    if config.on_gpu:
        sleeps = config.generation.colocated.enabled
        return {"gpu_memory_utilization": settings.gpu_memory_utilization, "enable_sleep_mode": sleeps}
    return {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": settings.cpu_kv_cache_mib << 20}


class VllmEngine:
    def load(self, config: EngineConfig) -> None:
        for name, value in (_ENV if config.on_gpu else _ENV | _CPU_ENV).items():
            os.environ.setdefault(name, value)
        warnings.filterwarnings("ignore", module="vllm")
        logging.getLogger("torch._library.triton").setLevel(logging.ERROR)
        self.config, self._asleep = config, False
        settings = config.generation.vllm_cfg
        try:
            from vllm import LLM

            self.llm = LLM(
                config.model_name,
                tokenizer=config.tokenizer_name,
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
            )
        except Exception as error:  # it refuses a model, a size or a machine with errors of many kinds
            reason = error.errors()[0]["msg"] if hasattr(error, "errors") else summarize(error)
            raise InputError(
                f"vLLM cannot start: {reason}. logger.verbose=true shows its log, "
                "and policy.generation.backend=transformers does without it"
            ) from None

    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool) -> list[Completion]:
        from vllm import SamplingParams

        stops = self.config.generation.stop_strings
        parameters = [
            SamplingParams(
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                logprobs=0,  # only the sampled token's
                ignore_eos=True,  # which would add the EOS ids of generation_config.json to ours
                stop_token_ids=self.config.stop_ids,
                stop=stops,
                detokenize=bool(stops),
                skip_special_tokens=False,
            )
            for request in requests
        ]
        salt = {} if use_cache else {"cache_salt": uuid.uuid4().hex}
        prompts = [{"prompt_token_ids": list(request.prompt), **salt} for request in requests]
        outputs = [result.outputs[0] for result in self.llm.generate(prompts, parameters, use_tqdm=False)]
        version = int(self.llm.get_weight_version())
        return [
            Completion(
                tokens=list(output.token_ids),
                logprobs=[top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)],
                truncated=output.finish_reason == "length",
                weight_version=version,
            )
            for output in outputs
        ]

    def sleep(self) -> None:
        self.llm.sleep(level=2)  # level 1 would pin in host memory the weights that the refit replaces
        self._asleep = True

    def open_link(self, link: Link) -> None:
        self.llm.init_weight_transfer_engine({"init_info": {"link": link}})

    def begin_refit(self) -> None:
        if self._asleep:
            self.llm.wake_up(["weights"])  # the KV cache's memory stays free for the buckets
        self.llm.start_weight_update()

    def load_bucket(self, bucket: Bucket) -> None:
        self.llm.update_weights({"update_info": {"bucket": bucket}})

    def finish_refit(self, version: int, sent: dict[str, int], dtype: torch.dtype) -> list[str]:
        self.llm.finish_weight_update(str(version))
        if self._asleep:
            self.llm.wake_up()
            self._asleep = False
        self.llm.reset_prefix_cache()

        return _mismatched(sent, self.llm.collective_rpc("holdings", args=(dtype,)))


def _mismatched(sent: dict[str, int], holdings: list[dict[str, Any]]) -> list[str]:
    """Takes what each tensor-parallel rank holds. Of a fused parameter, only the parts at fault are named."""
    wrong = sent.keys() - {source for held in holdings[0].values() for source in held.sources}
    for name, held in holdings[0].items():
        parts = [sum(shards) % MODULUS for shards in zip(*(rank[name].checksums for rank in holdings), strict=True)]
        expected = {source: sent.get(source, 0) * len(holdings) % MODULUS for source in held.sources}
        if (sum(parts) - sum(expected.values())) % MODULUS:
            wrong |= {source for source, value in expected.items() if value not in parts} or {*held.sources} or {name}
    return sorted(wrong)
