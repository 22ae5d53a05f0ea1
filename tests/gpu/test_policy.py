"""The policy on a real device, through the in-process launcher."""

import pytest
import torch

from nemo_rl_lite.algorithms.dpo import run_dpo
from nemo_rl_lite.cluster.group import local_workers
from nemo_rl_lite.config.schema import ClusterConfig
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy, local_config
from tests.support.tiny import random_pairs


@pytest.fixture
def cluster(device):
    yield ClusterConfig(launcher="local", gpus_per_node=int(device == "cuda"))
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def group(cluster):
    with local_workers(cluster) as workers:
        yield workers


@pytest.mark.parametrize(("checkpointing", "compiled"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_reference_equals_policy(group, tiny_model, precision, checkpointing, compiled):
    assert_exact_first_step(
        load_policy(group, tiny_model("llama"), precision, checkpointing=checkpointing, compile=compiled)
    )


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "gpt2", "mixtral", "bamba"])
def test_families_are_exact_and_give_the_stock_gradients(group, tiny_model, family):
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16-mixed"))
    policy, pairs = load_policy(group, tiny_model(family)), random_pairs(6)
    model = drift(group.worker.policy.model)
    loss, gradients = stock_loss_and_gradients(tiny_model(family), pairs)
    assert policy.run_batch(pairs, DPO_LOSS, backward=True)["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor().cpu() for name, p in model.named_parameters()}, gradients)


def test_a_deterministic_run_repeats(cluster, tiny_model, tmp_path):
    policy = {"precision": "bfloat16-mixed", "deterministic": True}
    runs = [
        run_dpo(local_config(tiny_model("llama"), tmp_path / name, policy=policy, cluster=cluster)) for name in "ab"
    ]
    assert len({(run / "model/model.safetensors").read_bytes() for run in runs}) == 1
