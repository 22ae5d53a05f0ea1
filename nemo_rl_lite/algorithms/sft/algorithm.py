"""Supervised fine-tuning."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nemo_rl_lite.algorithms.base import Algorithm, Metrics, Start
from nemo_rl_lite.algorithms.job import Job, prepare_job
from nemo_rl_lite.algorithms.sft.config import SFTConfig
from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.model import Policy, start_workers


def prepare_sft(config: SFTConfig, evaluates: bool = False) -> tuple[Job, Start["SFT"]]:
    loss_fn = choose_loss(config, sft_loss)

    @contextmanager
    def start(job: Job, launch: Launch) -> Iterator[SFT]:
        with start_workers(config.cluster, launch) as workers:
            yield SFT(job, Policy(workers, config.policy, None, config.sft.seed, job.sample), loss_fn)

    return prepare_job(config, evaluates), start


class SFT(Algorithm):
    def validate(self, step: int, rows: Sequence[Group]) -> Metrics:
        metrics = super().validate(step, rows)
        return metrics | {"perplexity": math.exp(min(metrics["cross_entropy"], 700))}  # more would overflow
