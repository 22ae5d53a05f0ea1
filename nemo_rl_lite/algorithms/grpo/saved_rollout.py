"""Stores an asynchronous run's finished rollouts in a checkpoint, and decides whether they still apply.

In format 2, a rollout's tokens, masks, routes and each kind of value lie end to end in a tensor each, and the state
holds the lengths. Format 1 held one rollout, all in the state.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor

from nemo_rl_lite.batch import Group, Routes
from nemo_rl_lite.checkpoint.store import ALGORITHM_TENSORS, Checkpoint
from nemo_rl_lite.cluster.model import Metrics

# The starts of the keys that do not decide a rollout. Any other key does, so that a new one errs on the safe side.
_NO_EFFECT = (
    "output_dir",
    "cluster.",
    "logger.",
    "checkpointing.",
    "loss_fn.",
    "data.train.",  # the examples and the model are checked by their content
    "data.validation",
    "data.num_workers",
    "data.cache_dir",
    "policy.model_name",
    "policy.revision",
    "policy.optimizer.",
    "policy.scheduler.",
    "policy.max_grad_norm",
    "policy.router_aux_loss_coef",
    "policy.grad_reduce_dtype",
    "policy.compile",
    "policy.deterministic",
    "policy.train_micro_batch_size",
    "policy.sequence_packing.",
    "policy.dtensor_cfg.",
    "policy.fp8_cfg.",
    "policy.generation.cpu_replicas",
    "policy.generation.refit_bucket_mib",
    "policy.generation.colocated.",
    "policy.generation.vllm_cfg.tensor_parallel_size",
    "policy.generation.vllm_cfg.gpu_memory_utilization",
    "policy.generation.vllm_cfg.enable_prefix_caching",
    "policy.generation.vllm_cfg.cpu_kv_cache_mib",
    "grpo.max_num_",
    "grpo.val_",
    "grpo.early_stopping_patience",
    "grpo.num_val_",
    "grpo.reward_workers",
    "grpo.agent_host",
    "grpo.max_concurrent_agents",
    "grpo.loss",
    "grpo.updates_per_rollout",
    "grpo.num_logged_samples",
    "grpo.logprob_error_threshold",
)


def outdating_changes(checkpoint: Checkpoint) -> list[str]:
    """Describes each change since the checkpoint that bears on sampling, rewards or advantages."""
    return [text for key, text in checkpoint.changes.items() if not key.startswith(_NO_EFFECT)]


@dataclass(frozen=True)
class Rollout:
    """One step's sampled data."""

    minibatches: list[list[Group]]  # to train on
    metrics: Metrics  # of all that was sampled
    samples: list[dict[str, Any]]
    seconds: float


def _outline(group: Group) -> dict[str, Any]:
    lengths = [len(tokens) for tokens in group.continuations]
    return {
        "prompt": len(group.prompt),
        "lengths": lengths,
        "values": list(group.values),
        "branches": group.branches,
        "routes": group.routes is not None,
    }


def as_state(rollouts: dict[int, Rollout]) -> dict[int, Any]:
    """Returns all but the arrays, in values that JSON can hold."""
    return {
        step: vars(rollout) | {"minibatches": [list(map(_outline, groups)) for groups in rollout.minibatches]}
        for step, rollout in rollouts.items()
    }


def _arrays(group: Group) -> Iterator[tuple[str, Any]]:
    yield "tokens", np.asarray(group.prompt, np.int32)
    yield from (("tokens", np.asarray(tokens, np.int32)) for tokens in group.continuations)
    yield from (("masks", np.asarray(mask, bool)) for mask in group.masks or ())
    for name, by_sequence in group.values.items():
        yield from ((f"values/{name}", values) for values in by_sequence)
    if group.routes:
        yield from (("routes", routes) for routes in (group.routes.prompt, *group.routes.continuations))


def as_tensors(rollouts: dict[int, Rollout]) -> dict[str, Tensor]:
    parts: dict[str, list[Any]] = {}
    for step, rollout in rollouts.items():
        for groups in rollout.minibatches:
            for kind, array in (pair for group in groups for pair in _arrays(group)):
                parts.setdefault(f"{step}/{kind}", []).append(array)
    return {name: torch.from_numpy(np.concatenate(arrays)) for name, arrays in parts.items()}


class _Reader:
    """Reads one step's groups back, in the order that they were written."""

    def __init__(self, arrays: dict[str, np.ndarray], step: str) -> None:
        self._rest = arrays
        self._step = step

    def _take(self, kind: str, count: int) -> np.ndarray:
        name = f"{self._step}/{kind}"
        taken = self._rest[name][:count]
        self._rest[name] = self._rest[name][count:]
        return taken

    def _routes(self, outline: dict[str, Any]) -> Routes:
        prompt = self._take("routes", outline["prompt"])
        return Routes(prompt, [self._take("routes", length - 1) for length in outline["lengths"]])

    def group(self, outline: dict[str, Any]) -> Group:
        prompt = self._take("tokens", outline["prompt"]).tolist()
        continuations = [self._take("tokens", length) for length in outline["lengths"]]
        masks = [self._take("masks", length) for length in outline["lengths"]]
        counts = [int(np.count_nonzero(mask)) for mask in masks]
        values = {name: [self._take(f"values/{name}", count) for count in counts] for name in outline["values"]}
        routes = self._routes(outline) if outline.get("routes") else None  # older checkpoints lack the key
        is_tree = outline["branches"]
        return Group(prompt, continuations, masks, separable=True, values=values, branches=is_tree, routes=routes)


def saved_steps(checkpoint: Checkpoint) -> list[int]:
    """Returns the steps whose rollouts a checkpoint holds."""
    state = checkpoint.state["algorithm"]
    return [checkpoint.step + 1] if state.get("rollout") else list(map(int, state.get("rollouts", ())))


def load_rollouts(checkpoint: Checkpoint) -> dict[int, Rollout]:
    state = checkpoint.state["algorithm"]
    saved = state.get("rollout")
    if saved:  # format 1
        groups = [Group(**group) for group in saved["groups"]]
        rollout = Rollout([groups] if groups else [], saved["metrics"], saved["samples"], saved["seconds"])
        return {checkpoint.step + 1: rollout}
    arrays = load_file(checkpoint.path / ALGORITHM_TENSORS) if checkpoint.has_algorithm_tensors else {}
    rollouts = {}
    for step, saved in state.get("rollouts", {}).items():
        reader = _Reader(arrays, step)
        batches = [list(map(reader.group, outlines)) for outlines in saved["minibatches"]]
        rollouts[int(step)] = Rollout(**saved | {"minibatches": batches})
    return rollouts
