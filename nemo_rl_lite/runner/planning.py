"""`nemo-rl-lite plan`: shows a job's plan, and searches for the keys that would make it fit."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from nemo_rl_lite.cluster.placement import Placement, split_placement
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.model.expert_settings import check_expert_settings
from nemo_rl_lite.model.first_adapter import with_adapters_settings
from nemo_rl_lite.model.pretrained import load_model_config, position_limit, quiet_transformers
from nemo_rl_lite.model.sizes import ModelSizes, measure_model
from nemo_rl_lite.parallel.dims import check_sizes
from nemo_rl_lite.runner.plan import GIB, USABLE_SHARE, Hardware, Parts, Plan, make_plan
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import print_result

Changes = dict[str, Any]  # by dotted key
_LAYOUT = "policy.dtensor_cfg"
_ENGINE = "policy.generation.vllm_cfg"
_SHORTEST = 1024  # tokens that advice goes down to


def _changed(config: Any, changes: Changes) -> Any:
    for key, value in changes.items():
        first, _, rest = key.partition(".")
        new = _changed(getattr(config, first), {rest: value}) if rest else value
        config = config.model_copy(update={first: new})
    return config


def _halves(size: int) -> Iterator[int]:
    return (size >> times for times in range(1, size.bit_length()) if size >> times >= _SHORTEST)


def _remedies(config: RunConfig) -> Iterator[Changes]:
    """Yields ways to save memory, the cheapest first. Only the last kind changes what is trained on."""
    policy = config.policy
    if policy.precision == "float32":
        yield {"policy.precision": "bfloat16-mixed"}
    yield {f"{_LAYOUT}.activation_checkpointing": True}
    yield {f"{_LAYOUT}.recomputed_layers": None}
    yield from config.memory_remedies
    for tokens in _halves(policy.sequence_packing.train_mb_tokens):
        yield {"policy.sequence_packing.train_mb_tokens": tokens}
    yield {"policy.precision": "bfloat16"}
    yield {f"{_LAYOUT}.cpu_offload": True}
    for length in _halves(policy.max_total_sequence_length):
        yield {"policy.max_total_sequence_length": length}


class Planner:
    """Plans a job, and variants of it, for GPUs of one size."""

    def __init__(self, config: RunConfig, gpu_bytes: int) -> None:
        quiet_transformers()
        self._model_config = load_model_config(config.policy.model_name, revision=config.policy.revision)
        limit = position_limit(self._model_config, samples=config.generation is not None)
        length = min(config.policy.max_total_sequence_length, limit or config.policy.max_total_sequence_length)
        config = config.model_copy(update={"policy": with_adapters_settings(config.policy)})
        self.config: RunConfig = _changed(config, {"policy.max_total_sequence_length": length})
        self._gpu_bytes = gpu_bytes
        self.sizes = functools.cache(self._measure)

    def _measure(self, precision: str) -> ModelSizes:
        return measure_model(_changed(self.config.policy, {"precision": precision}), self._model_config)

    @functools.cached_property
    def _teacher(self) -> ModelSizes | None:
        teacher = self.config.teacher_settings
        if teacher is None or teacher.model_name is None:
            return None
        model_config = load_model_config(teacher.model_name, "teacher.model_name", teacher.revision)
        return measure_model(self.config.policy, model_config)

    def plan(self, changes: Changes) -> Plan:
        config = _changed(self.config, changes)
        cluster = config.cluster
        on_gpus = cluster.gpus_per_node != 0
        per_node = (cluster.gpus_per_node or 1) if on_gpus else cluster.cpu_workers_per_node
        placement = Placement(cluster.num_nodes, per_node, on_gpus, threads=1)
        if config.generation:
            placement, _ = split_placement(placement, config.generation, config.overlaps_sampling)
        check_sizes(config.policy.dtensor_cfg, self._model_config, placement.workers_per_node)
        check_expert_settings(config.policy, self._model_config, placement.size)
        hardware = Hardware(placement.size, placement.workers_per_node, self._gpu_bytes if on_gpus else None)
        return make_plan(
            config, self.sizes(config.policy.precision), hardware, config.schedule.max_num_steps, self._teacher
        )

    def _fits(self, changes: Changes) -> bool:
        try:
            return self.plan(changes).fits
        except InputError:  # the changes make a layout that does not exist
            return False

    def _engine_remedies(self) -> list[Changes]:
        share = {f"{_ENGINE}.gpu_memory_utilization": 0.85}
        wider = [share | {f"{_ENGINE}.tensor_parallel_size": size} for size in (2, 4, 8)]
        return [{}, share, *wider] if self.config.generation else [{}]

    def _with_remedies(self, start: Changes) -> Changes | None:
        """Adds remedies until the job fits, and then drops those that it fits without."""
        changes = start
        for remedy in ({}, *_remedies(self.config)):
            changes = changes | remedy
            if self._fits(changes):
                break
        else:
            return None
        for key in reversed(list(changes)):
            fewer = {name: value for name, value in changes.items() if name != key}
            changes = fewer if self._fits(fewer) else changes
        return changes

    def advice(self) -> list[Changes]:
        """Returns sets of changes, each of which makes the job fit: one on the same GPUs, and one with more."""
        cluster = self.config.cluster
        engines = self._engine_remedies()
        larger = [{"cluster.gpus_per_node": count} for count in (2, 4, 8) if count > (cluster.gpus_per_node or 1)]
        per_node = larger[-1] if larger else {}
        larger += [per_node | {"cluster.num_nodes": cluster.num_nodes * times} for times in (2, 4, 8, 16)]
        recomputing = {f"{_LAYOUT}.activation_checkpointing": True}
        same = [] if self.config.policy.dtensor_cfg.activation_checkpointing else [recomputing]
        on_more = (more | engine | other for more in larger for engine in engines for other in ({}, *same))
        found = [next(filter(None, map(self._with_remedies, engines)), None)]
        if cluster.launcher == "ray":
            found.append(next(filter(self._fits, on_more), None))
        return [changes for changes in found if changes]


def gib(size: float) -> str:
    return f"{size / GIB:.3g} GiB" if size < 100 * GIB else f"{size / GIB:.0f} GiB"


def _overrides(changes: Changes) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]


def _section(title: str, total: float, parts: Parts) -> list[str]:
    return [f"{title}: {gib(total)}", *(f"  {name:16}{gib(size):>12}" for name, size in parts.items() if size)]


def _as_text(planner: Planner, plan: Plan, advice: list[Changes]) -> str:
    config = planner.config
    hardware = plan.hardware
    model = planner.sizes(config.policy.precision)
    where = f"GPU(s) of {gib(hardware.gpu_bytes)}" if hardware.gpu_bytes else "CPU worker(s)"
    what = f"{config.policy.model_name}, of {model.weights / 1e9:.3g}B parameters"
    lines = [f"Estimates for {what}, on {hardware.workers} {where}"]
    if config.cluster.gpus_per_node is None:
        lines.append("cluster.gpus_per_node is not set, so one GPU a node is assumed")
    if config.teacher_settings and not config.teacher_settings.model_name:
        lines.append("teacher.model_name is not set, so no teacher is counted")
    if model.trace_failure:
        lines.append(f"The activations are a guess, since the model cannot be traced: {model.trace_failure}")
    title = f"A worker, on up to {plan.pack_tokens} tokens at once with {plan.recomputed_layers} layer(s) recomputed"
    lines += _section(title, sum(plan.training.values()), plan.training)
    if plan.engine:
        lines += _section("An engine, while it samples", sum(plan.engine.values()), plan.engine)
    phases = {f"+ at {name}": size for name, size in plan.host_phases.items()}
    lines += _section("Host memory on the first node", plan.host_peak, plan.host_throughout | phases)
    lines += _section("Disk", plan.disk_peak, plan.disk)
    if config.checkpointing.enabled and not (config.checkpointing.keep_top_k or config.schedule.max_num_steps):
        lines.append("  That is with one checkpoint, but checkpointing.keep_top_k=null keeps them all")
    if not hardware.gpu_bytes:
        return "\n".join(lines)

    usable = f"{gib(plan.gpu_peak)} of a GPU's usable {gib(USABLE_SHARE * hardware.gpu_bytes)}"
    if plan.fits:
        return "\n".join([*lines, f"It fits, in {usable}"])
    reason = "an engine's weights leave no room for its KV cache" if plan.starves_engine else f"it needs {usable}"
    lines.append(f"It does not fit: {reason}")
    lines += [f"  It would with: {' '.join(_overrides(changes))}" for changes in advice]
    if not config.policy.dtensor_cfg.lora_cfg.enabled:
        lines.append(f"  {_LAYOUT}.lora_cfg.enabled=true would drop the gradients, the optimizer and the reference")
    return "\n".join(lines)


def _as_json(plan: Plan, advice: list[Changes]) -> str:
    def in_gib(sizes: Parts, suffix: str = "") -> dict[str, float]:
        return {name + suffix: round(size / GIB, 3) for name, size in sizes.items()}

    totals = {"gpu_peak": plan.gpu_peak, "host_peak": plan.host_peak, "disk": plan.disk_peak}
    host = plan.host_throughout | plan.host_phases
    parts = {"training": plan.training, "engine": plan.engine, "host": host, "disk": plan.disk}
    details = {
        "parts_gib": {name: in_gib(sizes) for name, sizes in parts.items()},
        "recomputed_layers": plan.recomputed_layers,
        "advice": [_overrides(changes) for changes in advice],
    }
    return json.dumps({**in_gib(totals, "_gib"), "fits": plan.fits, **details})


def run_plan(config: RunConfig, gpu_gib: float, as_json: bool) -> None:
    planner = Planner(config, int(gpu_gib * GIB))
    plan = planner.plan({})
    advice = [] if plan.fits else planner.advice()
    print_result(_as_json(plan, advice) if as_json else _as_text(planner, plan, advice))
