"""Supervised fine-tuning."""

import math
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_lite.algorithms.job import prepare_job
from nemo_rl_lite.algorithms.loop import FixedData, Metrics, train
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.policy import Policy, start_workers
from nemo_rl_lite.config.sft import SFTConfig
from nemo_rl_lite.losses.sft import sft_loss


class SFT(FixedData):
    def validate(self, step: int, rows: Sequence[Group]) -> Metrics:
        metrics = super().validate(step, rows)
        return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}  # more would overflow


def run_sft(config: SFTConfig) -> Path:
    """Trains, and returns the run's folder."""
    job = prepare_job(config)
    with start_workers(config.cluster) as workers:
        policy = Policy(workers, config.policy, reference=None, seed=config.sft.seed)
        return train(job, policy, SFT(policy, sft_loss))
