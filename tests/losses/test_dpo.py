import math

import pytest
import torch

from nemo_rl_lite.algorithms.dpo.config import DPOSection
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.batch import Group, Totals, build_pack
from nemo_rl_lite.loss import LossInput
from nemo_rl_lite.ops.logprobs import TokenLogprobs

PACK = build_pack([Group([1], [[2, 3], [4]]), Group([1], [[2], [3, 4, 5]])])
POLICY = [-1.0, -2.0, -3.0, -4.0, -1.0, -1.0, -1.0]
REFERENCE = [-2.0, -2.5, -2.0, -3.5, -2.0, -2.0, -2.0]


def batch(logprobs, reference, groups):
    return LossInput(
        PACK, TokenLogprobs(logprobs, logprobs, None), reference, logprobs.detach(), Totals(groups, 2 * groups, 7)
    )


@pytest.mark.parametrize(
    ("average", "chosen", "rejected", "sft"), [(False, (1.5, -0.5), (-1, 3), 7), (True, (0.75, -0.5), (-1, 1), 5.5)]
)
def test_values_worked_out_on_paper(average, chosen, rejected, sft):
    config = DPOSection(
        reference_policy_kl_penalty=0.3,
        preference_loss_weight=2,
        sft_loss_weight=0.5,
        preference_average_log_probs=average,
        sft_average_log_probs=average,
    )
    output = dpo_loss(config, batch(torch.tensor(POLICY), torch.tensor(REFERENCE), groups=5))
    preference = sum(math.log1p(math.exp(-0.3 * (c - r))) for c, r in zip(chosen, rejected, strict=True))
    assert output.loss.item() == pytest.approx((2 * preference + 0.5 * sft) / 5)
    assert {name: 5 * value.item() for name, value in output.sums.items()} == pytest.approx(
        {
            "preference_loss": preference,
            "sft_loss": sft,
            "accuracy": 1,
            "rewards_chosen_mean": sum(chosen),
            "rewards_rejected_mean": sum(rejected),
        }
    )
    assert output.maxima == {"ref_logprob_max_abs_diff": 1.0}


@pytest.mark.parametrize("log_ratio", [-1e4, -100.0, 100.0, 1e4])
def test_huge_log_ratios_stay_finite(log_ratio):
    logprobs = torch.tensor(POLICY, requires_grad=True)
    loss = dpo_loss(DPOSection(), batch(logprobs, logprobs.detach() - log_ratio, groups=2)).loss
    loss.backward()
    assert loss.isfinite()
    assert logprobs.grad.isfinite().all()
