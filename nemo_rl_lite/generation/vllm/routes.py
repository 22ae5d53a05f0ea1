"""Gets each request's routes from vLLM, for router replay. On GPUs vLLM returns them, and on CPUs we record them."""

from typing import Any

import numpy as np

from nemo_rl_lite.generation.engine import EngineConfig, Request
from nemo_rl_lite.generation.routes import RouteLog, refuse_replay, route_dtype
from nemo_rl_lite.utils.compat import vllm_routes

_UNRECORDED_ARGUMENTS = ("speculative_config", "prefix_match_unit")  # they drop or copy tokens within a page


def route_arguments(config: EngineConfig) -> dict[str, Any]:
    """Returns the further arguments of `vllm.LLM`. Raises InputError for settings under which it gives no routes."""
    settings = config.generation.vllm_cfg
    theirs = config.generation.vllm_kwargs
    if config.on_gpu:
        if not settings.enable_prefix_caching:
            raise refuse_replay("vLLM returns no routes under policy.generation.vllm_cfg.enable_prefix_caching=false")
        if theirs.get("async_scheduling"):
            raise refuse_replay("policy.generation.vllm_kwargs.async_scheduling keeps routes in flight at a refit")
        return {"enable_return_routed_experts": True, "async_scheduling": False}
    if settings.enforce_eager is False:
        raise refuse_replay("on a CPU, vLLM gives no routes under policy.generation.vllm_cfg.enforce_eager=false")
    for name in _UNRECORDED_ARGUMENTS:
        if theirs.get(name):
            raise refuse_replay(f"on a CPU, vLLM gives no routes under policy.generation.vllm_kwargs.{name}")
    return {}


class RouteRecorder:
    """Runs in a worker on a CPU. It keeps the routes in pages like the KV cache's, where a cache hit finds its own."""

    def __init__(self, worker: Any) -> None:
        self.cache = vllm_routes.cache_shape(worker)
        self._by_slot: np.ndarray | None = None
        self.logs: dict[str, RouteLog] = {}  # by the name of the request
        vllm_routes.watch_routes(worker, self.cache.group, self._record)

    def _slots(self, request: vllm_routes.ScheduledRequest, start: int) -> np.ndarray:
        """Returns where the request's tokens lie, from a position to the end of this pass."""
        size = self.cache.page_size
        pages, offsets = np.divmod(np.arange(start, request.start + len(request.routes)), size)
        return np.take(request.pages, pages) * size + offsets

    def _record(self, requests: list[vllm_routes.ScheduledRequest]) -> None:
        if self._by_slot is None:
            like = requests[0].routes
            self._by_slot = np.zeros((self.cache.pages * self.cache.page_size, *like.shape[1:]), like.dtype)
        for request in requests:  # all of them first, since one may hit the pages that another has just filled
            self._by_slot[self._slots(request, request.start)] = request.routes
        for request in requests:
            if "routes_from" not in request.extra_args:
                continue
            log = self.logs.setdefault(request.extra_args["name"], RouteLog(request.extra_args["routes_from"]))
            log.add(self._by_slot[self._slots(request, log.end)], request.start + len(request.routes))


class VllmRoutes:
    """The engine's end: it asks for a request's routes, and collects them."""

    def __init__(self, llm: Any, config: EngineConfig) -> None:
        self._llm = llm
        self._on_gpu = config.on_gpu
        self._dtype = route_dtype(llm.model_config.get_num_experts())
        self._layers = llm.collective_rpc("expert_layers")[0]
        self._asked: set[str] = set()
        if not self._layers:
            raise refuse_replay("vLLM's model does not report its experts; use policy.generation.backend=transformers")
        if config.on_gpu:
            return
        cache = llm.collective_rpc("record_routes")[0]
        if config.generation.vllm_cfg.enable_prefix_caching and not cache.keeps_every_page:
            raise refuse_replay(
                "on a CPU, a model with no full attention needs policy.generation.vllm_cfg.enable_prefix_caching=false"
            )

    def ask(self, name: str, request: Request, params: Any) -> None:
        """Adds to a request's sampling parameters."""
        start = request.routes_from
        if start is not None:
            self._asked.add(name)
        if self._on_gpu:
            params.routed_experts_prompt_start = len(request.prompt) - 1 if start is None else start
        elif start is not None:
            params.extra_args |= {"name": name, "routes_from": start}

    def take(self, results: list[Any]) -> dict[str, np.ndarray]:
        """Returns the routes of the finished requests that asked for them, by name."""
        found = {one.request_id: one.outputs[0].routed_experts for one in results if one.request_id in self._asked}
        self._asked.difference_update(found)
        if found and not self._on_gpu:
            found = self._llm.collective_rpc("take_routes", args=(list(found),))[0]
        return {name: routes.take(self._layers, axis=1).astype(self._dtype) for name, routes in found.items()}
