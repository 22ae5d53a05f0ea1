"""Trains a reward model on preference pairs."""

import functools

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.rm.config import RMConfig
from nemo_rl_lite.algorithms.rm.loss import rm_loss
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import load_model
from nemo_rl_lite.data.pairs import PairBuilder
from nemo_rl_lite.model.heads import ScalarHead


class RM(Algorithm[RMConfig]):
    headline_metrics = ("loss", "accuracy", "grad_norm")

    def __init__(self, config: RMConfig) -> None:
        super().__init__(config)
        self.loss_fn = choose_loss(config, functools.partial(rm_loss, config.rm))

    @classmethod
    def group_builder(cls, config: RMConfig) -> PairBuilder:
        column = config.rm.margin_column
        return PairBuilder(numeric_columns=(column,) if column else ())

    def prepare(self, job: Job) -> None:
        """Has nothing to check."""

    def start(self, job: Job, cluster: Cluster) -> None:
        self.job = job
        sample = job.sample
        last_ids = {int(reply[-1]) for pair in sample for reply in pair.continuations}
        self.policy = load_model(cluster.workers, job.config.policy, None, self.config.rm.seed, sample, scores=last_ids)
        self.policy.train_with(ScalarHead())

    def look_ahead(self, examples: list[Group]) -> None:
        """Does nothing, since the head changes the groups before they are packed."""
