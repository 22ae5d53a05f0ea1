"""Expert parallelism on two workers."""

import pytest

from nemo_rl_lite.utils.errors import InputError
from tests.support.experts import (
    assert_routes_are_replayed,
    assert_stock_auxiliary_loss,
    expert_mesh,
    with_idle_experts,
)
from tests.support.layouts import assert_stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

EP = expert_mesh(2)


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("qwen3 moe", EP, {"tokens": 90}),
        ("mixtral", EP | {"cpu_offload": True}, {"pairs": 1}),  # one worker has only filler
        ("qwen3 moe", expert_mesh(2, tp=2, sequence_parallel=True), {"checkpointing": True}),
        ("qwen3.5 moe", EP, {}),  # a shared expert
    ],
    ids=str,
)
def test_it_gives_the_stock_gradients(workers, tiny_model, family, sizes, settings):
    assert_stock_loss_and_gradients(workers, tiny_model(family), mesh=sizes, **settings)


def test_a_worker_whose_experts_get_no_token_keeps_in_step(workers, tiny_model, tmp_path):
    folder = with_idle_experts(tiny_model("gpt_oss"), tmp_path / "idle")
    assert_stock_loss_and_gradients(workers, folder, mesh=EP)
    assert_exact_first_step(load_policy(workers, folder, "bfloat16", mesh=EP))


@pytest.mark.parametrize(
    "settings",
    [
        *({"precision": precision} for precision in PRECISIONS[:2]),
        pytest.param({"precision": "bfloat16-mixed", "compile": True, "checkpointing": True}, marks=pytest.mark.slow),
        pytest.param({"precision": "bfloat16-mixed", "fp8_cfg": {"enabled": True}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_reference_equals_policy(workers, tiny_model, settings):
    assert_exact_first_step(load_policy(workers, tiny_model("qwen3 moe"), mesh=EP, **settings))


def test_each_worker_computes_with_its_own_experts_and_recomputes_as_many_layers(workers, tiny_model, capsys):
    def watch(worker):
        lm, worker.seen = worker.models["policy"].lm, []
        lm.layers_to_recompute = lambda tokens: worker.rank  # as if one had a longer pack
        experts = lm.model.model.layers[0].mlp.experts
        experts.register_forward_pre_hook(lambda module, _: worker.seen.append(tuple(module.down_proj.shape)))

    policy = load_policy(workers, tiny_model("qwen3 moe"), mesh=EP, checkpointing=True, tokens=4096)
    workers.apply(watch)
    policy.forward_backward(random_pairs(3), DPO_LOSS)
    assert workers.apply(lambda worker: worker.seen) == [[(2, 32, 16)] * 2] * 2
    assert "4 in each of 2 layer(s), 2 on each of 2 workers" in capsys.readouterr().out


def test_tokens_that_reach_the_wrong_experts_stop_the_start_up(workers, tiny_model):
    def misroute(worker):
        from nemo_rl_lite.parallel import expert

        worker.right = expert.Grouping
        expert.Grouping = lambda groups: worker.right(-groups)

    def mend(worker):
        from nemo_rl_lite.parallel import expert

        expert.Grouping = worker.right

    workers.apply(misroute)
    try:
        with pytest.raises(InputError, match="2-way expert parallel: its logprobs differ"):
            load_policy(workers, tiny_model("qwen3 moe"), mesh=EP)
    finally:
        workers.apply(mend)


@pytest.mark.parametrize("sizes", [expert_mesh(2, cp=2), expert_mesh(2, tp=2)], ids=["cp", "tp"])
def test_the_auxiliary_loss_and_replay_hold_in_a_split_pack(workers, tiny_model, sizes):
    folder = tiny_model("qwen3 moe")
    assert_stock_auxiliary_loss(workers, folder, mesh=sizes, checkpointing=True)
    got, want = assert_routes_are_replayed(workers, folder, mesh=sizes, router_aux_loss_coef=1e-12)
    assert got == want
