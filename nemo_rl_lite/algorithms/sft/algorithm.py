"""Supervised fine-tuning."""

import math
from collections.abc import Sequence

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.algorithms.sft.config import SFTConfig
from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Metrics
from nemo_rl_lite.data.conversations import ConversationBuilder

_LARGEST_EXPONENT = 700  # more would overflow


class SFT(Algorithm[SFTConfig]):
    headline_metrics = ("loss", "perplexity", "grad_norm")

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config)
        self.loss_fn = choose_loss(config, sft_loss)

    @classmethod
    def group_builder(cls, config: SFTConfig) -> ConversationBuilder:
        return ConversationBuilder(config.sft.scored_turns)

    def validate(self, step: int, examples: Sequence[Group]) -> Metrics:
        metrics = super().validate(step, examples)
        return metrics | {"perplexity": math.exp(min(metrics["cross_entropy"], _LARGEST_EXPONENT))}
