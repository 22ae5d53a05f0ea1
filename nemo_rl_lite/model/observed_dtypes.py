"""Observes the dtypes that a sharded model really uses, in one forward and backward pass, whatever its config says."""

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
from nemo_rl_lite.utils.compat.torch import set_reduction_hook

Observed = dict[str, dict[str, torch.dtype]]  # for "layers" and "embeddings", the narrowest dtype in each role
ROLES = ("weights", "products", "gradients", "reduction", "optimizer")  # in metrics' names; "products" are matmuls
_PART_LABELS = {"layers": "layers", "embeddings": "embeddings and head"}
_Seen = defaultdict[tuple[str, str], set[torch.dtype]]  # by part and role


def _watch_one_pass(lm: LogprobModel, in_layers: set[nn.Module], device: torch.device) -> _Seen:
    """Runs forward and backward on a few tokens. Returns the dtypes of the matmuls and of FSDP's reductions."""
    seen: _Seen = defaultdict(set)

    def note_linear(module: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        # A subclass may return more than a tensor, as some MoE routers do.
        seen["layers", "products"].update(x.dtype for x in (*inputs, module.weight, output) if isinstance(x, Tensor))

    def note_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen["embeddings", "products"].add(inputs[0].dtype)  # the head multiplies in its input's dtype

    def note_reduction(part: str, reduced: Tensor) -> None:
        seen[part, "reduction"].add(reduced.dtype)
        # With a hook, FSDP accumulates on another stream, and frees this buffer without waiting for it.
        if reduced.is_cuda:
            reduced.record_stream(torch.cuda.current_stream())

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for module in lm.modules():
            if isinstance(module, FSDPModule):
                part = "embeddings" if module is lm else "layers"
                set_reduction_hook(module, functools.partial(note_reduction, part))
                hooks.callback(set_reduction_hook, module, None)
        for module in in_layers:
            if isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_hook(note_linear))
        hooks.enter_context(lm.model.get_output_embeddings().register_forward_pre_hook(note_head))
        pack = build_pack([Group([3, 4], [[5, 6]])], lm.shares_prompts).to(device)
        lm(pack).logprobs.sum().backward()
    return seen


def observe_dtypes(lm: LogprobModel, optimizer: CompensatedAdamW, device: torch.device) -> Observed:
    """Returns the dtypes in use, and leaves no gradient and no hook. Every rank must call this."""
    in_layers = set(lm.model.modules()) - set(lm.outside_layers)
    uses_fsdp = any(isinstance(module, FSDPModule) for module in lm.modules())
    seen = _watch_one_pass(lm, in_layers, device)
    for module in lm.modules():
        part = "layers" if module in in_layers else "embeddings"
        for parameter in module.parameters(recurse=False):
            seen[part, "weights"].add(parameter.dtype)
            if parameter.grad is None:
                continue
            seen[part, "gradients"].add(parameter.grad.dtype)
            if not uses_fsdp:  # the only reduction is then gradient accumulation
                seen[part, "reduction"].add(parameter.grad.dtype)
            if not seen[part, "optimizer"]:  # one is enough, and asking allocates its state
                seen[part, "optimizer"].add(optimizer.state_of(parameter)["mean"].dtype)
    optimizer.zero_grad()
    return {
        part: {role: min(seen[part, role], key=lambda dtype: dtype.itemsize) for role in ROLES if seen[part, role]}
        for part in _PART_LABELS
    }


def describe(observed: Observed) -> str:
    """Formats the dtypes for the user, a line for each part."""
    lines = []
    for part, dtypes in observed.items():
        roles = ", ".join(f"{role} {str(dtype).removeprefix('torch.')}" for role, dtype in dtypes.items())
        lines.append(f"  {_PART_LABELS[part]}: {roles}")
    return "\n".join(lines)
