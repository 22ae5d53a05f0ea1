"""How the ranks of one replica share a pack: its rows by context parallelism, and the head's work among all of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl_lite.batch import Pack, Segment, to_device
from nemo_rl_lite.ops.logprobs import TokenLogprobs
from nemo_rl_lite.parallel.dims import ParallelDims, all_reduce_sum


@dataclass(frozen=True)
class PackShard:
    input_ids: Tensor
    position_ids: Tensor
    segments: tuple[Segment, ...]  # of the whole pack, since attention sees all of its rows
    rows: Tensor  # counted within this share
    targets: Tensor
    places: Tensor  # of those targets among the pack's

    @classmethod
    def of(cls, pack: Pack, layout: ParallelDims) -> "PackShard":
        # Filler repeats the first row, which attends only to itself, so it brings no new value to an FP8 amax.
        filler = -len(pack.input_ids) % layout.cp.size()
        ids, positions = (
            torch.cat([whole, whole[:1].expand(filler)]).chunk(layout.cp.size())[layout.cp.get_local_rank()]
            for whole in (pack.input_ids, pack.position_ids)
        )
        rows = pack.rows - len(ids) * layout.cp.get_local_rank()
        held = ((rows >= 0) & (rows < len(ids))).nonzero()[:, 0]
        places = held.tensor_split(layout.tp.size())[layout.tp.get_local_rank()]
        segments = pack.segments + (Segment(1, None),) * filler
        on_device = to_device(places, ids.device)
        return cls(ids, positions, segments, rows[places], pack.targets[on_device], on_device)

    def gather(self, scores: TokenLogprobs, pack: Pack, layout: ParallelDims) -> TokenLogprobs:
        """The whole pack's scores, on every rank. Each is one rank's value plus zeros, so no bit changes."""
        own = torch.stack([scores.logprobs, scores.filtered, scores.missed.float()])
        spread = own.new_zeros(len(own), len(pack.targets)).index_copy(1, self.places, own)
        logprobs, filtered, missed = all_reduce_sum(spread, layout.model_parallel, whole_gradient=True)
        return TokenLogprobs(logprobs.clone(), filtered.clone(), missed > 0)  # FSDP warns of views
