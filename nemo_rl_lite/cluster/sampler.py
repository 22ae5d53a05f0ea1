"""The driver's handle on the generation workers: it divides requests among them, and refits them from a model."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise

import torch

from nemo_rl_lite.cluster.dispatch import Dispatcher, Home
from nemo_rl_lite.cluster.engines import Engines
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.generation.engine import Completion, Engine, EngineConfig, Request
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.generation.vllm.support import needs_bfloat16
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.pretrained import absolute_name, load_model_config
from nemo_rl_lite.ops.linear import emulates_bf16
from nemo_rl_lite.utils.terminal import say, warn
from nemo_rl_lite.workers.refit import RefitRequest, RefitWorker

# The size of a token in the KV cache is an estimate, and vLLM refuses a cache that is too small for one sequence.
_FEWEST_CACHED_SEQUENCES = 2
_SMALLEST_CACHE_MIB = 256


def _sampler_dtype(engines: Engines, policy: Model) -> tuple[torch.dtype, str]:
    """Returns the engines' dtype, and the reason for it."""
    compute = DTYPES[policy.config.precision].compute
    asked = engines.spec.generation.vllm_cfg.precision
    if asked:
        return getattr(torch, asked), "as asked"
    model = load_model_config(policy.config.model_name, revision=policy.config.revision)
    if engines.spec.backend == "vllm" and needs_bfloat16(model):
        return torch.bfloat16, "since vLLM's Gated DeltaNet takes no other"
    is_slow = not engines.group.on_gpus and emulates_bf16(torch.device("cpu"), compute)
    if is_slow and not policy.report.decoder:
        return torch.float32, "since this CPU lacks bf16 instructions"
    return compute, "like the policy's compute"


def _report_merging(reason: str, dtype: torch.dtype) -> None:
    message = f"each refit merges the adapters into the weights, since {reason}"
    if dtype == torch.float32:
        say(f"LoRA: {message}")
    else:
        warn(
            f"{message}. In bfloat16 that can lose most of a small update; "
            "policy.generation.vllm_cfg.precision=float32 or policy.generation.backend=transformers keeps it"
        )


class Sampler:
    """Samples from a model. The engines hold its weights only after a `refit`."""

    def __init__(
        self,
        engines: Engines,
        policy: Model,
        max_length: int,
        stop_ids: list[int],
        most_tokens: int | None,
        takes_stop_strings: bool = False,
        returns_routes: bool = False,
    ) -> None:
        """Loads the engines, and links them to the policy.

        `most_tokens`, if known, sizes vLLM's KV cache on a CPU. More than that only takes longer.
        """
        self._workers = policy.workers
        self._engines = engines.group
        self.generation = engines.spec.generation
        self.backend = engines.spec.backend
        self.overlapped = engines.spec.overlapped
        self.replicas = engines.group.size
        self.runs_decoder = policy.report.decoder is not None  # and not the engine's own model
        on_gpus = engines.group.on_gpus
        self.colocated = on_gpus and self.generation.colocated.enabled and not self.overlapped
        self.dtype, reason = _sampler_dtype(engines, policy)
        say(f"Sampler's dtype: {str(self.dtype).removeprefix('torch.')}, {reason}")
        if self.colocated:
            say("Colocated: the policy and its optimizer wait in host memory while the engines sample")

        self._offload_policy()
        config = self._engine_config(policy, max_length, stop_ids, most_tokens)
        config = replace(config, takes_stop_strings=takes_stop_strings, returns_routes=returns_routes)
        report = self._engines.call(Engine.load, config)[0]
        link = engines.new_link()
        self._open(link)
        self._plan_refit(policy, link, report.merging_reason)
        self.dispatcher = Dispatcher(self._engines)

    def _engine_config(
        self, policy: Model, max_length: int, stop_ids: list[int], most_tokens: int | None
    ) -> EngineConfig:
        generation = self.generation
        if self.backend == "vllm" and not self._engines.on_gpus:
            cache_mib = self._cpu_cache_mib(policy, max_length, most_tokens)
            vllm_cfg = generation.vllm_cfg.model_copy(update={"cpu_kv_cache_mib": cache_mib})
            generation = generation.model_copy(update={"vllm_cfg": vllm_cfg})
        config = policy.config
        return EngineConfig(
            model_name=config.model_name,
            tokenizer_name=absolute_name(config.tokenizer.name or config.model_name),
            on_gpu=self._engines.on_gpus,
            dtype=self.dtype,
            max_length=max_length,
            stop_ids=stop_ids,
            generation=generation,
            added_tokens=config.tokenizer.add_tokens,
            vocabulary=policy.report.vocabulary if config.tokenizer.add_tokens else None,
            revision=config.revision,
            tokenizer_revision=config.tokenizer_revision,
            lora=config.dtensor_cfg.lora_cfg,
            decoder=policy.report.decoder,
        )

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

    def _plan_refit(self, policy: Model, link: Link, merging_reason: str | None) -> None:
        # The engines get the weights as the policy's forward pass sees them, rounded to its compute dtype.
        compute = DTYPES[policy.config.precision].compute
        dtype = min(self.dtype, compute, key=lambda dtype: dtype.itemsize)
        if merging_reason:
            dtype = self.dtype  # a merged weight has more bits than its parts
            _report_merging(merging_reason, dtype)
        request = RefitRequest(
            model=policy.name,
            bucket_bytes=int(self.generation.refit_bucket_mib * 2**20),
            dtype=None if self.runs_decoder else dtype,
            checkpoint_names=self.backend == "vllm" and not self.runs_decoder,
            merges_adapters=bool(merging_reason),
        )
        self._buckets = self._workers.call(RefitWorker.plan_refit, request)[0]
        self._sent: dict[str, int] = {}  # each tensor's latest checksum
        sizes = [bucket.nbytes for bucket in self._buckets if not bucket.is_frozen]
        excess = ", the size of the largest tensor" if max(sizes) > request.bucket_bytes else ""
        what = "only what is trained, with the adapters unmerged, " if len(sizes) < len(self._buckets) else ""
        size = f"{len(sizes)} bucket(s) of up to {max(sizes) / 2**20:.3g} MiB{excess}"
        say(f"Refit: {what}through {link.kind}, in {size}")

    def _offload_policy(self) -> None:
        if self.colocated:
            self._workers.call(RefitWorker.offload)

    def sleep(self) -> None:
        """Hands shared GPUs back to the policy, until the next refit."""
        if self.colocated:
            with self.dispatcher.paused(in_flight=False):
                self._engines.call(Engine.sleep)
            self._workers.call(RefitWorker.onload)

    def refit(self, version: int, in_flight: bool = False) -> list[str]:
        """Sends the policy's weights. Returns the names of those that some engine does not hold as they were sent.

        Replies that are under way finish first or, with `in_flight`, go on with the new weights.
        """
        with self.dispatcher.paused(in_flight):
            return self._send_weights(version)

    def _send_weights(self, version: int) -> list[str]:
        self._offload_policy()
        self._engines.call(Engine.begin_refit)
        is_first = not self._sent
        for index in [index for index, bucket in enumerate(self._buckets) if is_first or not bucket.is_frozen]:
            offers = [bucket for bucket in self._workers.call(RefitWorker.send_bucket, index) if bucket]
            handles = {device: handle for offer in offers for device, handle in offer.handles.items()}
            self._sent |= offers[0].checksums
            self._engines.call(Engine.load_bucket, replace(offers[0], handles=handles))
        self._workers.call(RefitWorker.release_bucket)
        if self.colocated:
            self._workers.call(RefitWorker.release_cached_memory)
        mismatched = self._engines.call(Engine.finish_refit, version, self._sent)
        return list(dict.fromkeys(name for names in mismatched for name in names))

    def submit_evenly(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        """Gives each replica an even run of the requests, so that the same ones always share a batch."""
        bounds = [len(requests) * replica // self.replicas for replica in range(self.replicas + 1)]
        homes = [Home(replica) for replica, (start, stop) in enumerate(pairwise(bounds)) for _ in range(start, stop)]
        return self.dispatcher.submit(requests, homes)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Samples a completion for each request, and waits for them all."""
        return [future.result() for future in self.submit_evenly(requests)]
