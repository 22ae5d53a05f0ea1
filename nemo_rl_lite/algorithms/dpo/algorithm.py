"""Direct preference optimization."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl_lite.algorithms.base import Algorithm, Metrics, Start
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.algorithms.dpo.reference import other_reference, precompute_reference
from nemo_rl_lite.algorithms.job import Job, prepare_job
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.model import Policy, start_workers
from nemo_rl_lite.config.schema import DPOConfig, DPOSection
from nemo_rl_lite.loss import LossFunction
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.terminal import say


def prepare_dpo(config: DPOConfig, evaluates: bool = False) -> tuple[Job, Start["DPO"]]:
    dpo, loss_fn = config.dpo, choose_loss(config, functools.partial(dpo_loss, config.dpo))
    job = prepare_job(config, evaluates)
    other = other_reference(job, dpo)
    beside = None if other else config.reference

    @contextmanager
    def start(job: Job, launch: Launch) -> Iterator[DPO]:
        with start_workers(config.cluster, launch) as workers:
            load = functools.partial(Policy, workers, reference=beside, seed=dpo.seed, sample=job.sample)
            policy = load(config.policy.model_copy(update={"model_name": other or config.policy.model_name}))
            if other or dpo.reference == "precomputed":
                job = precompute_reference(job, policy, other or "the policy before its first update")
            if other:
                workers.call("unload")
                policy = load(config.policy)
            yield DPO(job, policy, loss_fn, dpo)

    return job, start


class DPO(Algorithm):
    def __init__(self, job: Job, policy: Policy, loss_fn: LossFunction, config: DPOSection) -> None:
        super().__init__(job, policy, loss_fn)
        self.config = config

    def check(self, step: int, metrics: Metrics) -> None:
        """Until the first update the policy is the reference, so any difference is a fault in the numerics."""
        if step > 1 or not self.config.needs_reference or self.config.reference_model_name:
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
