"""Group relative policy optimization: sample, reward, advantages, update, refit."""

import functools
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from nemo_rl_lite.algorithms.base import StepResult, count_tokens, in_section
from nemo_rl_lite.algorithms.grpo.advantages import (
    has_advantage,
    length_penalty,
    minibatches,
    rewards_vary,
    with_advantages,
)
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.grpo.dynamic_sampling import sample_spares
from nemo_rl_lite.algorithms.grpo.loss import grpo_loss
from nemo_rl_lite.algorithms.grpo.saved_rollout import Rollout, outdating_changes, saved_steps
from nemo_rl_lite.algorithms.on_policy import OnPolicyAlgorithm
from nemo_rl_lite.algorithms.sampler_gap import COUNTS
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import Metrics, Model, Update
from nemo_rl_lite.config.schema import Reference
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.loss import OLD_LOGPROBS
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.summary import episode_metrics, logged_samples
from nemo_rl_lite.utils.event_loop import run_until
from nemo_rl_lite.utils.terminal import say


class Trained(NamedTuple):
    metrics: Metrics  # over the updates
    updates: list[Update]


class GRPO(OnPolicyAlgorithm[GRPOConfig]):
    headline_metrics = ("loss", "reward", "accuracy", "grad_norm", "token_mult_prob_error")

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config, config.grpo.num_generations_per_prompt, config.policy.router_replay.enabled)
        loss = config.loss_fn
        if config.overlaps_sampling:
            loss = loss.model_copy(update={"use_importance_sampling_correction": True})
        self.loss_fn = choose_loss(config, functools.partial(grpo_loss, loss))

    @classmethod
    def create(cls, config: GRPOConfig) -> "GRPO":
        from nemo_rl_lite.algorithms.grpo.asynchronous import AsyncGRPO  # which imports this module

        return AsyncGRPO(config) if config.overlaps_sampling else GRPO(config)

    def load_policy(self, cluster: Cluster, reference: Reference, batch_invariant: bool = False) -> Model:
        policy = super().load_policy(cluster, reference, batch_invariant)
        if self.config.loss_fn.entropy_coef is not None:
            policy.train_with(LogprobHead(self.sampling, with_entropy=True))
        return policy

    def step(self, step: int, examples: list[Prompt], lr: float) -> StepResult:
        started = time.perf_counter()
        episodes = run_until(self.sample_and_reward(step, examples))
        rollout = self.with_advantages(step, episodes, len(examples), started)
        self.job.folder.log_samples(step, rollout.samples)

        trained = self.update(step, rollout.minibatches, lr)
        refit_seconds = self.refit(version=step)
        return self._result(rollout, trained, refit_seconds)

    async def sample_and_reward(self, step: int, prompts: list[Prompt]) -> list[list[Episode]]:
        """Returns a group of episodes for each prompt, and then those of dynamic sampling."""
        episodes = await self.rollouts.run(self.plan(step, prompts, kept_texts=self.config.grpo.num_logged_samples))
        return episodes + await sample_spares(self, step, episodes)

    def with_advantages(self, step: int, episodes: list[list[Episode]], prompts: int, started: float) -> Rollout:
        """Turns rewarded episodes into what is trained on and logged."""
        settings = self.config.grpo
        limit = self.config.generation.max_new_tokens
        trainable = with_advantages(episodes, prompts, settings, self.rollouts.rewards.weights, limit)
        everything = [episode for group in episodes for episode in group]
        versions = [episode.weight_version for episode in everything if episode.weight_version is not None]
        metrics = episode_metrics(everything) | {
            "num_valid_samples": sum(len(one.episodes) for one in trainable),
            "zero_variance_groups": fmean(not rewards_vary(group) for group in episodes),
            "weight_version_lag": step - 1 - min(versions, default=step - 1),
        }
        if settings.overlong_buffer_fraction:
            metrics["length_penalty"] = fmean(length_penalty(one.sampled_tokens, limit, settings) for one in everything)
        samples = logged_samples(episodes[:prompts], settings.num_logged_samples, self.job.encoder)
        return Rollout(minibatches(trainable, self.config.minibatches), metrics, samples, time.perf_counter() - started)

    def update(self, step: int, batches: Sequence[Sequence[Group]], lr: float) -> Trained:
        """Takes an optimizer step on each minibatch, `grpo.updates_per_rollout` times over."""
        self.sampler.sleep()
        if not batches:
            say(f"Step {step} made no update: masking, dynamic sampling or overlong filtering left no completion")
            return Trained({}, [])
        # Every ratio starts from the logprobs before the first update. That update's own forward pass gives its.
        batches = [
            batches[0],
            *(self.policy.with_logprobs(later, OLD_LOGPROBS, self.sampling) for later in batches[1:]),
        ]
        passes = self.config.grpo.updates_per_rollout
        updates = []
        history = []
        for index in range(passes * len(batches)):
            groups = batches[index % len(batches)]
            keep_as = OLD_LOGPROBS if index == 0 and passes > 1 else None
            skipped = self._without_gradient(groups)
            metrics, groups = self.policy.forward_backward(groups, self.loss_fn, self.sampling, keep_as, skipped)
            batches[index % len(batches)] = groups
            updates.append(self.policy.step(lr))
            history.append(metrics | updates[-1].metrics)
        totals = {name: sum(metrics[name] for metrics in history) for name in history[0]}
        combined = {name: total / (passes if name in COUNTS else len(history)) for name, total in totals.items()}
        return Trained(combined, updates)

    def _without_gradient(self, groups: Sequence[Group]) -> set[int]:
        """Returns the indices of the groups known to have no gradient. Any term but the advantage's may give one."""
        loss = self.config.loss_fn
        if loss.reference_policy_kl_penalty or loss.entropy_coef or self.config.grpo.loss:
            return set()
        return {index for index, group in enumerate(groups) if not has_advantage(group)}

    def state(self) -> dict[str, Any]:
        return {"rollouts": {}}  # so that the run may be resumed as an asynchronous one

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        changes = ", ".join(outdating_changes(checkpoint))
        for step in saved_steps(checkpoint) if changes else ():
            say(f"The saved rollout of step {step} is dropped, and is sampled again: {changes}")

    def _result(self, rollout: Rollout, trained: Trained, refit_seconds: float) -> StepResult:
        train = trained.metrics | rollout.metrics | self.sampler_metrics()
        timing = {"refit": refit_seconds, "generation": rollout.seconds}
        metrics = in_section("train", train) | in_section("timing/train", timing)
        return StepResult(metrics, sum(map(count_tokens, rollout.minibatches)), trained.updates)
