"""Reads the experts that vLLM chooses. Tested with vLLM 0.31, by tests/compat/test_vllm.py.

Its own `enable_return_routed_experts` needs its V2 runner, which needs Triton. So on a CPU we watch the V1 runner.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class ScheduledRequest(NamedTuple):
    """One request's part in a forward pass."""

    extra_args: dict[str, Any]  # of its sampling parameters
    start: int  # the position of its first token in this pass
    routes: np.ndarray  # of its tokens in this pass, as (tokens, all layers, top k)
    pages: list[int]  # of the KV cache, from its first token on


class CacheShape(NamedTuple):
    group: int  # of layers
    pages: int
    page_size: int
    keeps_every_page: bool  # or else a cache hit may lack those behind a sliding window


def expert_layers(worker: Any) -> list[int]:
    """Returns the indices of the layers that have experts. vLLM's routes have a row for the others too."""
    from vllm.model_executor.layers.fused_moe.layer import MoERunner
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCaptureSource

    kinds = (MoERunner, RoutedExpertsCaptureSource)
    return sorted({module.layer_id for module in worker.get_model().modules() if isinstance(module, kinds)})


def cache_shape(worker: Any) -> CacheShape:
    """Describes the KV cache of the layers with full attention or, if there is none, of some with a window."""
    from vllm.v1.kv_cache_interface import AttentionSpec, FullAttentionSpec

    config = worker.model_runner.kv_cache_config
    specs = [group.kv_cache_spec for group in config.kv_cache_groups]
    ranks = [isinstance(spec, AttentionSpec) + isinstance(spec, FullAttentionSpec) for spec in specs]
    group = ranks.index(max(ranks))
    return CacheShape(group, config.num_blocks, specs[group].block_size, isinstance(specs[group], FullAttentionSpec))


def watch_routes(worker: Any, group: int, on_forward: Callable[[list[ScheduledRequest]], None]) -> None:
    """Makes a worker's V1 runner call `on_forward` after each forward pass. A compiled model reports nothing."""
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
        RoutedExpertsCapturer,
        bind_routed_experts_capturer,
    )

    runner = worker.model_runner
    capturer = RoutedExpertsCapturer(runner.max_num_tokens, worker.vllm_config)
    bind_routed_experts_capturer(worker.get_model(), capturer)
    execute_model = runner.execute_model

    def watched(step: Any, *arguments: Any) -> Any:
        output = execute_model(step, *arguments)
        if not step.total_num_scheduled_tokens:
            return output
        routes = capturer.snapshot_routing_data(step.total_num_scheduled_tokens).numpy()
        requests = []
        for name in runner.input_batch.req_ids:
            state = runner.requests[name]
            own, routes = np.split(routes, [step.num_scheduled_tokens[name]])
            extra_args = state.sampling_params.extra_args
            requests.append(ScheduledRequest(extra_args, state.num_computed_tokens, own, state.block_ids[group]))
        on_forward(requests)
        return output

    runner.execute_model = watched
