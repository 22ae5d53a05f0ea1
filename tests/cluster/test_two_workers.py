"""Two real Ray actors over gloo."""

import pytest
import torch

from nemo_rl_lite.utils.compat.ray import apply_on
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.support.layouts import assert_stock_loss_and_gradients
from tests.support.oracle import stock_dpo_loss, stock_model
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, exactness_cases, load_policy
from tests.support.tiny import random_pairs
from tests.support.two_models import assert_own_logprobs


@exactness_cases()
def test_reference_equals_policy(workers, tiny_model, precision, checkpointing, compiled):
    workers.apply(lambda _: torch._dynamo.utils.counters.clear())
    policy = load_policy(workers, tiny_model("llama"), precision, checkpointing=checkpointing, compile=compiled)
    assert_exact_first_step(policy)
    assert workers.apply(lambda _: torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0) == [compiled] * 2


@pytest.mark.parametrize(
    ("family", "pairs", "tokens", "most"),
    [
        ("llama", 7, 4096, None),
        ("llama", 7, 90, None),
        ("llama", 7, 1, None),  # seven packs, so a rank runs filler
        ("llama", 7, 4096, 3),
        ("llama", 1, 4096, None),  # a rank has no example at all
        ("gpt2", 3, 1, None),
        ("mixtral", 3, 1, None),
        ("bamba", 3, 4096, None),
        ("bloom", 3, 4096, None),  # one sequence at a time
    ],
)
def test_every_split_gives_the_stock_gradients(workers, tiny_model, family, pairs, tokens, most):
    settings = {"tokens": tokens, "train_micro_batch_size": most}
    dtype = torch.float64 if family == "llama" else torch.float32
    assert_stock_loss_and_gradients(workers, tiny_model(family), pairs, dtype, **settings)


@pytest.mark.parametrize("trained", [1, 4])
def test_groups_without_a_gradient_count_only_in_the_loss(workers, tiny_model, trained):
    def loss_and_gradient(batch, without_gradient):
        policy = load_policy(workers, tiny_model("llama"), tokens=90)
        loss = policy.forward_backward(batch, DPO_LOSS, without_gradient=without_gradient).metrics["loss"]
        return loss, policy.step(1e-3).grad_norm * len(batch)

    groups = random_pairs(7)
    expected = loss_and_gradient(groups[:trained], ())  # every pair's first loss is log 2
    assert loss_and_gradient(groups, range(trained, 7)) == pytest.approx(expected, rel=1e-5)


def test_adapters_are_gathered_and_merged(workers, tiny_model, tmp_path):
    groups, policy = random_pairs(5), load_policy(workers, tiny_model("gpt2"), lora={"enabled": True, "dim": 3})
    policy.forward_backward(groups, DPO_LOSS)
    policy.step(1e-3)
    loss = policy.evaluate(groups, DPO_LOSS)["loss"]
    policy.export(tmp_path)
    assert (
        0.69
        > loss
        == pytest.approx(
            stock_dpo_loss(stock_model(tmp_path), stock_model(tiny_model("gpt2")), groups).item(), abs=1e-5
        )
    )


def test_weights_are_sharded_and_the_export_is_the_trained_model(workers, tiny_model, tmp_path):
    groups, policy = random_pairs(5), load_policy(workers, tiny_model("llama"))
    held = workers.apply(lambda w: sum(p.to_local().numel() for p in w.models["policy"].lm.parameters()))
    reference = stock_model(tiny_model("llama"))
    assert held == [reference.num_parameters() // 2] * 2
    policy.forward_backward(groups, DPO_LOSS)
    policy.step(1e-2)
    loss = policy.evaluate(groups, DPO_LOSS)["loss"]
    policy.export(tmp_path)
    assert loss < 0.6
    assert stock_dpo_loss(stock_model(tmp_path), reference, groups).item() == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("settings", [{"lora": {"enabled": True}}, {"reference": "offloaded"}], ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_lora_and_an_offloaded_reference_are_exact(workers, tiny_model, precision, settings):
    assert_exact_first_step(
        load_policy(workers, tiny_model("llama"), precision, grad_reduce_dtype="bfloat16", **settings)
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_logprobs_computed_ahead_are_those_of_the_step(workers, tiny_model, precision):
    groups, policy = random_pairs(7), load_policy(workers, tiny_model("llama"), precision, tokens=60, reference=None)
    for n, sides in enumerate(policy.forward(groups)):
        groups[n] = groups[n].with_values("reference_logprobs", [side.logprobs.tolist() for side in sides])
    assert policy.forward_backward(groups, DPO_LOSS).metrics["ref_logprob_max_abs_diff"] == 0


def test_a_workers_input_error_arrives_as_itself(workers, tiny_model):
    with pytest.raises(InputError, match=r"^BertLMHeadModel is not supported"):
        load_policy(workers, tiny_model("bert"))


def test_any_other_error_names_the_worker_and_keeps_its_traceback(workers):
    with pytest.raises(
        RunError, match=r"(?s)^policy worker 1 failed:.*test_two_workers.py.*ValueError: invalid literal"
    ):
        workers.apply(lambda worker: worker.rank and int("a"))


def test_no_call_queues_behind_ranks_that_wait_for_a_failed_one(workers, monkeypatch):
    with pytest.raises(RunError, match="policy worker 1 failed"):
        workers.apply(lambda worker: int("a") if worker.rank else torch.distributed.barrier())
    try:
        with monkeypatch.context() as patches:
            patches.setattr("nemo_rl_lite.cluster.ray.group._STRAGGLER_SECONDS", 1)
            with pytest.raises(RunError, match="still wait for the one that failed"):
                workers.apply(lambda worker: None)
    finally:
        apply_on(workers.actors[1], lambda _: torch.distributed.barrier())
    assert workers.apply(lambda worker: worker.rank) == [0, 1]


def test_two_models_of_different_sizes_give_their_own_logprobs(workers, tiny_model):
    assert_own_logprobs(workers, tiny_model)


def test_two_models_may_differ_in_their_parallelism(workers, tiny_model):
    assert_own_logprobs(workers, tiny_model, mesh={"context_parallel_size": 2})
