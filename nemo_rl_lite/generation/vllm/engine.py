"""Runs vLLM as a generation engine. vLLM needs a process of its own, and is imported only there."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from nemo_rl_lite.data.chat.tokenizer import with_added_tokens
from nemo_rl_lite.generation.engine import (
    SLICE_SECONDS,
    Completion,
    CompletionMaker,
    EngineConfig,
    EngineReport,
    Progress,
    Request,
    VersionSpan,
)
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.generation.vllm import options, sampler
from nemo_rl_lite.generation.vllm.routes import VllmRoutes, route_arguments
from nemo_rl_lite.generation.vllm.weights import VllmWeights, lora_arguments
from nemo_rl_lite.generation.weights import ModuleWeights
from nemo_rl_lite.model.pretrained import quiet_transformers
from nemo_rl_lite.utils.compat import vllm as vllm_compat
from nemo_rl_lite.utils.compat import vllm_cpu
from nemo_rl_lite.utils.errors import InputError, root_cause, summarize


def _refusal_reason(error: Exception, error_log: Path) -> str:
    if isinstance(error, ValidationError):  # its first line only counts the errors
        return error.errors()[0]["msg"]
    logged = vllm_compat.worker_start_up_traceback(error_log.read_text(errors="replace"))
    return root_cause(logged) or summarize(error)


class VllmEngine:
    """Implements `Engine` with one vLLM replica, which may be tensor parallel."""

    weights: ModuleWeights | VllmWeights

    def load(self, config: EngineConfig) -> EngineReport:
        """Starts vLLM. Raises InputError if it refuses the model, the settings or the machine."""
        self._folder = tempfile.TemporaryDirectory()
        error_log = Path(self._folder.name, "errors.log")
        error_log.touch()
        options.set_environment(config, error_log)
        vllm_compat.silence_import_warnings()
        quiet_transformers()
        self.config = config
        self.version = 0
        self._maker = CompletionMaker(config)
        self._spans: dict[str, list[VersionSpan]] = {}  # of each unfinished request
        self._asleep = False
        self._lora_request = None
        for_routes = route_arguments(config) if config.returns_routes else {}
        try:
            report = self._start(for_routes)
            self._routes = VllmRoutes(self.llm, config) if config.returns_routes else None
        except InputError:
            raise
        except Exception as error:  # vLLM's refusals share no base class
            raise InputError(
                f"vLLM cannot start: {_refusal_reason(error, error_log)}. logger.verbose=true shows its log, "
                "and policy.generation.backend=transformers does without it"
            ) from None
        if options.uses_our_sampler(config):
            self.llm.collective_rpc("use_our_sampler")
        if not config.on_gpu:
            self.llm.collective_rpc("tune_for_cpu", args=(options.is_eager(config),))
        return report

    def _start(self, for_routes: dict[str, Any]) -> EngineReport:
        from vllm import LLM

        config = self.config
        if not config.on_gpu:
            vllm_cpu.prepare_imports()
        arguments = options.llm_arguments(config, self._tokenizer_name()) | for_routes
        if config.decoder:
            self.llm = LLM(**arguments)
            (model,) = self.llm.apply_model(lambda model: model.decoder.lm.model)
            self.weights = ModuleWeights(model, config.device)
            return EngineReport()
        for_lora, merging_reason = lora_arguments(config, arguments) if config.lora.enabled else ({}, None)
        self.llm = LLM(**for_lora | arguments)
        self.weights = VllmWeights(self.llm, config, runs_adapters=bool(for_lora))
        if self.weights.adapter:
            self._lora_request = self.weights.adapter.request
        return EngineReport(merging_reason)

    def _tokenizer_name(self) -> str:
        """Returns a name that vLLM can load the tokenizer by, with its added tokens."""
        if not self.config.added_tokens:
            return self.config.tokenizer_name
        folder = f"{self._folder.name}/tokenizer"
        tokenizer = with_added_tokens(
            self.config.tokenizer_name, self.config.tokenizer_revision, self.config.added_tokens
        )
        tokenizer.save_pretrained(folder)
        return folder

    def _sampling_params(self, request: Request) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = request.sampling
        stop_strings = [*(self.config.generation.stop_strings or ()), *request.stop_strings]
        drawing: dict[str, Any] = {"extra_args": sampler.extra_args(request.seed, sampling)}
        if not options.uses_our_sampler(self.config):
            drawing = {
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or 0,
                "seed": request.seed,
            }
        return SamplingParams(
            max_tokens=request.max_new_tokens,
            logprobs=0,  # only the sampled token's
            flat_logprobs=True,  # and not an object for each
            output_kind=RequestOutputKind.FINAL_ONLY,
            ignore_eos=True,  # `stop_ids` has them all, and is the same for every backend
            stop_token_ids=self.config.stop_ids,
            stop=stop_strings,
            detokenize=bool(stop_strings),
            skip_special_tokens=False,
            **drawing,
        )

    def advance(self, requests: dict[int, Request]) -> Progress:
        """Takes on new requests, and steps vLLM for a slice of time."""
        engine = self.llm.llm_engine
        for number, request in requests.items():
            prompt: Any = {"type": "token", "prompt_token_ids": list(map(int, request.prompt))}
            if request.cache_salt:
                prompt["cache_salt"] = request.cache_salt
            params = self._sampling_params(request)
            if self._routes:
                self._routes.ask(str(number), request, params)
            engine.add_request(str(number), prompt, params, lora_request=self._lora_request)
            self._spans[str(number)] = [VersionSpan(0, self.version)]
        finished: dict[int, Completion] = {}
        tokens = 0
        deadline = time.monotonic() + SLICE_SECONDS
        while engine.has_unfinished_requests() and time.monotonic() < deadline:
            results = engine.step()
            tokens += len(results) + vllm_compat.request_counts(self.llm).running
            routes = self._routes.take(results) if self._routes else {}
            for result in results:
                finished[int(result.request_id)] = self._completion(result, routes.get(result.request_id))
        return Progress(finished, vllm_compat.request_counts(self.llm).waiting, tokens)

    def _completion(self, result: Any, routes: np.ndarray | None) -> Completion:
        (output,) = result.outputs
        logprobs = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
        truncated = output.finish_reason == "length"
        spans = self._spans.pop(result.request_id)
        return self._maker.make(list(output.token_ids), logprobs, truncated, spans, routes)

    def sleep(self) -> None:
        """Frees the weights and the KV cache."""
        # Level 1 keeps the weights in host memory, which is a waste unless they are frozen.
        level = 1 if self.config.lora.enabled else 2
        self.llm.sleep(level, mode="keep" if self._routes else "abort")  # with routes, it allows no other
        self._asleep = True

    def open_link(self, link: Link) -> None:
        """Connects each of vLLM's workers to the policy."""
        self.weights.open_link(link)

    def begin_refit(self) -> None:
        """Allocates the weights again after `sleep`."""
        if self._asleep:
            self.llm.wake_up(["weights"])  # the KV cache's memory stays free for the buckets

    def load_bucket(self, bucket: Bucket) -> None:
        """Has each of vLLM's workers receive a bucket and load its shard."""
        self.weights.load_bucket(bucket)

    def finish_refit(self, version: int, sent: dict[str, int]) -> list[str]:
        """Ends the update, clears the prefix cache, and returns the names of the tensors that differ from `sent`."""
        mismatched = self.weights.finish(sent)
        if self._asleep:
            self.llm.wake_up()
            self._asleep = False
        self._reset_cache()
        for name, sampled in vllm_compat.sampled_so_far(self.llm).items():
            self._spans[name] = [
                *(span for span in self._spans[name] if span.start < sampled),
                VersionSpan(sampled, version),
            ]
        self.version = version
        return mismatched

    def _reset_cache(self) -> None:
        if self._routes:  # an engine that returns routes must be paused for this
            self.llm.sleep(level=0, mode="keep")
        self.llm.reset_prefix_cache(reset_running_requests=True)
        if self._routes:
            self.llm.wake_up(["scheduling"])
