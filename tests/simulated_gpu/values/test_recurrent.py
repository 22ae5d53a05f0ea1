"""A hybrid model's micro-batch on the simulated GPU."""

import pytest
import torch

from nemo_rl_lite.batch import build_pack
from nemo_rl_lite.ops.recurrence.tree import Tree
from tests.support.runs import DPO_LOSS, load_policy
from tests.support.tiny import nested_pairs


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron h"])
def test_the_host_waits_only_to_read_the_metrics(gpu_group, tiny_model, ledger, family):
    policy = load_policy(gpu_group, tiny_model(family), "bfloat16", tokens=1000, checkpointing=True)
    ledger.reset()
    policy.forward_backward(nested_pairs(), DPO_LOSS)
    assert {wait.partition(":")[0] for wait in ledger.waits} == {"_as_floats"}


def test_flas_indices_are_made_without_a_wait(ledger):
    schedule = Tree(build_pack(nested_pairs()).segments, torch.device("cuda:0")).varlen
    assert all(batch.cu_seqlens.is_cuda and batch.chunk_indices.is_cuda for batch in schedule.batches)
    assert not ledger.waits
