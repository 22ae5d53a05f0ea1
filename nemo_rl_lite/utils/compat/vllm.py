"""Wraps every use of vLLM's internals. Tested with vLLM 0.31, by tests/compat/test_vllm.py.

vLLM is optional and reads the environment when it is imported, so only the functions here import it. The plug-in
classes that we subclass are in generation/vllm/model.py and transfer.py.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

from torch import Tensor, nn


def silence_import_warnings() -> None:
    """Hides the warnings that `VLLM_LOGGING_LEVEL` does not reach. Call it before importing vLLM."""
    warnings.filterwarnings("ignore", module="vllm")
    # Without Triton, torch logs a warning for each Triton operator that vLLM declares.
    logging.getLogger("torch._library.triton").setLevel(logging.ERROR)


def transfer_engine_of(worker: Any) -> Any:
    """Returns a vLLM worker's weight-transfer engine, for which there is no accessor."""
    return worker.weight_transfer_engine


def start_reload(model: nn.Module) -> None:
    """Makes a model accept weights in checkpoint format again, after vLLM has converted its own for its kernels."""
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

    initialize_layerwise_reload(model)


def load_weights(model: Any, tensors: dict[str, Tensor]) -> set[str]:
    """Loads tensors by their checkpoint names, and returns the names of the parameters that they went into.

    Only the model's own loader knows how it fuses and renames them. Some models' loaders report nothing.
    """
    return set(model.load_weights(list(tensors.items())) or ())


def finish_reload(model: nn.Module, model_config: Any) -> None:
    """Ends `start_reload`, converting the remaining layers for vLLM's kernels."""
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    finalize_layerwise_reload(model, model_config)


def repack_cpu_experts(model: nn.Module) -> None:
    """Packs MoE experts for the CPU kernel. vLLM does so at the first load, but not after a reload."""
    for layer in model.modules():
        quant_method = getattr(layer, "quant_method", None)
        kernel = getattr(quant_method, "moe_kernel", None)
        own_parameters = dict(layer.named_parameters(recurse=False))
        if kernel and "w13_weight" in own_parameters:
            kernel.fused_experts.process_weights_after_loading(layer)


def set_cpu_linears(model: nn.Module, linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> None:
    """Makes the unquantized linears and the head call `linear(x, weight, bias)`, until the next reload.

    A layer whose weight vLLM has packed and emptied keeps its own kernel.
    """
    for layer in model.modules():
        if hasattr(layer, "cpu_linear") and layer.get_parameter("weight").dim() == 2:
            vars(layer)["cpu_linear"] = linear


class RunningRequest(NamedTuple):
    extra_args: dict[str, Any]  # of its sampling parameters
    sampled_tokens: int  # so far, also before it was preempted


def set_sampler(worker: Any, draw: Callable[[Tensor, list[RunningRequest]], tuple[Tensor, Tensor]]) -> None:
    """Makes a worker's V1 runner take tokens and their logprobs from `draw(logits, each row's request)`.

    The runner discards what is drawn for a request whose prefill is not yet finished.
    """
    from vllm.v1.outputs import LogprobsTensors, SamplerOutput

    runner = worker.model_runner

    def sample(logits: Tensor, **_: Any) -> SamplerOutput:
        states = [runner.requests[name] for name in runner.input_batch.req_ids]
        requests = [RunningRequest(state.sampling_params.extra_args, len(state.output_token_ids)) for state in states]
        tokens, logprobs = draw(logits, requests)
        column = tokens.int()[:, None]
        unused_ranks = tokens.new_ones(len(tokens))
        return SamplerOutput(column, LogprobsTensors(column, logprobs[:, None], unused_ranks))

    runner.sampler.forward = sample


class RequestCounts(NamedTuple):
    running: int
    waiting: int


def request_counts(llm: Any) -> RequestCounts:
    """Counts the requests in the scheduler of an engine that runs in this process."""
    return RequestCounts(*llm.llm_engine.engine_core.engine_core.scheduler.get_request_counts())


def sampled_so_far(llm: Any) -> dict[str, int]:
    """Returns how many tokens each unfinished request has, by the name that it was added under."""
    states = llm.llm_engine.output_processor.request_states.values()
    return {state.external_req_id: state.detokenizer.num_output_tokens() for state in states}


def lora_ranks() -> tuple[int, ...]:
    """Returns the values that `max_lora_rank` may have."""
    from vllm.config.lora import MaxLoRARanks

    return get_args(MaxLoRARanks)


def lora_obstacle(llm_arguments: dict[str, Any], on_gpu: bool) -> str | None:
    """Returns why vLLM's own model cannot run adapters, or None. vLLM would say so only after loading the weights."""
    from vllm import EngineArgs
    from vllm.model_executor.model_loader import get_model_cls
    from vllm.model_executor.models import supports_lora

    model_config = EngineArgs(**llm_arguments).create_model_config()
    model_class = get_model_cls(model_config)
    if not supports_lora(model_class):
        return f"vLLM's {model_class.__name__} takes no adapters"
    if model_config.is_moe and not on_gpu:
        return "on a CPU, vLLM takes no adapters for a model with experts"
    return None


def adapter_tensors(worker: Any, adapter_id: int) -> Iterator[Tensor]:
    """Yields the unsharded matrices of an adapter, for the layers that use them. vLLM ignores any others in silence."""
    manager = worker.model_runner.lora_manager._adapter_manager
    adapter = manager.get_adapter(adapter_id)
    for name in manager.modules:
        weights = manager._get_lora_layer_weights(adapter, name)
        if weights is None:
            continue
        matrices = [*weights.lora_a, *weights.lora_b] if weights.is_packed else [weights.lora_a, weights.lora_b]
        yield from (matrix for matrix in matrices if matrix is not None)


def reported_name(parameter_name: str) -> str:
    """Returns the name that `load_weights` may report: it omits the submodules of experts and LoRA."""
    return parameter_name.replace(".routed_experts.", ".").replace(".base_layer.", ".")


def split_fused(layer: nn.Module, parameter: Tensor) -> list[Tensor]:
    """Splits a fused parameter, such as QKV, into this rank's shard of each part. Any other is one part.

    Only an attribute of the layer has the parts' sizes.
    """
    sizes = getattr(layer, "output_partition_sizes", [])
    if sizes and sum(sizes) == len(parameter):
        return list(parameter.split(sizes))
    return [parameter]


def kv_head_replicas(layer: nn.Module) -> int:
    """Returns how many tensor-parallel ranks hold each KV head of a QKV layer: several, if ranks outnumber heads."""
    return getattr(layer, "num_kv_head_replicas", 1)


def worker_start_up_traceback(log: str) -> str:
    """Returns the traceback in vLLM's log of a worker process that could not start, or "" if it has none."""
    _, marker, traceback = log.rpartition("WorkerProc failed to start")
    return traceback if marker else ""


def is_engine_death(error: BaseException) -> bool:
    """Tells whether vLLM's engine process has died. The error's class is not exported.

    An error of that class has loaded its module, so this never imports vLLM.
    """
    exceptions = sys.modules.get("vllm.v1.engine.exceptions")
    return exceptions is not None and isinstance(error, exceptions.EngineDeadError)
