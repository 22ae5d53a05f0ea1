"""Splits the embedding and the head by vocabulary over the tensor-parallel ranks."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_rl_lite.ops.softmax import DROPPED, Softmax, logit_gradient, target_logprobs
from nemo_rl_lite.parallel.collectives import all_gather, all_reduce_sum


class SplitSoftmax(Softmax):
    """The softmax of logits of which each rank has an equal run. A few numbers for each token travel."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.ranks = mesh.size()
        self._mesh = mesh

    def _locate(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether this rank has each target, and where it has it, or else its largest logit."""
        width = logits.shape[1]
        places = targets - width * self._mesh.get_local_rank()
        is_own = (places >= 0) & (places < width)
        return is_own, torch.where(is_own, places, logits.argmax(1, keepdim=True))

    def largest(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        width = logits.shape[1]
        own = logits.topk(min(k, width))
        values = all_gather(own.values, self._mesh, 1)
        token_ids = all_gather(own.indices + width * self._mesh.get_local_rank(), self._mesh, 1)
        top = values.topk(k)
        return top.values, token_ids.gather(1, top.indices)

    def candidates(self, logits: Tensor, k: int | None) -> Tensor:
        if k is not None and k < logits.shape[1]:
            logits = logits.topk(k).values
        return all_gather(logits, self._mesh, 1)

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return all_gather(logits.logsumexp(1, keepdim=True), self._mesh, 1).logsumexp(1)

    def total(self, values: Tensor) -> Tensor:
        return all_reduce_sum(values.sum(1), self._mesh)

    def target_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        is_own, places = self._locate(logits, targets)
        return all_reduce_sum(logits.gather(1, places).where(is_own, 0), self._mesh)[:, 0]

    def filter(self, logits: Tensor, cutoffs: Tensor, targets: Tensor) -> Tensor:
        is_own, places = self._locate(logits, targets)
        is_dropped = logits < cutoffs
        is_dropped.scatter_(1, places, is_dropped.gather(1, places) & ~is_own)
        return logits.masked_fill(is_dropped, DROPPED)

    def logprobs(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        is_own, places = self._locate(logits, targets)
        placed = logits.gather(1, places)[:, 0]
        own_logprobs = target_logprobs(logits, places)
        own_normalizer = placed - own_logprobs
        shares = torch.stack([own_normalizer, placed.where(is_own[:, 0], 0)])
        normalizers, target_logits = all_gather(shares[:, None], self._mesh, 1)
        normalizer = normalizers.logsumexp(0)
        mass = (own_normalizer - normalizer).exp()
        return target_logits.sum(0) - normalizer, own_logprobs, mass, places, is_own

    def gradient(
        self, logits: Tensor, targets: Tensor, saved: tuple[Tensor, ...], d_logprobs: Tensor, dtype: torch.dtype
    ) -> Tensor:
        _, own_logprobs, mass, places, is_own = saved
        d_logits = logit_gradient(logits, places, own_logprobs, d_logprobs * mass, dtype)
        # The kernel took each place for a target with only this rank's mass.
        at_places = d_logprobs * (is_own[:, 0].float() - mass * own_logprobs.exp())
        return d_logits.scatter_(1, places, at_places[:, None].to(d_logits.dtype))


def _users(model: Any) -> list[Any]:
    """Returns the modules that hold the input embedding's weight or the head's."""
    weights = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return [module for module in model.modules() if weights & set(module.parameters(recurse=False))]


def vocabulary_obstacle(model: Any, ranks: int) -> str | None:
    """Returns why the model's vocabulary cannot be split, or None if it can."""
    head = model.get_output_embeddings()
    for module in _users(model):
        if module is not head and not isinstance(module, nn.Embedding):
            return f"a {type(module).__name__} holds its embedding"
        if len(module.weight) % ranks:
            return f"{ranks} does not divide its {len(module.weight)} tokens"
    return None


def _look_up_own(embedding: nn.Embedding, mesh: DeviceMesh) -> None:
    """Makes each rank embed the ids that it has, and adds up the results."""
    width = embedding.num_embeddings // mesh.size()
    own_ids = range(width * mesh.get_local_rank(), width * (mesh.get_local_rank() + 1))
    if embedding.padding_idx is not None:
        embedding.padding_idx = own_ids.index(embedding.padding_idx) if embedding.padding_idx in own_ids else None
    forward = embedding.forward

    @functools.wraps(forward)
    def split_forward(ids: Tensor) -> Tensor:
        places = ids - own_ids.start
        is_own = (places >= 0) & (places < width)
        embedded = forward(places.clamp(0, width - 1))
        return all_reduce_sum(embedded.where(is_own[..., None], 0), mesh)

    vars(embedding)["forward"] = split_forward


def split_vocabulary(model: Any, mesh: DeviceMesh) -> list[nn.Module]:
    """Shards the input embedding and the head. Returns their modules."""
    modules = _users(model)
    split: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay one
    for module in modules:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in split:
                distributed = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                split[weight] = nn.Parameter(distributed, weight.requires_grad)
            module.register_parameter(name, split[weight])
        if isinstance(module, nn.Embedding):
            _look_up_own(module, mesh)
    return modules
