"""A reward model's keys. docs/rm.md explains them."""

from nemo_rl_lite.config.base import Name, NonNegative, Number
from nemo_rl_lite.config.schema import AlgorithmSettings, RunConfig


class RMSection(AlgorithmSettings):
    margin: Number = 0.0
    """By how much the chosen reply's reward should pass the rejected one's."""
    margin_column: Name | None = None
    """A column with each pair's own margin, which is added to that."""
    center_rewards_coefficient: NonNegative = 0.0
    """Weight of the squared sum of a pair's rewards, which keeps them around 0."""


class RMConfig(RunConfig):
    algorithm = "rm"

    rm: RMSection = RMSection()

    @property
    def unsplit_sequences(self) -> int:
        return 2

    @property
    def data_keys(self) -> tuple[str, ...]:
        return ("rm.margin_column",)
