"""The Bradley-Terry loss of a reward model. A group is a pair: the chosen reply, then the rejected."""

import torch.nn.functional as F

from nemo_rl_lite.algorithms.rm.config import RMSection
from nemo_rl_lite.loss import LossInput, LossOutput
from nemo_rl_lite.model.heads import Scalars


def rm_loss(config: RMSection, batch: LossInput[Scalars]) -> LossOutput:
    chosen, rejected = batch.scores.values.view(-1, 2).unbind(1)
    excess = chosen - rejected - config.margin
    if config.margin_column:
        excess = excess - batch.pack.by_sequence(config.margin_column)[::2]
    preference = -F.logsigmoid(excess)
    losses = preference + config.center_rewards_coefficient * (chosen + rejected).square()
    by_pair = {
        "preference_loss": preference,
        "accuracy": chosen > rejected,
        "rewards_chosen_mean": chosen,
        "rewards_rejected_mean": rejected,
    }
    means = {name: values.sum() / batch.totals.groups for name, values in by_pair.items()}
    return LossOutput(losses.sum() / batch.totals.groups, means)
