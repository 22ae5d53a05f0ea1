import pytest
import torch
from torch import nn

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.config.schema import AdamWConfig, SchedulerConfig
from nemo_rl_lite.model.optimizer import CompensatedAdamW, clipping_scale, learning_rate
from nemo_rl_lite.ops import adamw
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import load_policy
from tests.support.tiny import random_pairs


def master(weight):
    """The fp32 value that the optimizer starts a weight from."""
    remainder = CompensatedAdamW([weight], AdamWConfig()).state_of(weight).get("remainder", 0)
    return (weight.detach().float().view(torch.int32) + remainder).view(torch.float32)


def test_bf16_weights_follow_small_updates_on_average_from_the_first_step():
    start = torch.randn(300, 400, generator=torch.Generator().manual_seed(0)).mul(0.2).bfloat16()
    start[0, :2] = torch.tensor([0.0, -0.0])
    weight = nn.Parameter(start.clone())
    assert torch.equal(master(weight)[100:], master(nn.Parameter(start[100:])))  # a shard
    optimizer, weight.grad = CompensatedAdamW([weight], AdamWConfig()), torch.ones_like(weight)
    assert optimizer.step(0.0) == 1
    optimizer.step(1e-5)
    assert (start.double() - weight.double()).mean().item() == pytest.approx(1e-5, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_and_clips_as_torch_does_in_fp32(dtype):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(500).to(dtype))
    theirs = nn.Parameter(master(ours))
    config = AdamWConfig(lr=1e-2, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-3)
    optimizer = CompensatedAdamW([ours], config)
    oracle = torch.optim.AdamW([theirs], **config.model_dump(exclude={"momentum"}))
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
    start = master(weight)
    wide = nn.Parameter(start.clone())
    optimizer, stalled = (
        CompensatedAdamW([weight, wide], AdamWConfig()),
        torch.optim.AdamW([plain], 1e-6, weight_decay=0),
    )
    for step in range(1, 8001):
        for parameter in (weight, wide, plain):
            parameter.grad = parameter.detach().sign()
        optimizer.step(1e-6)
        stalled.step()
        if step == 100:
            exact = (weight.float().view(torch.int32) + optimizer._state[weight]["remainder"]).view(torch.float32)
            assert torch.equal(exact, wide)
            assert (start - exact)[0].item() == pytest.approx(1e-4, rel=0.02)
    assert torch.equal(weight, wide.bfloat16())
    assert weight.abs().max() < 1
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


def step_without_remainder(weight, gradient, state, *settings):
    if "remainder" in state:
        state["remainder"].zero_()
    return adamw.adamw_step(weight, gradient, state, *settings)


@pytest.mark.long
def test_bfloat16_learns_at_a_rate_where_plain_bf16_adamw_stalls(local_group, tiny_model, monkeypatch):
    """With -s, this prints each fall in loss."""
    groups, lr, steps, falls = random_pairs(4), 3e-5, 150, {}
    for name in ("float32", "bfloat16", "bfloat16 uncompensated"):
        if name.endswith("uncompensated"):  # its embeddings are still fp32
            monkeypatch.setattr("nemo_rl_lite.model.optimizer.adamw_step", step_without_remainder)
        policy, losses = load_policy(local_group, tiny_model("llama"), name.split()[0], tokens=4096, reference=None), []
        for _ in range(steps):
            losses.append(policy.forward_backward(groups, sft_loss).metrics["loss"])
            policy.step(lr)
        falls[name] = losses[0] - losses[-1]

    model, losses = stock_model(tiny_model("llama"), torch.bfloat16), []
    plain = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    for _ in range(steps):
        loss = (
            -torch.cat([stock_logprobs(model, g.prompt, reply) for g in groups for reply in g.continuations])
            .float()
            .mean()
        )
        loss.backward()
        plain.step()
        plain.zero_grad()
        losses.append(loss.item())
    print(falls, "plain bf16:", losses[0] - losses[-1])
    assert losses[0] - losses[-1] < 0.15 * falls["float32"]
    assert falls["bfloat16 uncompensated"] < 0.5 * falls["float32"] < 0.9 * falls["float32"] < falls["bfloat16"]


def test_the_unchanged_share_counts_stored_weights():
    narrow, frozen = (
        nn.Parameter(torch.tensor([1.0, 1e-4, 1.0, 0.0]).bfloat16()),
        nn.Parameter(torch.ones(9), requires_grad=False),
    )
    narrow.grad = torch.tensor([1.0, 1.0, 0.0, 0.0]).bfloat16()
    assert CompensatedAdamW([narrow, frozen], AdamWConfig()).step(1e-5) == 0.75
