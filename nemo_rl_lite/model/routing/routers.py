"""Connects a model's routers to the pack that is running: they replay its routes, and report their load and loss."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl_lite.batch import NO_EXPERT, Pack
from nemo_rl_lite.model.routing.balance import Balance, with_loss
from nemo_rl_lite.model.routing.choice import Choice
from nemo_rl_lite.model.routing.load import RoutingSums
from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.ops.grouped_linear import count_groups
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.utils.errors import InputError

_NEEDED_BY = "policy.router_replay.enabled and policy.router_aux_loss_coef"


class Routers:
    """Hooks into a model with fused experts. What a pack sets stays until the next, for layers that are recomputed."""

    def __init__(
        self, model: nn.Module, dims: ParallelDims, balance_coefficient: float, skipping: list[nn.Module]
    ) -> None:
        """The `skipping` modules run only at the tokens that the head reads."""
        self._dims = dims
        self._coefficient = balance_coefficient
        self._sums: RoutingSums | None = None  # while `counting`
        self._sequences = 0  # in the global batch
        self._is_counted = False  # not in filler, nor when a layer is recomputed
        self._routes: Tensor | None = None
        self._read: Tensor | None = None
        self._real_tokens = 0  # the others are padding
        self._balance: Balance | None = None
        self._choice: Choice | None = None
        layers = find_experts(model)
        self._shape = (len(layers), max(experts.total for experts in layers.values()))
        for layer, (name, experts) in enumerate(layers.items()):
            block = model.get_submodule(name.rpartition(".")[0])
            skips_tokens = any(experts in module.modules() for module in skipping)
            block.forward = self._watching(layer, block.forward, experts.total, skips_tokens)
            experts.register_forward_pre_hook(functools.partial(self._before_experts, layer))

    @contextmanager
    def counting(self, sequences: int) -> Iterator[RoutingSums]:
        """Yields the sums of the packs that run inside, whose backward passes include the auxiliary loss."""
        sums = RoutingSums.zeros(*self._shape, self._dims.device)
        self._sums = sums
        self._sequences = sequences
        try:
            yield sums
        finally:
            self._sums = None
        if self._dims.cp.size() > 1:
            for part in sums:
                dist.all_reduce(part, group=self._dims.cp.get_group())

    @contextmanager
    def running(self, pack: Pack, tokens: range, read: Tensor | None) -> Iterator[None]:
        """Sets the pack, of which this rank holds `tokens`, and the head reads those at `read`."""
        self._is_counted = self._sums is not None and not pack.is_filler
        self._read = read
        self._real_tokens = max(0, min(tokens.stop, len(pack.input_ids)) - tokens.start)
        self._routes = None
        if pack.routes is not None:
            own = pack.routes[tokens.start : tokens.stop]
            self._routes = F.pad(own, (0, 0, 0, 0, 0, len(tokens) - len(own)), value=NO_EXPERT)
        self._balance = None
        if self._is_counted and self._coefficient:
            self._balance = Balance(pack, tokens, self._dims.cp if self._dims.cp.size() > 1 else None)
        try:
            yield
        finally:
            self._is_counted = False

    def _watching(
        self, layer: int, forward: Callable[..., Any], experts: int, skips_tokens: bool
    ) -> Callable[..., Any]:
        @torch.compiler.disable
        def watched_forward(*arguments: Any, **options: Any) -> Any:
            if self._routes is None and self._balance is None:
                return forward(*arguments, **options)
            self._choice = Choice(experts, self._routes_of(layer, skips_tokens))
            try:
                with self._choice:
                    return forward(*arguments, **options)
            finally:
                self._choice = None

        return watched_forward

    def _routes_of(self, layer: int, skips_tokens: bool) -> Tensor | None:
        if self._routes is None:
            return None
        if self._routes.shape[1] != self._shape[0]:
            raise ValueError(f"the routes are for {self._routes.shape[1]} layers, and {self._shape[0]} have experts")
        routes = self._routes[:, layer].long()
        return routes[self._read] if skips_tokens and self._read is not None else routes

    @torch.compiler.disable
    def _before_experts(self, layer: int, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, chosen, weights = inputs
        sums = self._sums if self._is_counted else None
        if sums is not None:
            sums.tokens[layer] += count_groups(chosen[: self._real_tokens], self._shape[1])
        choice = self._choice
        if choice is None:
            return inputs
        if not choice.was_followed(chosen):
            raise InputError(f"{_NEEDED_BY} need a router that chooses with one top-k, and this model's does not")
        if sums is not None and self._routes is not None:
            sums.mismatches.add_(choice.mismatches())
        if self._balance is None:
            return inputs
        loss = self._balance.loss(choice.probabilities(), chosen) / (self._sequences * self._shape[0])
        if sums is not None:
            sums.balance_loss.add_(loss.detach())
        # Tensor-parallel ranks each compute all of it, and their gradients are added.
        return hidden, chosen, with_loss(weights, loss * self._coefficient / self._dims.tp.size())
