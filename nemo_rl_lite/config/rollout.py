"""The keys of an algorithm that samples episodes and rewards them. docs/grpo.md explains them."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl_lite.config.base import Count, Name, Number, Positive
from nemo_rl_lite.config.schema import AlgorithmSettings

# The default that saved configs hold. It also matched repeated tags.
FORMER_FORMAT_PATTERN = r"\s*<think>.+?</think>\s*<answer>.+?</answer>\s*"
_UNTAGGED = r"\s*+((?!</?think>)(?!</?answer>).)+"  # more than whitespace
_FORMAT_PATTERN = rf"\s*<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>\s*"


class RolloutSettings(AlgorithmSettings):
    rewards: Annotated[list[Name], Field(min_length=1)] = ["math"]
    """A list of `math`, `exact_match`, `format`, registered names and `file.py:function`."""
    reward_weights: list[Number] | None = None
    """One for each; null is all 1."""
    reward_timeout_seconds: Positive = 30.0
    """For one call of a reward or the environment."""
    format_pattern: Name = _FORMAT_PATTERN
    """The `format` reward's regular expression, in which a dot matches a line end."""
    environment: Name | None = None
    """A registered name or `file.py:function` that answers the model's replies."""
    max_rollout_turns: Count = 1
    """Most replies in an episode."""

    @field_validator("format_pattern")
    @classmethod
    def _replace_former_default(cls, pattern: str) -> str:
        return _FORMAT_PATTERN if pattern == FORMER_FORMAT_PATTERN else pattern

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} entries for {len(self.rewards)} reward(s)")
        if bool(self.environment) != (self.max_rollout_turns > 1):
            raise ValueError("an environment and a max_rollout_turns above 1 need each other; set both or neither")
        return self
