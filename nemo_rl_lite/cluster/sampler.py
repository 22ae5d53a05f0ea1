"""The driver's handle on the generation workers: it divides requests among them, and refits them from a model."""

import math
from dataclasses import replace
from itertools import pairwise

import torch

from nemo_rl_lite.cluster.engines import Engines
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.generation.engine import Completion, Engine, EngineConfig, Request
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.pretrained import absolute_name
from nemo_rl_lite.ops.linear import emulates_bf16
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.workers.refit import RefitWorker

# The size of a token in the KV cache is an estimate, and vLLM refuses a cache that is too small for one sequence.
_FEWEST_CACHED_SEQUENCES = 2
_SMALLEST_CACHE_MIB = 256


def _sampler_dtype(engines: Engines, compute: torch.dtype) -> tuple[torch.dtype, str]:
    """Returns the engines' dtype, and the reason for it."""
    asked = engines.spec.generation.vllm_cfg.precision
    if asked:
        return getattr(torch, asked), "as asked"
    if not engines.group.on_gpus and emulates_bf16(torch.device("cpu"), compute):
        return torch.float32, "since this CPU lacks bf16 instructions"
    return compute, "like the policy's compute"


class Sampler:
    """Samples from a model. The engines hold its weights only after a `refit`."""

    def __init__(
        self, engines: Engines, policy: Model, max_length: int, stop_ids: list[int], most_tokens: int | None
    ) -> None:
        """Loads the engines, and links them to the policy.

        `most_tokens`, if known, sizes vLLM's KV cache on a CPU. A call of `generate` with more only takes longer.
        """
        self._workers = policy.workers
        self._engines = engines.group
        self.generation = engines.spec.generation
        self.backend = engines.spec.backend
        self.overlapped = engines.spec.overlapped
        on_gpus = engines.group.on_gpus
        self.colocated = on_gpus and self.generation.colocated.enabled and not self.overlapped
        self.dtype, reason = _sampler_dtype(engines, DTYPES[policy.config.precision].compute)
        say(f"Sampler's dtype: {str(self.dtype).removeprefix('torch.')}, {reason}")
        if self.colocated:
            say("Colocated: the policy and its optimizer wait in host memory while the engines sample")

        self._offload_policy()
        model = policy.config.model_name
        tokenizer = absolute_name(policy.config.tokenizer.name or model)
        config = EngineConfig(model, tokenizer, on_gpus, self.dtype, max_length, stop_ids, self.generation)
        added_tokens = policy.config.tokenizer.add_tokens
        if added_tokens:
            config = replace(config, added_tokens=added_tokens, vocabulary=policy.report.vocabulary)
        config = replace(config, revision=policy.config.revision, tokenizer_revision=policy.config.tokenizer_revision)
        if self.backend == "vllm" and not on_gpus:
            cache_mib = self._cpu_cache_mib(policy, max_length, most_tokens)
            vllm_cfg = self.generation.vllm_cfg.model_copy(update={"cpu_kv_cache_mib": cache_mib})
            config = replace(config, generation=self.generation.model_copy(update={"vllm_cfg": vllm_cfg}))
        self._engines.call(Engine.load, config)
        link = engines.new_link()
        self._open(link)
        self._plan_refit(policy, link)

    def _cpu_cache_mib(self, policy: Model, max_length: int, most_tokens: int | None) -> int:
        """Returns the size of vLLM's KV cache, which on a CPU is all resident whether it is used or not."""
        limit = self.generation.vllm_cfg.cpu_kv_cache_mib
        if most_tokens is None:
            return limit
        tokens = max(most_tokens, _FEWEST_CACHED_SEQUENCES * max_length)
        token_bytes = policy.report.cached_values * self.dtype.itemsize
        needed = max(_SMALLEST_CACHE_MIB, math.ceil(tokens * token_bytes / 2**20))
        if needed < limit:
            say(f"KV cache: {needed} MiB, which is enough for a step")
        return min(needed, limit)

    def _open(self, link: Link) -> None:
        width = self.generation.vllm_cfg.tensor_parallel_size
        ends = [replace(link, rank=1 + replica * width) for replica in range(self._engines.size)]
        wait = self._workers.submit(RefitWorker.open_link, link)  # each side blocks until the other has joined
        self._engines.scatter(Engine.open_link, ends)
        wait()

    def _plan_refit(self, policy: Model, link: Link) -> None:
        # The engines get the weights as the policy's forward pass sees them, rounded to its compute dtype.
        compute = DTYPES[policy.config.precision].compute
        self._wire_dtype = min(self.dtype, compute, key=lambda dtype: dtype.itemsize)
        if policy.config.dtensor_cfg.lora_cfg.enabled:  # but a merged weight has more bits than its parts
            self._wire_dtype = self.dtype
        limit = int(self.generation.refit_bucket_mib * 2**20)
        checkpoint_names = self.backend == "vllm"
        sizes = self._workers.call(RefitWorker.plan_refit, policy.name, self._wire_dtype, limit, checkpoint_names)[0]
        self._bucket_count = len(sizes)
        excess = ", the size of the largest tensor" if max(sizes) > limit else ""
        say(f"Refit: through {link.kind}, in {len(sizes)} bucket(s) of up to {max(sizes) / 2**20:.3g} MiB{excess}")

    def _offload_policy(self) -> None:
        if self.colocated:
            self._workers.call(RefitWorker.offload)

    def sleep(self) -> None:
        """Hands shared GPUs back to the policy, until the next refit."""
        if self.colocated:
            self._engines.call(Engine.sleep)
            self._workers.call(RefitWorker.onload)

    def refit(self, version: int) -> list[str]:
        """Sends the policy's weights. Returns the names of those that some engine does not hold as they were sent."""
        self._offload_policy()
        self._engines.call(Engine.begin_refit)
        sent: dict[str, int] = {}
        for index in range(self._bucket_count):
            offers = [bucket for bucket in self._workers.call(RefitWorker.send_bucket, index) if bucket]
            handles = {device: handle for offer in offers for device, handle in offer.handles.items()}
            sent |= offers[0].checksums
            self._engines.call(Engine.load_bucket, replace(offers[0], handles=handles))
        self._workers.call(RefitWorker.release_bucket)
        if self.colocated:
            self._workers.call(RefitWorker.release_cached_memory)
        mismatched = self._engines.call(Engine.finish_refit, version, sent, self._wire_dtype)
        return list(dict.fromkeys(name for names in mismatched for name in names))

    def generate(self, requests: list[Request], sampling: Sampling, use_cache: bool = True) -> list[Completion]:
        """Samples a completion for each request. Neighbours share a replica, which computes their prompt once."""
        replicas = self._engines.size
        bounds = [len(requests) * replica // replicas for replica in range(replicas + 1)]
        shares = [requests[start:stop] for start, stop in pairwise(bounds)]
        results = self._engines.scatter(Engine.generate, shares, sampling, use_cache)
        return [completion for completions in results for completion in completions]
