"""Direct preference optimization."""

import functools

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.algorithms.dpo.config import DPOConfig
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.algorithms.dpo.reference import precompute_reference
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.algorithms.reference import load_other_reference
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.data.pairs import PairBuilder


class DPO(Algorithm[DPOConfig]):
    headline_metrics = ("loss", "accuracy", "grad_norm")

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        self.loss_fn = choose_loss(config, functools.partial(dpo_loss, config.dpo))

    @classmethod
    def group_builder(cls, config: DPOConfig) -> PairBuilder:
        return PairBuilder()

    def start(self, job: Job, cluster: Cluster) -> None:
        self.job = job
        if self.other_reference:  # it is unloaded before the policy needs the memory
            reference = load_other_reference(job, cluster.workers, self.other_reference)
            with_reference = precompute_reference(job, reference, self.other_reference.model_name)
            reference.unload()
            self.policy = self.load_policy(cluster, None)
            self.job = with_reference
            return
        self.policy = self.load_policy(cluster, self.config.reference)
        if self.config.dpo.reference == "precomputed":
            self.job = precompute_reference(job, self.policy, "the policy before its first update")
