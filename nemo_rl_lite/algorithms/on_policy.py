"""What algorithms that sample from their policy share: the sampler, rewards, refits and the mismatch check."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

from nemo_rl_lite.algorithms.base import Algorithm, Config, StepResult
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.cluster.launch import Cluster, choose_engines
from nemo_rl_lite.cluster.model import Metrics
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.generation.exactness import KEY, refuse_if_required, settings_obstacle, why_not_exact
from nemo_rl_lite.ops.attention.paged import CPU_PAGE_TOKENS
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.diagnosis import explain, split_error
from nemo_rl_lite.rollout.episodes import Episode, Rollouts, find_environment
from nemo_rl_lite.rollout.exactness import probe_sampler
from nemo_rl_lite.rollout.prompts import PromptBuilder
from nemo_rl_lite.rollout.rewards.builtin import COMPARING
from nemo_rl_lite.rollout.rewards.weighted import WeightedRewards
from nemo_rl_lite.rollout.summary import episode_metrics
from nemo_rl_lite.tracking.verdict import LOGPROB_ERROR, has_high_logprob_error, judge_exact_sampler
from nemo_rl_lite.utils.errors import RunError, WorkerLost, summarize
from nemo_rl_lite.utils.terminal import say, warn

GREEDY = Sampling(temperature=0)
_LISTED_TENSORS = 8


def _settings(config: RunConfig) -> RolloutSettings:
    assert isinstance(config.schedule, RolloutSettings)
    return config.schedule


class OnPolicyAlgorithm(Algorithm[Config]):
    """Between steps, the engines hold the policy's weights. Their version is the number of steps taken."""

    lag_remedy: ClassVar[str | None] = None  # what to advise, if it samples from older weights on purpose

    def __init__(self, config: Config, generations_per_prompt: int) -> None:
        super().__init__(config)
        assert config.generation
        self._generation = config.generation
        refuse_if_required(self._generation, settings_obstacle(config.policy, self._generation))
        self._count = generations_per_prompt
        self._rewards = WeightedRewards(_settings(config), config.algorithm)
        self._environment = find_environment(_settings(config), config.algorithm)
        self.sampling = Sampling(self._generation.temperature, self._generation.top_p, self._generation.top_k)

    @classmethod
    def group_builder(cls, config: Config) -> PromptBuilder:
        needs_answers = any(name in COMPARING for name in _settings(config).rewards)
        return PromptBuilder(config.algorithm, needs_answers)

    def prepare(self, job: Job) -> None:
        self.engine_spec = choose_engines(self.config.cluster, self._generation, self.config.overlaps_sampling)
        if not job.evaluates:
            self._rewards.check_answers(job.dataset.train)
        self._rewards.check_answers(job.dataset.validation)

    def start(self, job: Job, cluster: Cluster) -> None:
        assert cluster.engines
        self.job = job
        obstacle = why_not_exact(self.config.policy, self._generation, cluster.workers.on_gpus)
        reference = None if job.evaluates else self.config.reference
        self.policy = self.load_policy(cluster, reference, batch_invariant=obstacle is None)
        obstacle = obstacle or self.policy.report.invariance_obstacle
        refuse_if_required(self._generation, obstacle)
        most_tokens = None if job.evaluates else self._most_tokens(job)
        self.sampler = Sampler(cluster.engines, self.policy, job.max_length, job.encoder.stop_ids, most_tokens)
        say(f"Stop tokens: {', '.join(repr(job.encoder.decode([token])) for token in job.encoder.stop_ids)}")
        settings = _settings(self.config)
        self.rollouts = Rollouts(settings, self.sampler, job.encoder, job.max_length, self._rewards, self._environment)
        self._has_explained = False
        self.refit(version=0)
        self._stop_if_mismatched()
        obstacle = obstacle or self._probe()
        refuse_if_required(self._generation, obstacle)
        self.is_exact = obstacle is None
        if obstacle:
            say(f"Exact sampler: off, since {obstacle}")

    def _probe(self) -> str | None:
        """Compares the sampler's logprobs with the trainer's on a few tokens. Returns how they differ, if they do."""
        gaps = probe_sampler(self.policy, self.sampler, self.sampling, self.job.max_length)
        if self.sampler.colocated:
            self.refit(version=0)  # which wakes the engines
            self._stop_if_mismatched()
        differing = int(gaps.count_nonzero())
        if differing:
            return f"{differing} of a probe's {len(gaps)} logprobs differ from the trainer's, by up to {gaps.max():.2g}"
        say(f"Exact sampler: on; all {len(gaps)} logprobs of a probe are the trainer's, to the bit")
        return None

    def _most_tokens(self, job: Job) -> int:
        """Returns the most tokens in a step's episodes, counting a prompt once if the engines share it."""
        prompt = int(job.dataset.train.column("length").max())
        reply = job.max_length - prompt
        if not self._environment:
            reply = min(reply, self._generation.max_new_tokens)
        copies = 1 if self._generation.vllm_cfg.enable_prefix_caching else self._count
        return self.config.examples_per_step * (copies * prompt + self._count * (reply + CPU_PAGE_TOKENS))

    def resume(self, checkpoint: Checkpoint) -> None:
        self.sampler.sleep()
        super().resume(checkpoint)
        self.refit(version=checkpoint.step)
        self._stop_if_mismatched()

    def look_ahead(self, examples: list[Prompt]) -> None:
        """Does nothing, since the packs hold what is yet to be sampled."""

    def sample(self, step: int, prompts: Sequence[Prompt], attempt: int = 0) -> list[list[Episode]]:
        """Samples a group of episodes for each prompt. Each attempt at a step has seeds of its own."""
        return self.rollouts.sample((step, attempt), prompts, self._count, self.sampling)

    def reward(self, episodes: list[list[Episode]]) -> None:
        self.rollouts.reward(episodes)

    def refit(self, version: int) -> float:
        """Sends the policy's weights to the engines, and returns the seconds taken. `check` stops a faulty one."""
        started = time.perf_counter()
        self.mismatched = self.sampler.refit(version)
        return time.perf_counter() - started

    def validate(self, step: int, examples: Sequence[Prompt]) -> Metrics:
        groups = self.rollouts.sample((step,), examples, 1, GREEDY)
        self.reward(groups)
        episodes = [episode for (episode,) in groups]
        first_reward = self._rewards.names[0]
        accuracy = fmean(episode.reward.parts[first_reward] >= 1 for episode in episodes)
        return episode_metrics(episodes) | {"accuracy": accuracy, "num_valid_samples": len(episodes)}

    def check(self, step: int, result: StepResult) -> None:
        self._stop_if_mismatched()
        finding = judge_exact_sampler({step: result.metrics})
        if finding and finding.level == "error":
            raise RunError(
                f"the sampler is not exact: {finding.clause}. Some operator of this model depends on its batch, or the "
                f"engines sampled from older weights. {KEY}=false trains regardless"
            )
        timeouts = result.metrics["train/reward_timeouts"]
        if timeouts:
            key = f"{self.config.algorithm}.reward_timeout_seconds"
            say(f"Step {step}: {timeouts} call(s) passed {key}, and scored 0 or ended an episode")
        if has_high_logprob_error(self.config, result.metrics) and not self._has_explained:
            self._has_explained = True
            self._explain_mismatch(step, result.metrics)

    def _explain_mismatch(self, step: int, metrics: Metrics) -> None:
        """Measures the causes, and warns. It runs between steps, when the engines are free and no gradient is held."""
        limit = self.config.logprob_error_limit
        warning = f"at step {step}, token_mult_prob_error is {metrics[LOGPROB_ERROR]:.7g}, over {limit:g}."
        error = metrics["train/refit_logprob_mean_abs_error"]
        prompts = self.job.examples(step)
        try:
            split = split_error(error, self.policy, self.rollouts, (step, 0), prompts, self._count, self.sampling)
        except WorkerLost:
            raise
        except Exception as failure:  # a warning must not end the run, whatever stopped the measurement
            warn(f"{warning} Its cause could not be measured: {summarize(failure)}")
        else:
            causes = explain(split, self.config.policy, self._other_model(), self.lag_remedy)
            warn(f"{warning} Measured again, a token's logprob in the sampler and in the trainer differs by:\n{causes}")
        self.refit(version=step)  # it wakes the engines, and empties their caches
        self._stop_if_mismatched()

    def _other_model(self) -> str:
        """Returns the setting under which the sampler computes the model in another way."""
        if self.sampler.runs_decoder:
            return f"{KEY}=false"
        return "policy.generation.backend=" + ("transformers" if self.sampler.backend == "vllm" else "vllm")

    def _stop_if_mismatched(self) -> None:
        names = self.mismatched
        if not names:
            return
        listed = ", ".join(names[:_LISTED_TENSORS])
        if len(names) > _LISTED_TENSORS:
            listed += ", ..."
        message = f"after a refit, the sampler's weights differ from the policy's in {len(names)} tensor(s): {listed}"
        if self.sampler.backend == "vllm" and not self.sampler.runs_decoder:
            message += ". If vLLM alters these as it loads them, use policy.generation.backend=transformers"
        raise RunError(message)
