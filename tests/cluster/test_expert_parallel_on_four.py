"""Expert parallelism beside the other kinds, and its checkpoints and exports."""

import pytest
import torch

from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.config.schema import ClusterConfig
from tests.support.experts import expert_mesh, with_idle_experts
from tests.support.layouts import assert_stock_loss_and_gradients
from tests.support.oracle import stock_dpo_loss, stock_model
from tests.support.resuming import save
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

pytestmark = pytest.mark.long


@pytest.fixture
def workers(four_workers):
    return four_workers


@pytest.mark.parametrize("sizes", [expert_mesh(2), expert_mesh(4, tp=2, cp=2, sequence_parallel=True)], ids=str)
def test_experts_give_the_stock_gradients_and_an_exact_reference(workers, tiny_model, sizes):
    assert_stock_loss_and_gradients(workers, tiny_model("qwen3 moe"), mesh=sizes, tokens=90)
    assert_exact_first_step(load_policy(workers, tiny_model("qwen3 moe"), "bfloat16-mixed", mesh=sizes))


def test_two_of_four_workers_get_no_token(workers, tiny_model, tmp_path):
    folder = with_idle_experts(tiny_model("gpt_oss"), tmp_path / "idle")
    assert_stock_loss_and_gradients(workers, folder, mesh=expert_mesh(4))


def test_a_rank_with_fewer_experts_than_fsdp_has_ranks(workers, tiny_model, tmp_path):
    config = stock_model(tiny_model("qwen3 moe")).config
    config.num_experts, config.num_experts_per_tok = 2, 1
    torch.manual_seed(0)
    type(stock_model(tiny_model("qwen3 moe")))(config).save_pretrained(tmp_path)
    assert_stock_loss_and_gradients(workers, str(tmp_path), mesh=expert_mesh(2, tp=2))


@pytest.mark.parametrize("lora", [{}, {"enabled": True, "dim": 3, "target_experts": True}], ids=["full", "lora"])
def test_experts_resume_in_any_layout_and_export(workers, tiny_model, tmp_path, lora):
    def take_step(policy):
        return policy.forward_backward(groups, DPO_LOSS).metrics["loss"], policy.step(3e-3).grad_norm

    def resumed(group, **sizes):
        policy = load_policy(group, folder, lora=lora, mesh=sizes)
        policy.restore(files)
        return [take_step(policy), take_step(policy)]

    folder, groups = tiny_model("qwen3 moe"), random_pairs(5)
    policy = load_policy(workers, folder, lora=lora, mesh=expert_mesh(2, tp=2))
    take_step(policy)
    files = save(policy, tmp_path / "saved")
    policy.export(tmp_path / "model")
    unbroken = [take_step(policy), take_step(policy)]
    exported = stock_dpo_loss(stock_model(tmp_path / "model"), stock_model(folder), groups)
    assert exported.item() == pytest.approx(unbroken[0][0], abs=1e-5)
    assert resumed(workers, **expert_mesh(2, tp=2)) == unbroken
    with local_workers(ClusterConfig(launcher="local", gpus_per_node=0)) as one:
        torch.testing.assert_close(resumed(one), unbroken, rtol=1e-3, atol=1e-5)
