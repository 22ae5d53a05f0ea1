"""Direct preference optimization."""

import functools
from pathlib import Path

from nemo_rl_lite.algorithms.job import prepare_job
from nemo_rl_lite.algorithms.loop import FixedData, Metrics, train
from nemo_rl_lite.algorithms.reference import precompute_reference
from nemo_rl_lite.cluster.policy import Policy, start_workers
from nemo_rl_lite.config.schema import DPOConfig, DPOSection
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.losses.dpo import dpo_loss
from nemo_rl_lite.terminal import say


def run_dpo(config: DPOConfig) -> Path:
    """Trains, and returns the run's folder."""
    job, dpo = prepare_job(config), config.dpo
    with start_workers(config.cluster) as workers:
        reference = dpo.reference if dpo.needs_reference and dpo.reference != "precomputed" else None
        policy = Policy(workers, config.policy, reference, dpo.seed)
        if dpo.reference == "precomputed":
            job = precompute_reference(job, policy)
        algorithm = FixedData(policy, functools.partial(dpo_loss, dpo))
        return train(job, policy, algorithm, check=functools.partial(_check_reference, dpo))


def _check_reference(config: DPOSection, step: int, metrics: Metrics) -> None:
    """Until the first update the policy is the reference, so any difference is a fault in the numerics."""
    if step > 1 or not config.needs_reference:
        return
    difference = metrics["train/ref_logprob_max_abs_diff"]
    if difference == 0:
        say("Exactness: at step 1 the reference's and the policy's logprobs are equal to the bit")
        return
    problem = (
        f"at step 1 the reference's and the policy's logprobs differ by up to {difference:.3g}, with equal weights"
    )
    if config.require_exact_reference:
        raise RunError(
            f"{problem}. Some layer is random, or computes differently with gradients than without. "
            "On a GPU, try policy.deterministic=true; dpo.require_exact_reference=false trains regardless"
        )
    say(f"Warning: {problem}")
