"""Group relative policy optimization: sample, reward, advantages, update, refit."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

from nemo_rl_lite.algorithms.base import StepResult, count_tokens, in_section
from nemo_rl_lite.algorithms.grpo.advantages import has_advantage, rewards_vary, with_advantages
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.grpo.dynamic_sampling import sample_spares
from nemo_rl_lite.algorithms.grpo.loss import grpo_loss
from nemo_rl_lite.algorithms.grpo.saved_rollout import outdating_changes
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.on_policy import OnPolicyAlgorithm
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import Metrics, Update
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.loss import OLD_LOGPROBS
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.summary import episode_metrics, logged_samples
from nemo_rl_lite.utils.terminal import say


@dataclass(frozen=True)
class Rollout:
    """One step's sampled data, in plain values. An asynchronous run's checkpoint holds one, so its fields are fixed."""

    groups: list[Group]  # those to train on
    metrics: Metrics  # of all that was sampled
    samples: list[dict[str, Any]]
    seconds: float


class Trained(NamedTuple):
    metrics: Metrics  # means over the updates
    updates: list[Update]


class GRPO(OnPolicyAlgorithm[GRPOConfig]):
    headline_metrics = ("loss", "reward", "accuracy", "grad_norm", "token_mult_prob_error")

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config, config.grpo.num_generations_per_prompt)
        loss = config.loss_fn
        if config.overlaps_sampling:
            loss = loss.model_copy(update={"use_importance_sampling_correction": True})
        self.loss_fn = choose_loss(config, functools.partial(grpo_loss, loss))

    @classmethod
    def create(cls, config: GRPOConfig) -> "GRPO":
        return AsyncGRPO(config) if config.overlaps_sampling else GRPO(config)

    def step(self, step: int, examples: list[Prompt], lr: float) -> StepResult:
        started = time.perf_counter()
        episodes = self.sample(step, examples)
        self.reward(episodes)
        episodes += sample_spares(self, step, episodes)
        groups = with_advantages(episodes, len(examples), self.config.grpo)
        rollout = self._summarize(step, episodes, groups, started)
        self.job.folder.log_samples(step, rollout.samples)

        trained = self.update(step, groups, lr)
        refit_seconds = self.refit(version=step)
        return self._result(rollout, trained, refit_seconds)

    def update(self, step: int, groups: Sequence[Group], lr: float) -> Trained:
        """Takes `grpo.updates_per_rollout` optimizer steps on the groups."""
        self.sampler.sleep()
        if not groups:
            say(f"Step {step} made no update: dynamic sampling or overlong filtering left no completion")
            return Trained({}, [])
        count = self.config.grpo.updates_per_rollout
        skipped = self._without_gradient(groups)
        updates = []
        history = []
        for index in range(count):
            keep_as = OLD_LOGPROBS if index == 0 and count > 1 else None  # later updates' ratios start from these
            metrics, groups = self.policy.forward_backward(groups, self.loss_fn, self.sampling, keep_as, skipped)
            updates.append(self.policy.step(lr))
            history.append(metrics | updates[-1].metrics)
        means = {name: sum(metrics[name] for metrics in history) / count for name in history[0]}
        return Trained(means, updates)

    def _without_gradient(self, groups: Sequence[Group]) -> set[int]:
        """Returns the indices of the groups known to have no gradient. A KL term or a user's loss may give any one."""
        if self.config.loss_fn.reference_policy_kl_penalty or self.config.grpo.loss:
            return set()
        return {index for index, group in enumerate(groups) if not has_advantage(group)}

    def state(self) -> dict[str, Any]:
        return {"rollout": None}  # so that the run may be resumed as an asynchronous one

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        changes = ", ".join(outdating_changes(checkpoint))
        if changes and checkpoint.state["algorithm"]["rollout"]:
            say(f"The saved rollout of step {checkpoint.step + 1} is dropped, and is sampled again: {changes}")

    def _summarize(self, step: int, episodes: list[list[Episode]], groups: list[Group], started: float) -> Rollout:
        everything = [episode for group in episodes for episode in group]
        metrics = episode_metrics(everything) | {
            "num_valid_samples": sum(len(group.continuations) for group in groups),
            "zero_variance_groups": fmean(not rewards_vary(group) for group in episodes),
            "weight_version_lag": step - 1 - min(episode.weight_version for episode in everything),
        }
        samples = logged_samples(episodes, self.config.grpo.num_logged_samples, self.job.encoder)
        return Rollout(groups, metrics, samples, time.perf_counter() - started)

    def _result(self, rollout: Rollout, trained: Trained, refit_seconds: float) -> StepResult:
        train = trained.metrics | rollout.metrics | {"refit_mismatched_tensors": len(self.mismatched)}
        train["sampler_must_be_exact"] = int(self.is_exact and not self.config.overlaps_sampling)
        timing = {"refit": refit_seconds, "generation": rollout.seconds}
        metrics = in_section("train", train) | in_section("timing/train", timing)
        return StepResult(metrics, count_tokens(rollout.groups), trained.updates)


class AsyncGRPO(GRPO):
    """Samples the next step's rollout while this step's is trained on."""

    lag_remedy = "a lower policy.optimizer.kwargs.lr or grpo.async_grpo.enabled=false"

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        say("Rollouts: one step ahead of training, with importance sampling to correct for that")

    def start(self, job: Job, cluster: Cluster) -> None:
        super().start(job, cluster)
        self._ahead: Rollout | None = None

    def step(self, step: int, examples: list[Prompt], lr: float) -> StepResult:
        rollout = self._ahead or self._collect(step, examples)
        self._ahead = None
        self.job.folder.log_samples(step, rollout.samples)
        # After the last step too, if it is saved: an extended run is then the same as a longer one.
        if step < self.job.total_steps or self.config.checkpointing.enabled:
            # Training is what moves to a thread, since rewards need the main one for their time limit.
            thread = ThreadPoolExecutor(1)
            updating = thread.submit(self.update, step, rollout.groups, lr)
            thread.shutdown(wait=False)
            self._ahead = self._collect(step + 1, self.job.examples(step + 1))
            if self._ahead.groups:
                self.policy.plan_ahead(self._ahead.groups, self._without_gradient(self._ahead.groups))
            trained = updating.result()
        else:
            trained = self.update(step, rollout.groups, lr)
        refit_seconds = self.refit(version=step)
        return self._result(rollout, trained, refit_seconds)

    def _collect(self, step: int, prompts: list[Prompt]) -> Rollout:
        started = time.perf_counter()
        episodes = self.sample(step, prompts)
        self.reward(episodes)
        episodes += sample_spares(self, step, episodes)
        groups = with_advantages(episodes, len(prompts), self.config.grpo)
        return self._summarize(step, episodes, groups, started)

    def state(self) -> dict[str, Any]:
        return {"rollout": asdict(self._ahead) if self._ahead else None}

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        saved = checkpoint.state["algorithm"]["rollout"]
        if saved and not outdating_changes(checkpoint):
            groups = [Group(**group) for group in saved["groups"]]
            self._ahead = Rollout(**saved | {"groups": groups})
