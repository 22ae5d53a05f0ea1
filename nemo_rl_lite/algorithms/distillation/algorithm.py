"""Distillation: a student learns a teacher's distribution, on the data's replies or on its own."""

import time
from collections.abc import Sequence

from nemo_rl_lite.algorithms.base import Algorithm, StepResult, count_tokens, in_section
from nemo_rl_lite.algorithms.distillation.config import DistillationConfig
from nemo_rl_lite.algorithms.distillation.loss import distillation_loss
from nemo_rl_lite.algorithms.distillation.teacher import divergence_head, find_teacher, load_teacher
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.on_policy import OnPolicyAlgorithm
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import Metrics, Model
from nemo_rl_lite.config.schema import Reference
from nemo_rl_lite.data.builder import GroupBuilder
from nemo_rl_lite.data.conversations import ConversationBuilder
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.ops.sampling import PLAIN
from nemo_rl_lite.rollout.episodes import Episode, as_groups
from nemo_rl_lite.rollout.summary import episode_metrics, logged_samples
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.event_loop import run_until


class Distillation(Algorithm[DistillationConfig]):
    """Off policy: both models score the data's replies."""

    headline_metrics = ("loss", "accuracy", "grad_norm", "token_mult_prob_error")
    sampling = PLAIN

    def __init__(self, config: DistillationConfig) -> None:
        super().__init__(config)
        self.loss_fn = choose_loss(config, distillation_loss)

    @classmethod
    def create(cls, config: DistillationConfig) -> "Distillation":
        return OnPolicyDistillation(config) if config.distillation.on_policy else Distillation(config)

    @classmethod
    def group_builder(cls, config: DistillationConfig) -> GroupBuilder:
        return OnPolicyDistillation.group_builder(config) if config.distillation.on_policy else ConversationBuilder()

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._teacher = find_teacher(job, self.config)

    def load_policy(self, cluster: Cluster, reference: Reference, batch_invariant: bool = False) -> Model:
        teacher = load_teacher(self.job, cluster, self._teacher, batch_invariant)
        student = super().load_policy(cluster, reference, batch_invariant)
        student.train_with(divergence_head(self.config, self.sampling), teacher)
        return student


def _as_groups(episodes: Sequence[Sequence[Episode]]) -> list[Group]:
    groups = [group for own in episodes for group in as_groups(own)]
    if not groups:
        raise RunError("no episode sampled a token, so there is nothing for the teacher to score")
    return groups


class OnPolicyDistillation(OnPolicyAlgorithm[DistillationConfig], Distillation):
    """The student samples, and the teacher scores its tokens."""

    def __init__(self, config: DistillationConfig) -> None:
        super().__init__(config, config.distillation.num_generations_per_prompt)

    def prepare(self, job: Job) -> None:
        Distillation.prepare(self, job)
        super().prepare(job)

    def step(self, step: int, examples: list[Prompt], lr: float) -> StepResult:
        started = time.perf_counter()
        logged = self.config.distillation.num_logged_samples
        episodes = run_until(self.rollouts.run(self.plan(step, examples, kept_texts=logged)))
        sampling_seconds = time.perf_counter() - started
        self.job.folder.log_samples(step, logged_samples(episodes, logged, self.job.encoder))

        groups = _as_groups(episodes)
        self.sampler.sleep()
        batch = self.policy.forward_backward(groups, self.loss_fn, self.sampling)
        update = self.policy.step(lr)
        timing = {"generation": sampling_seconds, "refit": self.refit(version=step)}
        of_episodes = self._without_unset_rewards(episode_metrics([one for own in episodes for one in own]))
        train = batch.metrics | update.metrics | of_episodes | self.sampler_metrics()
        metrics = in_section("train", train) | in_section("timing/train", timing)
        return StepResult(metrics, count_tokens(groups), [update])

    def validate(self, step: int, examples: Sequence[Prompt]) -> Metrics:
        episodes = self.sample_validation(step, examples)
        self.sampler.sleep()
        loss = self.policy.evaluate(_as_groups(episodes), self.loss_fn, self.sampling)["loss"]
        self.wake_sampler(version=step)
        return {"loss": loss} | self._without_unset_rewards(self.validation_metrics(episodes))

    def _without_unset_rewards(self, metrics: Metrics) -> Metrics:
        if self.config.distillation.has_rewards:
            return metrics
        unset = {"reward", "accuracy", *(name for name in metrics if name.startswith(("pass@", "source/")))}
        return {name: value for name, value in metrics.items() if name not in unset}
