"""Wraps every use of vLLM's internals. Tested with vLLM 0.31, by tests/compat/test_vllm.py.

vLLM is optional and reads the environment when it is imported, so only the functions here import it.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Generator, Tensor, nn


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


def set_token_drawing(worker: Any, draw: Callable[[Tensor, dict[int, Generator]], Tensor]) -> None:
    """Makes a worker sample with `draw(logprobs, each row's generator)`, after its own top-k and top-p."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    def sample(
        logits: Tensor, generators: dict[int, Generator], k: Tensor | None, p: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logprobs = apply_top_k_top_p(logits, k, p).log_softmax(1)
        return draw(logprobs, generators), logprobs

    worker.model_runner.sampler.topk_topp_sampler.forward = sample


def reported_name(parameter_name: str) -> str:
    """Returns the name that `load_weights` may report for a parameter: experts lie in a submodule that it omits."""
    return parameter_name.replace(".routed_experts.", ".")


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


def is_engine_death(error: BaseException) -> bool:
    """Tells whether vLLM's engine process has died. The error's class is not exported.

    An error of that class has loaded its module, so this never imports vLLM.
    """
    exceptions = sys.modules.get("vllm.v1.engine.exceptions")
    return exceptions is not None and isinstance(error, exceptions.EngineDeadError)
