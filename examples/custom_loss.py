"""DPO-Positive (Pal et al., 2024), which also keeps the chosen reply likely. Its arguments are overrides."""

import sys

import torch.nn.functional as F

import nemo_rl_lite as rl

BETA, WEIGHT = 0.1, 5.0


@rl.register_loss("dpo_positive")
def dpo_positive(batch: rl.LossInput) -> rl.LossOutput:
    """It sees one pack at a time, so it sums over the pack's pairs and divides by the whole step's."""
    assert batch.reference_logprobs is not None
    log_ratios = batch.pack.sum_by_sequence(batch.scores.logprobs - batch.reference_logprobs)
    chosen, rejected = log_ratios.view(-1, 2).unbind(1)
    shortfall = F.relu(-chosen)
    losses = -F.logsigmoid(BETA * (chosen - rejected - WEIGHT * shortfall))
    return rl.LossOutput(losses.sum() / batch.totals.groups, sums={"shortfall": shortfall.sum() / batch.totals.groups})


if __name__ == "__main__":
    result = rl.run(rl.load_config("dpo", "dpo.loss=dpo_positive", "dpo.max_num_steps=3", *sys.argv[1:]))
    print("shortfall:", result.metrics["train/shortfall"])
