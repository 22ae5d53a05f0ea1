"""Group relative policy optimization: sample, score, update, refit."""

import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.base import Algorithm, Metrics, Start, count_tokens, in_section
from nemo_rl_lite.algorithms.grpo.advantages import group_advantages
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.grpo.loss import grpo_loss
from nemo_rl_lite.algorithms.job import Job, prepare_job
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.model import Policy
from nemo_rl_lite.cluster.sampler import Sampler, choose_backend, start_workers_and_engines
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.loss import LossFunction
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.diagnosis import explain, split_error
from nemo_rl_lite.rollout.episodes import Episode, Rollouts, as_group
from nemo_rl_lite.rollout.rewards.functions import Function
from nemo_rl_lite.rollout.rewards.weighted import WeightedRewards
from nemo_rl_lite.utils.errors import RunError, WorkerLost, summarize
from nemo_rl_lite.utils.redaction import redacted
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.user_code import find_function

GREEDY = Sampling(temperature=0)
CHECKED_ANSWERS = 32  # at start-up; parsing one takes milliseconds


def prepare_grpo(config: GRPOConfig, evaluates: bool = False) -> tuple[Job, Start["GRPO"]]:
    rewards, environment, loss = WeightedRewards(config.grpo), None, config.loss_fn
    if text := config.grpo.environment:
        found = find_function("environment", "grpo.environment", text)
        environment = Function(f"grpo.environment: {text}", found, config.grpo.reward_timeout_seconds)
    if config.grpo.async_grpo.enabled:
        loss = loss.model_copy(update={"use_importance_sampling_correction": True})
        say("Rollouts: one step ahead of training, with importance sampling to correct for that")
    loss_fn, job = choose_loss(config, functools.partial(grpo_loss, loss)), prepare_job(config, evaluates)
    rewards.check_answers(job.dataset.train[:CHECKED_ANSWERS])
    backend = choose_backend(config)
    reference = None if evaluates else config.reference

    @contextmanager
    def start(job: Job, launch: Launch) -> Iterator[GRPO]:
        with start_workers_and_engines(config, backend, launch) as (workers, engines):
            policy = Policy(workers, config.policy, reference, config.grpo.seed, job.sample)
            sampler = Sampler(workers, engines, config, backend, job.max_length, job.encoder.stop_ids)
            yield GRPO(config, policy, loss_fn, Rollouts(job, config, sampler, rewards, environment))

    return job, start


@dataclass(frozen=True)
class Rollout:
    """Plain values, since a checkpoint holds the one that was sampled ahead."""

    groups: list[Group]  # those to train on
    metrics: Metrics  # of all that was sampled
    samples: list[dict[str, Any]]
    seconds: float


def _varies(group: list[Episode]) -> bool:
    return len({episode.score.total for episode in group}) > 1


def _describe(episodes: Sequence[Episode]) -> Metrics:
    return {
        "reward": fmean(e.score.total for e in episodes),
        **{f"reward/{name}": fmean(e.score.parts[name] for e in episodes) for name in episodes[0].score.parts},
        "reward_timeouts": sum(e.score.timeouts + e.timeouts for e in episodes),
        "truncation_rate": fmean(e.truncated for e in episodes),
        "mean_gen_tokens_per_sample": fmean(len(e.logprobs) for e in episodes),
        "avg_turns_per_sample": fmean(e.turns for e in episodes),
    }


def _samples(groups: list[list[Episode]], limit: int) -> list[dict[str, Any]]:
    """Each prompt's first completion, then each one's second, up to the limit."""
    return [
        {
            "row": e.prompt.place,
            "prompt": e.messages[:-1],
            "completion": e.messages[-1]["content"],
            "reward": e.score.total,
            "rewards": e.score.parts,
            "truncated": e.truncated,
            "weight_version": e.weight_version,
        }
        for e in [episode for sample in zip(*groups, strict=True) for episode in sample][:limit]
    ]


class GRPO(Algorithm):
    """Between steps, the engines hold the policy's weights. Their version is the number of steps taken."""

    def __init__(self, config: GRPOConfig, policy: Policy, loss_fn: LossFunction, rollouts: Rollouts) -> None:
        super().__init__(rollouts.job, policy, loss_fn)
        self.config, self.rollouts, self.sampler = config, rollouts, rollouts.sampler
        generation = config.policy.generation
        self.sampling = Sampling(generation.temperature, generation.top_p, generation.top_k)
        self._ahead: Rollout | None = None
        self._prompts: list[Prompt] = []
        self._has_explained = False
        self._mismatched = self.sampler.refit(version=0)
        self._stop_if_mismatched()

    def state(self) -> dict[str, Any]:
        return {"rollout": self._ahead and asdict(self._ahead)}

    def resume(self, checkpoint: Checkpoint) -> None:
        self.sampler.sleep()
        super().resume(checkpoint)
        if (ahead := checkpoint.state["algorithm"]["rollout"]) and self.config.grpo.async_grpo.enabled:
            self._ahead = Rollout(**ahead | {"groups": [Group(**group) for group in ahead["groups"]]})
        self._mismatched = self.sampler.refit(version=checkpoint.step)
        self._stop_if_mismatched()

    def step(self, step: int, rows: list[Prompt], lr: float) -> tuple[Metrics, int]:
        rollout, self._ahead, self._prompts = self._ahead or self._collect(step, rows), None, rows
        self.job.folder.log_samples(step, rollout.samples)
        self.sampler.sleep()
        # After the last step too, if it is saved: an extended run is then the same as a longer one.
        if self.config.grpo.async_grpo.enabled and (step < self.job.total_steps or self.config.checkpointing.enabled):
            # Training is what moves to a thread, since rewards need the main one for their time limit.
            thread = ThreadPoolExecutor(1)
            updating = thread.submit(self._update, step, rollout.groups, lr)
            thread.shutdown(wait=False)
            self._ahead = self._collect(step + 1, self.job.rows(step + 1))
            metrics = updating.result()
        else:
            metrics = self._update(step, rollout.groups, lr)
        started = time.perf_counter()
        self._mismatched = self.sampler.refit(version=step)
        timings = {"refit": time.perf_counter() - started, "generation": rollout.seconds}
        metrics |= rollout.metrics | {"refit_mismatched_tensors": len(self._mismatched)}
        return in_section("train", metrics) | in_section("timing/train", timings), count_tokens(rollout.groups)

    def _collect(self, step: int, prompts: list[Prompt]) -> Rollout:
        config, started = self.config.grpo, time.perf_counter()
        sample = functools.partial(
            self.rollouts.collect, count=config.num_generations_per_prompt, sampling=self.sampling
        )
        episodes = kept = sample((step, 0), prompts)
        if config.use_dynamic_sampling:
            # Spare prompts are drawn at random, so that the epoch's order and its number of steps stay as they are.
            pool = self.job.dataset.train
            for attempt in range(1, config.dynamic_sampling_max_gen_batches):
                if sum(map(_varies, episodes)) >= len(prompts):
                    break
                spare = np.random.default_rng([config.seed, step, attempt]).choice(
                    len(pool), len(prompts), replace=False
                )
                episodes = episodes + sample((step, attempt), [pool[index] for index in spare.tolist()])
            kept = list(filter(_varies, episodes))[: len(prompts)]

        groups = []
        for group in kept:
            rewards = [episode.score.total for episode in group]
            advantages = group_advantages(rewards, config.use_leave_one_out_baseline, config.normalize_rewards)
            if chosen := [n for n, e in enumerate(group) if not (e.truncated and config.overlong_filtering)]:
                groups.append(as_group(group, advantages).select(chosen))
        everything = [episode for group in episodes for episode in group]
        metrics = _describe(everything) | {
            "num_valid_samples": sum(len(group.continuations) for group in groups),
            "zero_variance_groups": fmean(not _varies(group) for group in episodes),
            "weight_version_lag": step - 1 - min(episode.weight_version for episode in everything),
        }
        samples = redacted(_samples(episodes, config.num_logged_samples))
        return Rollout(groups, metrics, samples, time.perf_counter() - started)

    def _update(self, step: int, groups: list[Group], lr: float) -> Metrics:
        if not groups:
            say(f"Step {step} made no update: dynamic sampling or overlong filtering left no completion")
            return {}
        updates = []
        for update in range(self.config.grpo.updates_per_rollout):
            metrics = self.policy.run_batch(
                groups, self.loss_fn, backward=True, sampling=self.sampling, again=update > 0
            )
            updates.append(metrics | self.policy.step(lr))
        return {name: sum(metrics[name] for metrics in updates) / len(updates) for name in updates[0]}

    def validate(self, step: int, rows: Sequence[Prompt]) -> Metrics:
        episodes = [episode for (episode,) in self.rollouts.collect((step,), rows, 1, GREEDY)]
        accuracy = fmean(episode.score.parts[self.rollouts.rewards.names[0]] >= 1 for episode in episodes)
        return _describe(episodes) | {"accuracy": accuracy, "num_valid_samples": len(episodes)}

    def check(self, step: int, metrics: Metrics) -> None:
        self._stop_if_mismatched()
        if timeouts := metrics["train/reward_timeouts"]:
            say(f"Step {step}: {timeouts} call(s) passed grpo.reward_timeout_seconds, and scored 0 or ended an episode")
        self._explain_gap(step, metrics)

    def _explain_gap(self, step: int, metrics: Metrics) -> None:
        """Warns once. It measures between steps, when the engines are free and no gradient takes memory."""
        error, threshold = metrics.get("train/token_mult_prob_error", 1.0), self.config.logprob_error_limit
        if self._has_explained or not error > threshold:
            return
        self._has_explained = True
        warning = f"Warning: at step {step}, token_mult_prob_error is {error:.7g}, over {threshold:g}."
        gap = metrics["train/refit_logprob_mean_abs_error"]
        try:
            split = split_error(gap, self.policy, self.rollouts, (step, 0), self._prompts, self.sampling)
        except WorkerLost:
            raise
        except Exception as failure:  # a warning must not end the run, whatever stopped the measurement
            say(f"{warning} Its cause could not be measured: {summarize(failure)}")
        else:
            causes = explain(split, self.config, self.sampler.backend)
            say(f"{warning} Measured again, a token's logprob in the sampler and in the trainer differs by:\n{causes}")
        self._mismatched = self.sampler.refit(version=step)  # it wakes the engines, and empties their caches
        self._stop_if_mismatched()

    def _stop_if_mismatched(self) -> None:
        if names := self._mismatched:
            listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
            hint = ". If vLLM alters these as it loads them, use policy.generation.backend=transformers"
            raise RunError(
                f"after a refit, the sampler's weights differ from the policy's in {len(names)} tensor(s): {listed}"
                + (hint if self.sampler.backend == "vllm" else "")
            )
