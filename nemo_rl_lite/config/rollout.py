"""The keys of an algorithm that samples episodes and rewards them. docs/grpo.md explains them."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Name, Number, Positive, Section
from nemo_rl_lite.config.schema import AlgorithmSettings

# The default that saved configs hold. It also matched repeated tags.
FORMER_FORMAT_PATTERN = r"\s*<think>.+?</think>\s*<answer>.+?</answer>\s*"
_UNTAGGED = r"\s*+((?!</?think>)(?!</?answer>).)+"  # more than whitespace
_FORMAT_PATTERN = rf"\s*<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>\s*"

DEFAULT_TURNS = 32  # with tools or an agent
_JUDGE_PROMPT = (
    "Here is a conversation:\n\n{prompt}\n\nAnd the assistant's reply:\n\n{completion}\n\n"
    "Rate the reply from 0 (useless or wrong) to 1 (helpful and right). End with a line of the form `Score: NUMBER`."
)


class JudgeConfig(Section):
    base_url: Annotated[Name, Field(pattern="^https?://.")] | None = None
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Name | None = None
    """The name of its model."""
    prompt: Name = _JUDGE_PROMPT
    """What it is asked, with `{prompt}`, `{completion}`, `{answer}` and any `{COLUMN}` filled in."""
    api_key_variable: Name = "OPENAI_API_KEY"
    """The environment variable that holds its key, if it needs one."""
    max_retries: CountOrZero = 8
    """How often a request is repeated, with back-off, after a 429, a 5xx or a lost connection."""


class RolloutSettings(AlgorithmSettings):
    needs_rewards: ClassVar[bool] = True

    rewards: list[Name] = ["math"]
    """A list of `math`, `exact_match`, `format`, `judge`, `model:NAME`, registered names and `file.py:function`."""
    reward_weights: list[Number] | None = None
    """One for each; null is all 1."""
    reward_timeout_seconds: Positive = 30.0
    """For one call of a reward, a tool or the environment, and for an agent between two requests."""
    reward_workers: CountOrZero = 0
    """Ray actors that run rewards, tools and environments; 0 runs yours in the driver."""
    reward_retries: CountOrZero = 0
    """How often a reward that raises an error is called again, with back-off."""
    on_reward_error: Literal["stop", "skip"] = "stop"
    """After that, `stop` saves and ends the run, and `skip` masks the sample."""
    judge: JudgeConfig = JudgeConfig()
    format_pattern: Name = _FORMAT_PATTERN
    """The `format` reward's regular expression, in which a dot matches a line end."""
    environment: Name | None = None
    """A registered name or `file.py:function` that answers the model's replies; it may be a class."""
    tools: list[Name] = []
    """Typed functions that the model may call, each a registered name or `file.py:function`; see docs/agents.md."""
    agent: Name | None = None
    """A registered name or `file.py:function` that runs each episode, against a chat-completions endpoint."""
    agent_host: Name = "127.0.0.1"
    """The address that the endpoint listens on."""
    max_concurrent_agents: Count = 256
    """Most episodes of the agent at once. Each holds a connection."""
    max_rollout_turns: Count = 1
    """Most replies in an episode. With tools or an agent, 1 stands for 32."""
    num_val_generations_per_prompt: Count = 1
    """Completions of each validation prompt. One is greedy; several are sampled, and give pass@k."""

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or self.agent or self.environment)

    @property
    def turn_limit(self) -> int:
        is_unset = self.max_rollout_turns == 1 and (self.tools or self.agent)
        return DEFAULT_TURNS if is_unset else self.max_rollout_turns

    @field_validator("format_pattern")
    @classmethod
    def _replace_former_default(cls, pattern: str) -> str:
        return _FORMAT_PATTERN if pattern == FORMER_FORMAT_PATTERN else pattern

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} entries for {len(self.rewards)} reward(s)")
        if not (self.tools or self.agent) and bool(self.environment) != (self.max_rollout_turns > 1):
            raise ValueError("an environment and a max_rollout_turns above 1 need each other; set both or neither")
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent runs its own tools and turns; drop tools and environment, or the agent")
        if self.needs_rewards and not self.has_rewards:
            raise ValueError("rewards is empty, and there is no agent or environment to give one")
        if "judge" in self.rewards and not (self.judge.base_url and self.judge.model):
            raise ValueError("the reward judge needs judge.base_url and judge.model")
        if "judge" in self.rewards and "{completion}" not in self.judge.prompt:
            raise ValueError("judge.prompt has no {completion}, so the judge would not see the reply")
        return self
