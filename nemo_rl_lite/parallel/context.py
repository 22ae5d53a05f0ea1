"""Splits a pack over a replica's ranks: its tokens by context parallelism, and with them the head's work."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nemo_rl_lite.batch import Pack, Segment, to_device
from nemo_rl_lite.parallel.collectives import all_reduce_sum
from nemo_rl_lite.parallel.dims import ParallelDims


@dataclass(frozen=True)
class PackShard:
    input_ids: Tensor
    position_ids: Tensor
    segments: tuple[Segment, ...]  # of the whole pack, since attention sees all of its tokens
    predictors: Tensor  # indices into this shard
    targets: Tensor
    target_indices: Tensor  # into the pack's targets
    tokens: range  # this shard's, in the padded pack
    head_mesh: DeviceMesh  # the ranks that divide the targets

    @classmethod
    def of(cls, pack: Pack, dims: ParallelDims, sequence_parallel: bool, same_targets: bool) -> "PackShard":
        """Returns this rank's shard. With `same_targets`, tensor-parallel ranks do not divide theirs."""
        cp_rank = dims.cp.get_local_rank()
        padding = -len(pack.input_ids) % (dims.model_parallel if sequence_parallel else dims.cp).size()

        def own_chunk(whole: Tensor) -> Tensor:
            # Padding repeats the first token, which attends only to itself, so it brings no new value to an FP8 amax.
            padded = torch.cat([whole, whole[:1].expand(padding)])
            return padded.chunk(dims.cp.size())[cp_rank]

        ids = own_chunk(pack.input_ids)
        predictors = pack.predictors - len(ids) * cp_rank
        held = ((predictors >= 0) & (predictors < len(ids))).nonzero()[:, 0]
        own = held if same_targets else held.tensor_split(dims.tp.size())[dims.tp.get_local_rank()]
        target_indices = to_device(own, ids.device)
        segments = pack.segments + (Segment(1, None),) * padding
        positions = own_chunk(pack.position_ids)
        tokens = range(len(ids) * cp_rank, len(ids) * (cp_rank + 1))
        mesh = dims.cp if same_targets else dims.model_parallel
        return cls(
            ids, positions, segments, predictors[own], pack.targets[target_indices], target_indices, tokens, mesh
        )

    def gather(self, output: Any, pack: Pack) -> Any:
        """Gives every rank a head's output for the whole pack, in one all-reduce.

        Each value is one rank's plus zeros, so no bit changes. fp32 holds flags and token ids exactly.
        """
        if self.head_mesh.size() == 1:
            return output
        widths = [math.prod(field.shape[1:]) for field in output]
        own = torch.cat([field.float().reshape(-1, width) for field, width in zip(output, widths, strict=True)], 1)
        spread = own.new_zeros(len(pack.targets), sum(widths)).index_copy(0, self.target_indices, own)
        whole = all_reduce_sum(spread, self.head_mesh, whole_gradient=True)
        fields = []
        for field, columns in zip(output, whole.split(widths, 1), strict=True):
            shaped = columns.reshape(-1, *field.shape[1:])
            fields.append(shaped.to(field.dtype, copy=True))  # FSDP warns of outputs that are views
        return type(output)(*fields)
