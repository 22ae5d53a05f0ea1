"""Several simulated GPUs, each in its own process, with gloo in NCCL's place."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.utils.environment import SINGLE_NODE_ENV, environment
from nemo_rl_lite.workers.refit import RefitWorker
from tests.simulated_gpu.ledger import LEDGER
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.resuming import save
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs
from tests.support.workers import unload_all

LAYOUTS = {"data": {}, "context": {"context_parallel_size": 2}, "tensor": {"tensor_parallel_size": 2}}


class Rank(RefitWorker):
    def take_hazards(self):
        hazards = list(LEDGER.hazards)
        LEDGER.reset()
        return hazards

    def drift(self):
        drift(self.models["policy"].lm.model)

    def gradients(self):
        return {name: p.grad.full_tensor().cpu() for name, p in self.models["policy"].lm.model.named_parameters()}

    def allocated(self):
        return torch.cuda.memory_allocated()


RANK = Rank()


def _call(function, *arguments):
    return function(RANK, *arguments)


class Ranks(WorkerGroup):
    size, per_node, on_gpus = 2, 2, True

    def __init__(self, processes):
        self._processes = processes

    def member(self, rank):
        raise NotImplementedError("only engines are called one at a time")

    def start(self, call):
        pairs = zip(self._processes, call.args, strict=True)
        futures = [process.submit(_call, call.function, *args) for process, args in pairs]
        return lambda: [future.result(timeout=300) for future in futures]


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    with ExitStack() as stack, environment(SINGLE_NODE_ENV):
        spawn = multiprocessing.get_context("spawn")
        ranks = Ranks([stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(Ranks.size)])
        ranks.scatter(Rank.connect, range(2), ranks.size, f"file://{tmp_path_factory.mktemp('ranks')}/meet", "cuda")
        yield ranks


@pytest.fixture
def ranks(connected):
    yield connected
    connected.apply(unload_all)
    assert connected.call(Rank.take_hazards) == [[], []]


@pytest.mark.parametrize("mesh", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_exact_and_gives_the_stock_gradients(ranks, tiny_model, mesh):
    folder, pairs = tiny_model("llama"), random_pairs(6)
    assert_exact_first_step(load_policy(ranks, folder, "bfloat16-mixed", 64, checkpointing=True, mesh=mesh))
    policy = load_policy(ranks, folder, tokens=64, mesh=mesh)
    ranks.call(Rank.drift)
    loss, gradients = stock_loss_and_gradients(folder, pairs)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close(ranks.call(Rank.gradients)[0], gradients)


def test_experts_and_sequences_split_over_the_ranks(ranks, tiny_model):
    folder, pairs = tiny_model("qwen3 moe"), random_pairs(4)
    mesh = {"expert_parallel_size": 2, "tensor_parallel_size": 2, "sequence_parallel": True}
    assert_exact_first_step(load_policy(ranks, folder, "bfloat16-mixed", checkpointing=True, mesh=mesh))
    policy = load_policy(ranks, folder, mesh={"expert_parallel_size": 2})
    ranks.call(Rank.drift)
    policy.forward_backward(pairs, DPO_LOSS)
    assert_gradients_close(ranks.call(Rank.gradients)[0], stock_loss_and_gradients(folder, pairs)[1])


def test_sharded_fp8_is_exact(ranks, tiny_model):
    settings = {"checkpointing": True, "fp8_cfg": {"enabled": True}}
    assert_exact_first_step(load_policy(ranks, tiny_model("llama"), "bfloat16-mixed", 64, **settings))


@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_offloading_frees_the_gpus_and_changes_no_bit(ranks, tiny_model, tmp_path, layout):
    def train(name, offloads):
        policy = load_policy(ranks, tiny_model("biased llama"), "bfloat16", 64, mesh=LAYOUTS[layout])
        for step in range(2):
            if offloads:
                ranks.call(Rank.onload)
            policy.forward_backward(random_pairs(6, seed=step), DPO_LOSS)
            policy.step(1e-3)
            if offloads:
                resident = ranks.call(Rank.allocated)
                ranks.call(Rank.offload)
                assert max(ranks.call(Rank.allocated)) < 0.05 * min(resident)
        files = save(policy, tmp_path / name)
        policy.export(tmp_path / name / "model")
        return [file.read_bytes() for file in (*files, tmp_path / name / "model/model.safetensors")]

    expected = train("resident", offloads=False)
    assert train("offloaded", offloads=True) == expected
