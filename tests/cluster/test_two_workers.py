"""Two real Ray actors over gloo. They are started once, and load a model for each test."""

import os
import signal

import pytest
import torch

from nemo_rl_lite.cluster.policy import start_workers
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.errors import InputError, RunError
from tests.support.oracle import assert_gradients_close, stock_dpo_loss, stock_loss_and_gradients, stock_model
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs


@pytest.fixture(scope="module")
def workers():
    with start_workers(ClusterConfig(gpus_per_node=0, cpu_workers_per_node=2)) as group:
        yield group


def in_workers(workers, function):
    return workers.call("__ray_call__", function)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_reference_equals_policy(workers, tiny_model, precision, checkpointing, compiled):
    in_workers(workers, lambda _: torch._dynamo.utils.counters.clear())
    policy = load_policy(workers, tiny_model("llama"), precision, checkpointing=checkpointing, compile=compiled)
    assert_exact_first_step(policy)
    assert in_workers(workers, lambda _: torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0) == [compiled] * 2


@pytest.mark.parametrize(
    ("family", "pairs", "tokens", "most"),
    [
        ("llama", 7, 4096, None),
        ("llama", 7, 90, None),
        ("llama", 7, 1, None),  # seven packs, so a rank runs filler
        ("llama", 7, 4096, 3),
        ("llama", 1, 4096, None),  # a rank has no rows at all
        ("gpt2", 3, 1, None),
        ("mixtral", 3, 1, None),
        ("bamba", 3, 4096, None),
    ],
)
def test_every_split_gives_the_stock_gradients(workers, tiny_model, family, pairs, tokens, most):
    groups, policy = (
        random_pairs(pairs),
        load_policy(workers, tiny_model(family), tokens=tokens, train_micro_batch_size=most),
    )
    in_workers(workers, lambda w: [p.detach().mul_(1.05) is None for p in w.policy.parameters()])
    metrics = policy.run_batch(groups, DPO_LOSS, backward=True)
    got = in_workers(workers, lambda w: {n: p.grad.full_tensor() for n, p in w.policy.model.named_parameters()})[0]
    loss, want = stock_loss_and_gradients(
        tiny_model(family), groups, torch.float64 if family == "llama" else torch.float32
    )
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["num_valid_samples"] == pairs
    assert_gradients_close(got, want)
    assert policy.step(0.0) == pytest.approx(torch.cat([g.flatten() for g in want.values()]).norm().item(), rel=1e-4)


def test_weights_are_sharded_and_the_export_is_the_trained_model(workers, tiny_model, tmp_path):
    groups, policy = random_pairs(5), load_policy(workers, tiny_model("llama"))
    held = in_workers(workers, lambda w: sum(p.to_local().numel() for p in w.policy.parameters()))
    reference = stock_model(tiny_model("llama"))
    assert held == [reference.num_parameters() // 2] * 2
    policy.run_batch(groups, DPO_LOSS, backward=True)
    policy.step(1e-2)
    loss = policy.run_batch(groups, DPO_LOSS, backward=False)["loss"]
    policy.export(tmp_path)
    assert loss < 0.6
    assert stock_dpo_loss(stock_model(tmp_path), reference, groups).item() == pytest.approx(loss, abs=1e-5)


def test_a_workers_input_error_arrives_as_itself(workers, tiny_model):
    with pytest.raises(InputError, match=r"^BertLMHeadModel is not supported"):
        load_policy(workers, tiny_model("bert"))


def test_any_other_error_names_the_worker_and_keeps_its_traceback(workers):
    with pytest.raises(
        RunError, match=r"(?s)^policy worker 1 failed:.*test_two_workers.py.*ValueError: invalid literal"
    ):
        in_workers(workers, lambda worker: worker.rank and int("a"))


def test_a_dead_worker_is_named(workers, tiny_model):
    """Last, since it ends the group."""
    policy = load_policy(workers, tiny_model("llama"))
    os.kill(in_workers(workers, lambda _: os.getpid())[1], signal.SIGKILL)
    with pytest.raises(RunError, match="policy worker 1 died"):
        policy.run_batch(random_pairs(4), DPO_LOSS, backward=True)
