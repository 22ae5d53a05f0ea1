"""Checks that hold in every layout of the workers."""

from contextlib import contextmanager

import pytest
import torch

from nemo_rl_lite.cluster.launch import start_cluster
from nemo_rl_lite.config.schema import ClusterConfig
from tests.support.oracle import assert_gradients_close, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs


@contextmanager
def cpu_workers(count):
    with start_cluster(ClusterConfig(gpus_per_node=0, cpu_workers_per_node=count)) as cluster:
        yield cluster.workers


def mesh(tp=1, cp=1):
    return {"tensor_parallel_size": tp, "context_parallel_size": cp}


def whole_gradients(workers):
    return workers.apply(
        lambda w: {
            n: p.grad.full_tensor() for n, p in w.models["policy"].lm.model.named_parameters() if p.grad is not None
        }
    )[0]


def assert_stock_loss_and_gradients(workers, folder, pairs=7, dtype=torch.float32, **settings):
    groups, policy = random_pairs(pairs), load_policy(workers, folder, **settings)
    workers.apply(lambda w: [p.detach().mul_(1.05) is None for p in w.models["policy"].lm.parameters()])
    metrics = policy.forward_backward(groups, DPO_LOSS).metrics
    loss, want = stock_loss_and_gradients(folder, groups, dtype)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["num_valid_samples"] == pairs
    assert_gradients_close(whole_gradients(workers), want)
    norm = torch.cat([gradient.flatten() for gradient in want.values()]).norm().item()
    assert policy.step(0.0).grad_norm == pytest.approx(norm, rel=1e-4)


def check_layout(workers, folder, sizes):
    assert_stock_loss_and_gradients(workers, folder, dtype=torch.float64, mesh=sizes, tokens=90)
    for fp8 in (False, True):
        assert_exact_first_step(load_policy(workers, folder, "bfloat16-mixed", mesh=sizes, fp8_cfg={"enabled": fp8}))
