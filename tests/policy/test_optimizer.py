import pytest
import torch
from torch import nn

from nemo_rl_lite.config.schema import AdamWConfig, SchedulerConfig
from nemo_rl_lite.policy.optimizer import CompensatedAdamW, clipping_scale, learning_rate


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_and_clips_as_torch_does_in_fp32(dtype):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(500).to(dtype))
    theirs = nn.Parameter(ours.detach().float().clone())
    config = AdamWConfig(lr=1e-2, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-3)
    optimizer, oracle = CompensatedAdamW([ours], config), torch.optim.AdamW([theirs], **config.model_dump())
    for step in range(30):
        ours.grad = (torch.randn(500) * 0.004 * (step + 1)).to(dtype)  # under the limit at first, then over
        theirs.grad = ours.grad.float().clone()
        norm = optimizer.gradient_norm()
        assert norm == pytest.approx(nn.utils.clip_grad_norm_([theirs], 1.0).item(), rel=1e-6)
        optimizer.step(config.lr, clipping_scale(norm, 1.0))
        oracle.step()
    torch.testing.assert_close(ours.float(), theirs, atol=1e-6, rtol=torch.finfo(dtype).eps / 2 + 1e-6)


def test_bf16_keeps_updates_far_below_its_rounding():
    weight, plain = (nn.Parameter(torch.tensor([1.0, -1.0], dtype=torch.bfloat16)) for _ in range(2))
    wide = nn.Parameter(weight.detach().float())
    optimizer, stalled = (
        CompensatedAdamW([weight, wide], AdamWConfig()),
        torch.optim.AdamW([plain], 1e-6, weight_decay=0),
    )
    for step in range(1, 4001):
        for parameter in (weight, wide, plain):
            parameter.grad = parameter.detach().sign()
        optimizer.step(1e-6)
        stalled.step()
        if step == 100:
            exact = (weight.float().view(torch.int32) + optimizer._state[weight]["remainder"]).view(torch.float32)
            assert torch.equal(exact, wide)
            assert 1 - exact[0].item() == pytest.approx(1e-4, rel=0.02)
    assert weight.tolist() == [1 - 2**-8, 2**-8 - 1]
    assert plain.tolist() == [1.0, -1.0]


@pytest.mark.parametrize(
    ("name", "warmup", "rates"),
    [
        ("constant", 2, [0.5, 1, 1, 1]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
        ("linear", 4, [0.25, 0.5, 0.75, 1]),
        ("cosine", 8, [0.125, 0.25, 0.375, 0.5]),
    ],
)
def test_schedules(name, warmup, rates):
    schedule = SchedulerConfig(name=name, warmup_steps=warmup)
    assert [learning_rate(1.0, schedule, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)
