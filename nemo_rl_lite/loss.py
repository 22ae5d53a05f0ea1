"""What a loss is: a pure function of one pack's scores and the whole batch's size."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.ops.logprobs import TokenLogprobs


@dataclass(frozen=True)
class LossInput:
    pack: Pack
    scores: TokenLogprobs
    reference_logprobs: Tensor | None  # unfiltered; None where the run has no reference
    first_logprobs: Tensor  # the filtered ones of the batch's first pass, with no gradient
    totals: Totals


@dataclass(frozen=True)
class LossOutput:
    """This pack's share. Shares are added over packs and ranks, so no result depends on how the batch was split."""

    loss: Tensor
    sums: dict[str, Tensor] = field(default_factory=dict)
    maxima: dict[str, Tensor] = field(default_factory=dict)  # combined by maximum instead


LossFunction = Callable[[LossInput], LossOutput]
