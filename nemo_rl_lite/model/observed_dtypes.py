"""Reads the dtypes in force off one forward and backward pass of the sharded model, and not off its config."""

import functools
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.batch import Group, build_pack
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.optimizer import CompensatedAdamW

Observed = dict[str, dict[str, torch.dtype]]  # for "layers" and "embeddings", the narrowest dtype in each role
ROLES = "weights", "products", "gradients", "reduction", "optimizer"


def observe_dtypes(lm: LogprobModel, optimizer: CompensatedAdamW, device: torch.device) -> Observed:
    """Every rank must call this. It leaves no gradient and no hook."""
    seen: dict[tuple[str, str], set[torch.dtype]] = defaultdict(set)
    in_layers = set(lm.model.modules()) - set(lm.outside_layers)
    groups = [module for module in lm.modules() if isinstance(module, FSDPModule)]

    def note_operands(module: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        # A subclass may return more than its product, as some experts' routers do.
        seen["layers", "products"].update(x.dtype for x in (*inputs, module.weight, output) if isinstance(x, Tensor))

    def note_reduction(part: str, reduced: Tensor) -> None:
        seen[part, "reduction"].add(reduced.dtype)
        # With a hook, FSDP accumulates on another stream, and frees this buffer without waiting for it.
        if reduced.is_cuda:
            reduced.record_stream(torch.cuda.current_stream())

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for group in groups:
            group.set_all_reduce_hook(functools.partial(note_reduction, "embeddings" if group is lm else "layers"))
            hooks.callback(group.set_all_reduce_hook, None)  # type: ignore[arg-type]
        for module in in_layers:
            if isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_hook(note_operands))
        head = lm.model.get_output_embeddings()  # it multiplies in its input's dtype
        hooks.enter_context(head.register_forward_pre_hook(lambda _, x: seen["embeddings", "products"].add(x[0].dtype)))
        lm(build_pack([Group([3, 4], [[5, 6]])], lm.shares_prompts).to(device)).logprobs.sum().backward()

    for module in lm.modules():
        part = "layers" if module in in_layers else "embeddings"
        for parameter in module.parameters(recurse=False):
            seen[part, "weights"].add(parameter.dtype)
            if parameter.grad is not None:
                for role in ("gradients",) if groups else ("gradients", "reduction"):  # which is then just their sum
                    seen[part, role].add(parameter.grad.dtype)
                seen[part, "optimizer"] = seen[part, "optimizer"] or {optimizer.state_of(parameter)["mean"].dtype}
    optimizer.zero_grad()
    return {
        part: {role: min(seen[part, role], key=lambda dtype: dtype.itemsize) for role in ROLES if seen[part, role]}
        for part in ("layers", "embeddings")
    }


def describe(observed: Observed) -> str:
    lines = [
        f"  {part}: {', '.join(f'{role} {dtype}' for role, dtype in roles.items())}" for part, roles in observed.items()
    ]
    return "\n".join(lines).replace("torch.", "").replace("embeddings", "embeddings and head")
