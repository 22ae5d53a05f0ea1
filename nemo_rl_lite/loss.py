"""The loss contract: a pure function of one micro-batch's logprobs and the global batch's size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from torch import Tensor
from typing_extensions import TypeVar

from nemo_rl_lite.batch import Pack, Totals
from nemo_rl_lite.ops.logprobs import TokenLogprobs

# Keys of `Group.values` that `LossInput` has a shorthand for.
REFERENCE_LOGPROBS = "reference_logprobs"
OLD_LOGPROBS = "old_logprobs"

REFERENCE_GAP = "ref_logprob_max_abs_diff"

Scores = TypeVar("Scores", default=TokenLogprobs)  # the output of the algorithm's head


def filtered_logprobs(scores: Any) -> Tensor:
    """Returns them without a gradient. A head that gives no logprobs has none."""
    return scores.filtered.detach() if hasattr(scores, "filtered") else scores[0].new_empty(0)


@dataclass(frozen=True)
class LossInput(Generic[Scores]):
    pack: Pack
    scores: Scores
    reference_logprobs: Tensor | None  # unfiltered; None if the run has no reference
    first_logprobs: Tensor  # the filtered logprobs before the batch's first update, with no gradient
    totals: Totals

    @classmethod
    def of(cls, pack: Pack, scores: Scores, totals: Totals) -> "LossInput[Scores]":
        old_logprobs = pack.values.get(OLD_LOGPROBS, filtered_logprobs(scores))
        return cls(pack, scores, pack.values.get(REFERENCE_LOGPROBS), old_logprobs, totals)


@dataclass(frozen=True)
class LossOutput:
    """One micro-batch's share. Shares are added over packs and ranks, so gradient accumulation changes no result."""

    loss: Tensor
    sums: dict[str, Tensor] = field(default_factory=dict)
    maxima: dict[str, Tensor] = field(default_factory=dict)  # combined by maximum instead
    # Added up, and only then divided by the batch's scored tokens, so that a mean of ones is exactly 1.
    token_sums: dict[str, Tensor] = field(default_factory=dict)

    @property
    def metrics(self) -> dict[str, Tensor]:
        return self.sums | self.maxima | self.token_sums


LossFunction = Callable[[LossInput[Any]], LossOutput]


def reference_gap(batch: LossInput) -> dict[str, Tensor]:
    """Returns the entry of `LossOutput.maxima` that step 1's exactness check reads, if there is a reference."""
    if batch.reference_logprobs is None:
        return {}
    return {REFERENCE_GAP: (batch.scores.logprobs - batch.reference_logprobs).abs().max()}
