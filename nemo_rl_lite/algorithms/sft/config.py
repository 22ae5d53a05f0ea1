"""SFT's keys. docs/sft.md explains them."""

from typing import Literal

from nemo_rl_lite.config.schema import AlgorithmSettings, PolicyConfig, Precision, RunConfig


class SFTSection(AlgorithmSettings):
    scored_turns: Literal["all", "last"] = "all"
    """`all` of the assistant's turns, or the `last`."""


class SFTPolicyConfig(PolicyConfig):
    precision: Precision = "float32"


class SFTConfig(RunConfig):
    algorithm = "sft"

    policy: SFTPolicyConfig = SFTPolicyConfig()
    sft: SFTSection = SFTSection()

    @property
    def data_keys(self) -> tuple[str, ...]:
        return ("sft.scored_turns",)
