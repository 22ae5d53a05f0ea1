"""Each pairing of data, context and tensor parallelism, FP8's amax collective, and checkpoints across layouts."""

import pytest
import torch

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from tests.support.layouts import assert_stock_loss_and_gradients, check_layout, mesh
from tests.support.marks import slow
from tests.support.resuming import save
from tests.support.runs import DPO_LOSS, load_policy
from tests.support.tiny import random_pairs

pytestmark = pytest.mark.long

PAIRINGS = {"dp x tp": mesh(tp=2), "dp x cp": mesh(cp=2), "cp x tp": mesh(tp=2, cp=2)}


@pytest.fixture
def workers(four_workers):
    return four_workers


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_each_pairing_gives_the_stock_gradients_and_an_exact_reference(workers, tiny_model, pairing):
    check_layout(workers, tiny_model("llama"), PAIRINGS[pairing])


def test_uneven_shards_and_a_replica_with_no_rows(workers, tiny_model):
    """Each tensor-parallel rank has 25 of the MLP's features, for two ranks to shard."""
    assert_stock_loss_and_gradients(workers, tiny_model("biased llama"), pairs=1, mesh=mesh(tp=2))


def load_fp8(workers, tiny_model, tp_only, sizes=PAIRINGS["dp x tp"]):
    fp8 = {"enabled": True, "tp_only_amax_red": tp_only, "amax_history_len": 3}
    return load_policy(workers, tiny_model("biased llama"), "bfloat16", mesh=sizes, fp8_cfg=fp8)


def take_steps(policy, *seeds):
    return [
        policy.forward_backward(random_pairs(5, seed), DPO_LOSS).metrics | policy.step(1e-2).metrics for seed in seeds
    ]


def scaling(workers, table):
    return workers.apply(lambda worker: getattr(worker.models["policy"].fp8.scaling, table))


def weights(workers):
    return workers.apply(
        lambda w: torch.cat([p.detach().full_tensor().float().flatten() for p in w.models["policy"].lm.parameters()])
    )[0]


def watch_maxima(worker):
    """At the dispatcher, below all of our own code."""
    import torch.distributed as dist
    from torch.utils._python_dispatch import TorchDispatchMode

    class Maxima(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ == "allreduce_" and args[2].op() == dist.ReduceOp.MAX.value:
                group = dist.ProcessGroup.unbox(args[1])
                worker.maxima.append((dist.get_process_group_ranks(group), args[0][0].numel()))
            return func(*args, **(kwargs or {}))

    worker.maxima, worker.mode = [], Maxima().__enter__()


@pytest.mark.parametrize(
    ("pairing", "tp_only", "groups"),
    [
        ("dp x tp", True, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("dp x cp", True, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("cp x tp", True, [[0, 1, 2, 3]] * 4),
        ("dp x tp", False, [[0, 1, 2, 3]] * 4),
    ],
)
def test_all_amaxes_travel_in_one_collective_over_the_right_ranks(workers, tiny_model, pairing, tp_only, groups):
    policy = load_fp8(workers, tiny_model, tp_only, PAIRINGS[pairing])
    workers.apply(watch_maxima)
    take_steps(policy, 0)
    seen = workers.apply(lambda worker: worker.mode.__exit__(None, None, None) or worker.maxima)
    assert seen == [[(group, 14 * 3)] for group in groups]
    scales = scaling(workers, "scales")
    assert [[rank for rank in range(4) if torch.equal(scales[rank], own)] for own in scales] == groups


def test_a_replica_with_only_filler_records_no_amax(workers, tiny_model):
    policy = load_fp8(workers, tiny_model, tp_only=True)
    policy.forward_backward(random_pairs(1), sft_loss)
    policy.step(0.0)
    assert [bool(history.any()) for history in scaling(workers, "history")] == [True, True, False, False]


@pytest.mark.parametrize("tp_only", [True, False])
def test_fp8_resumes_to_the_bit_and_from_the_other_mode(workers, tiny_model, tmp_path, tp_only):
    take_steps(policy := load_fp8(workers, tiny_model, tp_only), 0, 1)
    files, histories = save(policy, tmp_path / "saved"), scaling(workers, "history")
    assert torch.equal(histories[0], histories[2]) != tp_only
    metrics, unbroken = take_steps(policy, 2, 3), weights(workers)

    (policy := load_fp8(workers, tiny_model, tp_only)).restore(files)
    assert take_steps(policy, 2, 3) == metrics
    assert torch.equal(weights(workers), unbroken)

    # In the other mode, and with another number of replicas, every rank gets the maximum.
    for arguments in ((not tp_only,), (True, mesh()), (True, PAIRINGS["cp x tp"])):
        (policy := load_fp8(workers, tiny_model, *arguments)).restore(files)
        assert all(torch.equal(history, torch.stack(histories).amax(0)) for history in scaling(workers, "history"))
        assert take_steps(policy, 2)[0]["grad_norm"] == pytest.approx(metrics[0]["grad_norm"], rel=0.25)


@pytest.mark.parametrize("tp_only", [True, slow(False)])
def test_fp8_resumes_from_a_checkpoint_without_it(workers, tiny_model, tmp_path, tp_only):
    take_steps(policy := load_policy(workers, tiny_model("biased llama"), "bfloat16"), 0)
    files, saved, (wide,) = save(policy, tmp_path / "saved"), weights(workers), take_steps(policy, 1)
    (policy := load_fp8(workers, tiny_model, tp_only)).restore(files)
    assert torch.equal(weights(workers), saved)
    (narrow,) = take_steps(policy, 1)
    assert narrow["grad_norm"] == pytest.approx(wide["grad_norm"], rel=0.25)
    assert max(narrow[f"fp8_saturation/{role}"] for role in ("input", "weight", "gradient")) == 0
