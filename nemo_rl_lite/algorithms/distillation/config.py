"""Distillation's keys. docs/distillation.md explains them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from nemo_rl_lite.config.base import Count, CountOrZero, Name, Number
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.config.schema import PolicyConfig, RunConfig, TeacherConfig


class DistillationSection(RolloutSettings):
    needs_rewards: ClassVar[bool] = False

    on_policy: bool = True
    """Train on replies that the student samples; false takes the data's."""
    kl_type: Literal["forward", "reverse", "mixed"] = "reverse"
    """`forward` is KL(teacher, student), `reverse` is KL(student, teacher), and `mixed` weighs the two."""
    mixed_kl_weight: Annotated[Number, Field(ge=0, le=1)] = 0.5
    """The forward KL's share in `mixed`."""
    topk_logits_k: Count | None = None
    """Compare only the teacher's k likeliest tokens, and all the rest as one; null is the whole vocabulary."""
    num_prompts_per_step: Count | None = None
    """Examples in one step; null is `policy.train_global_batch_size`."""
    num_generations_per_prompt: Count = 1
    """Replies sampled for each prompt."""
    num_logged_samples: CountOrZero = 8
    """Completions of each step in `samples.jsonl`."""
    rewards: list[Name] = []
    """As in GRPO, but they are only logged."""

    @property
    def forward_kl_weight(self) -> float:
        return {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]


class StudentConfig(PolicyConfig):
    generation: GenerationConfig = GenerationConfig()


class DistillationConfig(RunConfig):
    algorithm = "distillation"

    policy: StudentConfig = StudentConfig()
    teacher: TeacherConfig = TeacherConfig()
    distillation: DistillationSection = DistillationSection()

    @property
    def examples_per_step(self) -> int:
        return self.distillation.num_prompts_per_step or self.policy.train_global_batch_size

    @property
    def generation(self) -> GenerationConfig | None:
        return self.policy.generation if self.distillation.on_policy else None

    @property
    def teacher_settings(self) -> TeacherConfig:
        return self.teacher

    @property
    def data_keys(self) -> tuple[str, ...]:
        return "distillation.on_policy", "distillation.tools"

    @property
    def memory_remedies(self) -> list[dict[str, Any]]:
        return [{"teacher.offloaded": True}]
