"""Several simulated GPUs, each in its own process, with gloo in NCCL's place."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from nemo_rl_lite.cluster.group import SINGLE_NODE_ENV, WorkerGroup, environment
from nemo_rl_lite.workers.refit import RefitWorker
from tests.simulated_gpu.ledger import LEDGER
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.resuming import save
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

LAYOUTS = {"data": {}, "context": {"context_parallel_size": 2}, "tensor": {"tensor_parallel_size": 2}}


class Rank(RefitWorker):
    def take_hazards(self):
        hazards = list(LEDGER.hazards)
        LEDGER.reset()
        return hazards

    def drift(self):
        drift(self.policy.model)

    def gradients(self):
        return {name: p.grad.full_tensor().cpu() for name, p in self.policy.model.named_parameters()}

    def allocated(self):
        return torch.cuda.memory_allocated()


RANK = Rank()


def _call(method, *arguments):
    return getattr(RANK, method)(*arguments)


class Ranks(WorkerGroup):
    size, per_node, on_gpus = 2, 2, True

    def __init__(self, processes):
        self._processes = processes

    def submit(self, method, *arguments, each=None):
        own = [[one] for one in each] if each else [[]] * self.size
        calls = [p.submit(_call, method, *first, *arguments) for p, first in zip(self._processes, own, strict=True)]
        return lambda: [call.result(timeout=300) for call in calls]


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    with ExitStack() as stack, environment(SINGLE_NODE_ENV):
        spawn = multiprocessing.get_context("spawn")
        ranks = Ranks([stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(Ranks.size)])
        ranks.call("connect", ranks.size, f"file://{tmp_path_factory.mktemp('ranks')}/meet", "cuda", each=range(2))
        yield ranks


@pytest.fixture
def ranks(connected):
    yield connected
    connected.call("unload")
    assert connected.call("take_hazards") == [[], []]


@pytest.mark.parametrize("mesh", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_exact_and_gives_the_stock_gradients(ranks, tiny_model, mesh):
    folder, pairs = tiny_model("llama"), random_pairs(6)
    assert_exact_first_step(load_policy(ranks, folder, "bfloat16-mixed", 64, checkpointing=True, mesh=mesh))
    policy = load_policy(ranks, folder, tokens=64, mesh=mesh)
    ranks.call("drift")
    loss, gradients = stock_loss_and_gradients(folder, pairs)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close(ranks.call("gradients")[0], gradients)


def test_sharded_fp8_is_exact(ranks, tiny_model):
    settings = {"checkpointing": True, "fp8_cfg": {"enabled": True}}
    assert_exact_first_step(load_policy(ranks, tiny_model("llama"), "bfloat16-mixed", 64, **settings))


@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_offloading_frees_the_gpus_and_changes_no_bit(ranks, tiny_model, tmp_path, layout):
    def train(name, offloads):
        policy = load_policy(ranks, tiny_model("biased llama"), "bfloat16", 64, mesh=LAYOUTS[layout])
        for step in range(2):
            if offloads:
                ranks.call("onload")
            policy.forward_backward(random_pairs(6, seed=step), DPO_LOSS)
            policy.step(1e-3)
            if offloads:
                resident = ranks.call("allocated")
                ranks.call("offload")
                assert max(ranks.call("allocated")) < 0.05 * min(resident)
        files = save(policy, tmp_path / name)
        policy.export(tmp_path / name / "model")
        return [file.read_bytes() for file in (*files, tmp_path / name / "model/model.safetensors")]

    expected = train("resident", offloads=False)
    ranks.call("unload")
    assert train("offloaded", offloads=True) == expected
