"""KTO's keys. docs/kto.md explains them."""

from typing import Self

from pydantic import model_validator

from nemo_rl_lite.config.base import NonNegative, Positive
from nemo_rl_lite.config.schema import ReferenceSettings, RunConfig


class KTOSection(ReferenceSettings):
    beta: Positive = 0.1
    """How strongly the policy is held to the reference."""
    desirable_weight: NonNegative = 1.0
    """Weight of an example whose label is true."""
    undesirable_weight: NonNegative = 1.0
    """Weight of an example whose label is false."""


class KTOConfig(RunConfig):
    algorithm = "kto"

    kto: KTOSection = KTOSection()

    @model_validator(mode="after")
    def _batch_has_two_examples(self) -> Self:
        if self.policy.train_global_batch_size < 2:
            raise ValueError("policy.train_global_batch_size: KTO needs at least 2 examples a step to estimate its KL")
        return self
