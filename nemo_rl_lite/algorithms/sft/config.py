"""SFT's keys. docs/sft.md explains them."""

from typing import Any

from nemo_rl_lite.config.data import ScoredTurns
from nemo_rl_lite.config.schema import AlgorithmSettings, PolicyConfig, Precision, RunConfig


class SFTSection(AlgorithmSettings):
    scored_turns: ScoredTurns = "auto"
    """`all` of the assistant's turns, the `last`, or with `auto` all but those inside a prompt column."""


class SFTPolicyConfig(PolicyConfig):
    precision: Precision = "float32"


class SFTConfig(RunConfig):
    algorithm = "sft"

    policy: SFTPolicyConfig = SFTPolicyConfig()
    sft: SFTSection = SFTSection()

    @property
    def data_keys(self) -> tuple[str, ...]:
        return ("sft.scored_turns",)

    @property
    def former_defaults(self) -> dict[str, Any]:
        return {"sft.scored_turns": "all"}
