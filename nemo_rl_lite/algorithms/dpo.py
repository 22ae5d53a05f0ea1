"""Direct preference optimization."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_lite.algorithms.base import Algorithm, Metrics
from nemo_rl_lite.algorithms.job import Job, prepare_job
from nemo_rl_lite.algorithms.loop import train
from nemo_rl_lite.algorithms.reference import precompute_reference
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.policy import Policy, start_workers
from nemo_rl_lite.config.schema import DPOConfig, DPOSection
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.losses.dpo import dpo_loss
from nemo_rl_lite.terminal import say


def run_dpo(config: DPOConfig) -> Path:
    """Trains, and returns the run's folder."""
    dpo = config.dpo
    reference = dpo.reference if dpo.needs_reference and dpo.reference != "precomputed" else None

    @contextmanager
    def start(job: Job, launch: Launch) -> Iterator[DPO]:
        with start_workers(config.cluster, launch) as workers:
            policy = Policy(workers, config.policy, reference, dpo.seed, job.sample)
            yield DPO(precompute_reference(job, policy) if dpo.reference == "precomputed" else job, policy, dpo)

    return train(prepare_job(config), start)


class DPO(Algorithm):
    def __init__(self, job: Job, policy: Policy, config: DPOSection) -> None:
        super().__init__(job, policy, functools.partial(dpo_loss, config))
        self.config = config

    def check(self, step: int, metrics: Metrics) -> None:
        """Until the first update the policy is the reference, so any difference is a fault in the numerics."""
        if step > 1 or not self.config.needs_reference:
            return
        difference = metrics["train/ref_logprob_max_abs_diff"]
        if difference == 0:
            say("Exactness: at step 1 the reference's and the policy's logprobs are equal to the bit")
            return
        problem = (
            f"at step 1 the reference's and the policy's logprobs differ by up to {difference:.3g}, with equal weights"
        )
        if self.config.require_exact_reference:
            raise RunError(
                f"{problem}. Some layer is random, or computes differently with gradients than without. "
                "On a GPU, try policy.deterministic=true; dpo.require_exact_reference=false trains regardless"
            )
        say(f"Warning: {problem}")
