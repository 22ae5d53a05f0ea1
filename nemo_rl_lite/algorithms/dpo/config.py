"""DPO's keys. docs/dpo.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Fraction, NonNegative, Positive
from nemo_rl_lite.config.schema import Reference, ReferenceSettings, RunConfig


class DPOSection(ReferenceSettings):
    reference_policy_kl_penalty: Positive = 0.1
    """Beta, in the loss of docs/dpo.md."""
    loss_type: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid`, `hinge`, `ipo`, `simpo` or `orpo`."""
    label_smoothing: Annotated[Fraction, Field(lt=0.5)] = 0.0
    """The chance that a pair is the wrong way round, for `sigmoid` and `simpo`."""
    simpo_gamma: NonNegative = 0.5
    """SimPO's margin."""
    preference_loss_weight: NonNegative = 1.0
    """Weight of the preference term."""
    sft_loss_weight: NonNegative | None = None
    """Weight of the chosen reply's negative logprob; null is 1 for `orpo` and otherwise 0."""
    preference_average_log_probs: bool = False
    """Average over a reply's tokens instead of summing, in the preference term."""
    sft_average_log_probs: bool = False
    """Likewise in the SFT term."""
    reference: Literal["resident", "offloaded", "precomputed"] = "resident"
    """Where the reference lives: `resident`, `offloaded` or `precomputed`."""

    @property
    def needs_reference(self) -> bool:
        return self.loss_type not in ("simpo", "orpo")

    @model_validator(mode="after")
    def _settings_suit_the_loss(self) -> Self:
        if self.label_smoothing and self.loss_type not in ("sigmoid", "simpo"):
            raise ValueError(f"label_smoothing is for the losses sigmoid and simpo, not {self.loss_type}")
        if self.reference_model_name and (not self.needs_reference or self.reference == "offloaded"):
            raise ValueError("reference_model_name is for a loss with a reference, which it always precomputes")
        if self.reference != "resident" and not self.needs_reference:
            raise ValueError(f"{self.loss_type} has no reference, so none can be {self.reference}")
        return self


class DPOConfig(RunConfig):
    algorithm = "dpo"

    dpo: DPOSection = DPOSection()

    @property
    def reference(self) -> Reference:
        dpo = self.dpo
        if not dpo.needs_reference or dpo.reference == "precomputed" or dpo.reference_model_name:
            return None
        return dpo.reference

    @property
    def unsplit_sequences(self) -> int:
        return 2

    @property
    def memory_remedies(self) -> list[dict[str, Any]]:
        return [{"dpo.reference": "precomputed"}] if self.reference else []
