"""What algorithms that sample from their policy share: the sampler, rewards, refits and the mismatch check."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar

import torch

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
from nemo_rl_lite.generation.routes import refuse_replay
from nemo_rl_lite.generation.vllm.support import model_obstacle
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.ops.attention.paged import CPU_PAGE_TOKENS
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.diagnosis import explain, split_error
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.exactness import probe_sampler
from nemo_rl_lite.rollout.prompts import PromptBuilder
from nemo_rl_lite.rollout.replay import count_expert_layers, probe_routes
from nemo_rl_lite.rollout.rewards.builtin import COMPARING
from nemo_rl_lite.rollout.rollouts import RolloutPlan, Rollouts
from nemo_rl_lite.rollout.summary import accuracy_metrics, episode_metrics, logged_samples
from nemo_rl_lite.rollout.tools import tool_schemas
from nemo_rl_lite.tracking.run_folder import save_evaluated_samples
from nemo_rl_lite.tracking.verdict import LOGPROB_ERROR, has_high_logprob_error, judge_exact_sampler
from nemo_rl_lite.utils.errors import InputError, RunError, WorkerLost, summarize
from nemo_rl_lite.utils.event_loop import run_until
from nemo_rl_lite.utils.terminal import say, warn

GREEDY = Sampling(temperature=0)
_LISTED_TENSORS = 8


def _settings(config: RunConfig) -> RolloutSettings:
    assert isinstance(config.schedule, RolloutSettings)
    return config.schedule


class OnPolicyAlgorithm(Algorithm[Config]):
    """Between steps, the engines hold the policy's weights. Their version is the number of steps taken."""

    lag_remedy: ClassVar[str | None] = None  # what to advise, if it samples from older weights on purpose

    def __init__(self, config: Config, generations_per_prompt: int, replays_routes: bool = False) -> None:
        super().__init__(config)
        assert config.generation
        self._generation = config.generation
        refuse_if_required(self._generation, settings_obstacle(config.policy, self._generation))
        self._count = generations_per_prompt
        self._replays_routes = replays_routes
        self._settings = _settings(config)
        if self._settings.reward_workers and config.cluster.launcher == "local":
            raise InputError(f"{config.algorithm}.reward_workers are Ray actors, and need cluster.launcher=ray")
        self.rollouts = Rollouts(self._settings, config.algorithm)
        self.sampling = Sampling(self._generation.temperature, self._generation.top_p, self._generation.top_k)
        self._started = ExitStack()

    @classmethod
    def group_builder(cls, config: Config) -> PromptBuilder:
        settings = _settings(config)
        needs_answers = any(name in COMPARING for name in settings.rewards) and not settings.agent
        return PromptBuilder(config.algorithm, needs_answers, json.dumps(tool_schemas(settings, config.algorithm)))

    def prepare(self, job: Job) -> None:
        cluster = self.config.cluster
        policy = job.config.policy
        model = load_model_config(policy.model_name, revision=policy.revision)
        self._routed_layers = count_expert_layers(model) if self._replays_routes and not job.evaluates else 0
        on_cpus = cluster.gpus_per_node == 0 or not (cluster.address or torch.cuda.device_count())
        obstacle = model_obstacle(model, self._generation.vllm_cfg.precision or policy.precision, on_cpus)
        self.engine_spec = choose_engines(cluster, self._generation, self.config.overlaps_sampling, obstacle)
        self.rollouts.prepare(
            job.encoder, self.config.policy.tokenizer.response_template, job.max_length, job.total_steps
        )
        if not job.evaluates:
            self.rollouts.rewards.check_data(job.dataset.train)
        self.rollouts.rewards.check_data(job.dataset.validation)

    def start(self, job: Job, cluster: Cluster) -> None:
        assert cluster.engines
        self.job = job
        obstacle = why_not_exact(self.config.policy, self._generation, cluster.workers.on_gpus)
        reference = None if job.evaluates else self.config.reference
        self.policy = self.load_policy(cluster, reference, batch_invariant=obstacle is None)
        if self._routed_layers and not self.policy.report.shares_prompts:
            raise refuse_replay("it needs a model that can be packed, and this one cannot")
        obstacle = obstacle or self.policy.report.invariance_obstacle
        refuse_if_required(self._generation, obstacle)
        most_tokens = None if job.evaluates else self._most_tokens(job)
        self.sampler = Sampler(
            cluster.engines,
            self.policy,
            job.max_length,
            job.encoder.stop_ids,
            most_tokens,
            takes_stop_strings=bool(self._settings.agent),
            returns_routes=bool(self._routed_layers),
        )
        self._started.callback(self.sampler.dispatcher.close)
        say(f"Stop tokens: {', '.join(repr(job.encoder.decode([token])) for token in job.encoder.stop_ids)}")
        self._has_explained = False
        self.refit(version=0)
        self._stop_if_mismatched()
        if self._routed_layers:
            probe_routes(self.sampler, self._routed_layers, self._most_tokens(job))
        obstacle = obstacle or self._probe()
        refuse_if_required(self._generation, obstacle)
        self.is_exact = obstacle is None
        if obstacle:
            say(f"Exact sampler: off, since {obstacle}")
        self.rollouts.start(self.sampler, self.policy, cluster.start_pool, self.config.examples_per_step * self._count)
        self._started.callback(self.rollouts.stop)
        self._choose_pace(cluster.workers.on_gpus)

    def stop(self) -> None:
        self._started.close()

    @property
    def may_repeat(self) -> bool:
        """Whether the same command could give the same bits, as far as the algorithm's own timing goes."""
        return True

    def _choose_pace(self, on_gpus: bool) -> None:
        """Keeps episodes in lockstep where that is what makes the run repeat."""
        is_deterministic = self.config.policy.deterministic or not on_gpus
        self.rollouts.lockstep = self.may_repeat and is_deterministic and not (self.is_exact or self._settings.agent)
        if self.rollouts.lockstep and (self._settings.turn_limit > 1 or self.sampler.replicas > 1):
            say("Episodes: take their turns together, so that the run repeats although the sampler is not exact")

    def _probe(self) -> str | None:
        """Compares the sampler's logprobs with the trainer's on a few tokens. Returns how they differ, if they do."""
        gaps = probe_sampler(self.policy, self.sampler, self.sampling, self.job.max_length)
        self.wake_sampler(version=0)
        differing = int(gaps.count_nonzero())
        if differing:
            return f"{differing} of a probe's {len(gaps)} logprobs differ from the trainer's, by up to {gaps.max():.2g}"
        say(f"Exact sampler: on; all {len(gaps)} logprobs of a probe are the trainer's, to the bit")
        return None

    def _most_tokens(self, job: Job) -> int:
        """Returns the most tokens in a step's episodes, counting a prompt once if the engines share it."""
        prompt = int(job.dataset.train.column("length").max())
        reply = job.max_length - prompt
        if self._settings.turn_limit == 1:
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

    def plan(
        self, step: int, prompts: Sequence[Prompt], attempt: int = 0, kept_texts: int = sys.maxsize
    ) -> RolloutPlan:
        """Plans a group of episodes for each prompt. Each attempt at a step has seeds of its own."""
        title = f"Rollout of step {step}"
        plan = RolloutPlan(title, (step, attempt), prompts, self._count, self.sampling, step - 1, kept_texts)
        return replace(plan, keeps_routes=bool(self._routed_layers))

    def refit(self, version: int, in_flight: bool = False) -> float:
        """Sends the policy's weights to the engines, and returns the seconds taken. `check` stops a faulty one."""
        started = time.perf_counter()
        self.mismatched = self.sampler.refit(version, in_flight)
        return time.perf_counter() - started

    def wake_sampler(self, version: int) -> None:
        """Gives shared GPUs back to the engines, after the policy has run between steps."""
        if self.sampler.colocated:
            self.refit(version)
            self._stop_if_mismatched()

    def sampler_metrics(self) -> Metrics:
        must_be_exact = self.is_exact and not self.config.overlaps_sampling
        return {"refit_mismatched_tensors": len(self.mismatched), "sampler_must_be_exact": int(must_be_exact)}

    def validate(self, step: int, examples: Sequence[Prompt]) -> Metrics:
        return self.validation_metrics(self.sample_validation(step, examples))

    def validate_sources(self, step: int) -> Metrics:
        """Returns nothing, since the episodes' metrics cover each source."""
        return {}

    def sample_validation(self, step: int, examples: Sequence[Prompt]) -> list[list[Episode]]:
        """Samples a group of episodes for each example, and saves their texts."""
        count = self._settings.num_val_generations_per_prompt
        plan = RolloutPlan("Validation", (step,), examples, count, self.sampling if count > 1 else GREEDY, step)
        groups = run_until(self.rollouts.run(plan))
        samples = logged_samples(groups, sum(map(len, groups)), self.job.encoder)
        if self.job.evaluates:
            say(f"Completions: {save_evaluated_samples(self.job.folder, self.config.algorithm, samples)}")
        else:
            self.job.folder.log_validation_samples(step, samples)
        return groups

    def validation_metrics(self, groups: list[list[Episode]]) -> Metrics:
        episodes = [episode for group in groups for episode in group]
        first_reward = next(iter(self.rollouts.rewards.names), None)
        return episode_metrics(episodes) | accuracy_metrics(groups, first_reward) | {"num_valid_samples": len(episodes)}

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
            say(f"Step {step}: {timeouts} call(s) passed {key}")
        masked = result.metrics.get("train/masked_samples")
        if masked:
            say(f"Step {step}: {masked} sample(s) have no reward, and are left out of the loss and the baseline")
        if has_high_logprob_error(self.config, result.metrics) and not self._has_explained:
            self._has_explained = True
            self._explain_mismatch(step, result.metrics)

    def _explain_mismatch(self, step: int, metrics: Metrics) -> None:
        """Measures the causes, and warns. It runs between steps, when the engines are free and no gradient is held."""
        limit = self.config.logprob_error_limit
        warning = f"at step {step}, token_mult_prob_error is {metrics[LOGPROB_ERROR]:.7g}, over {limit:g}."
        error = metrics["train/refit_logprob_mean_abs_error"]
        plan = self.plan(step, self.job.examples(step))
        try:
            split = split_error(error, self.policy, self.rollouts, plan)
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
