"""Tensor, sequence and context parallelism, each alone on two workers."""

import pytest
import torch

from nemo_rl_lite.batch import Group, build_pack
from nemo_rl_lite.config.schema import DTensorConfig
from nemo_rl_lite.loss import LossOutput
from nemo_rl_lite.model.heads import LogprobHead, ScalarHead
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.ops.divergence import Divergence
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.parallel.dims import check_sizes
from nemo_rl_lite.utils.errors import InputError
from tests.model.sweep_architectures import save_small_model
from tests.support.layouts import assert_stock_loss_and_gradients, mesh, whole_gradients
from tests.support.marks import slow
from tests.support.oracle import assert_gradients_close, stock_dpo_loss, stock_model
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.teachers import (
    assert_its_own_teacher_teaches_nothing,
    assert_plain_distillation,
    assert_plain_reward_model,
)
from tests.support.tiny import VOCABULARY, random_pairs

TP, CP = mesh(tp=2), mesh(cp=2)
SP = TP | {"sequence_parallel": True}
BOTH = pytest.mark.parametrize("sizes", [TP, CP], ids=["tp", "cp"])


@BOTH
@pytest.mark.parametrize(
    "family",
    ["llama", "biased llama", "gemma2", "olmo2", "phi", *map(slow, ["qwen3", "mistral", "mixtral", "granite"])],
)
def test_families_give_the_stock_gradients(workers, tiny_model, family, sizes):
    dtype = torch.float64 if family == "llama" else torch.float32
    assert_stock_loss_and_gradients(workers, tiny_model(family), dtype=dtype, mesh=sizes, tokens=90)


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", TP, {"pairs": 1}),  # fewer scored tokens than the ranks could share
        ("llama", CP, {"pairs": 1}),
        ("llama", TP, {"checkpointing": True}),
        ("llama", CP, {"checkpointing": True, "tokens": 1}),
        ("llama", TP | {"cpu_offload": True}, {}),
        ("llama", SP, {"pairs": 1}),
        ("biased llama", SP, {"checkpointing": True}),
        ("gemma3", SP, {}),  # norms after its blocks
        ("phi3", SP, {}),  # fused projections
        ("qwen3 moe", SP, {}),
        ("wide llama", CP, {}),  # one key head for both ranks
        ("gpt2", CP, {}),
        ("longrope", TP, {}),  # fused projections, one sequence at a time
    ],
    ids=str,
)
def test_corners_give_the_stock_gradients(workers, tiny_model, family, sizes, settings):
    assert_stock_loss_and_gradients(workers, tiny_model(family), mesh=sizes, **settings)


@BOTH
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        *((precision, {}) for precision in PRECISIONS),
        pytest.param("bfloat16-mixed", {"checkpointing": True, "compile": True}, marks=pytest.mark.slow),
        ("bfloat16", {"lora": {"enabled": True}}),
        ("bfloat16-mixed", {"fp8_cfg": {"enabled": True}}),
    ],
    ids=str,
)
def test_reference_equals_policy(workers, tiny_model, sizes, precision, settings):
    assert_exact_first_step(load_policy(workers, tiny_model("llama"), precision, mesh=sizes, **settings))


@pytest.mark.parametrize("fp8", [False, True])
def test_reference_equals_policy_with_sequence_parallelism(workers, tiny_model, fp8):
    assert_exact_first_step(load_policy(workers, tiny_model("llama"), "bfloat16", mesh=SP, fp8_cfg={"enabled": fp8}))


def test_sequence_parallelism_halves_what_lies_between_the_blocks(workers, tiny_model):
    def watch(worker):
        worker.seen = []
        layer = worker.models["policy"].lm.model.model.layers[1]
        for module in (layer.input_layernorm, layer.mlp.up_proj):
            module.register_forward_hook(lambda _, __, output: worker.seen.append(output.shape[1]))

    policy = load_policy(workers, tiny_model("llama"), mesh=SP)
    workers.apply(watch)
    policy.forward([Group([5, 6, 7, 8], [[9, 10, 11, 12]])])
    assert workers.apply(lambda worker: worker.seen) == [[4, 8]] * 2


def heads_on(workers, folder, sizes, sampling):
    def loss(batch):
        return LossOutput(
            (batch.scores.logprobs + 2 * batch.scores.filtered + batch.scores.entropy).sum() / batch.totals.tokens
        )

    groups, policy = random_pairs(4), load_policy(workers, folder, mesh=sizes, reference=None)
    heads = LogprobHead(sampling, with_entropy=True), ScalarHead(torch.linspace(-1, 1, 32))
    outputs = [[[tuple(own) for own in group] for group in policy.forward(groups, head)] for head in heads]
    policy.train_with(heads[0])
    policy.forward_backward(groups, loss, sampling)
    return outputs, whole_gradients(workers)


@pytest.mark.parametrize(
    ("family", "sampling"),
    [("phi", Sampling(0.7, top_p=0.6)), ("gemma2", Sampling(top_k=1)), ("llama", Sampling(1.3, 0.9, 300))],
    ids=str,
)
def test_a_head_split_by_vocabulary_gives_what_a_whole_one_does(workers, tiny_model, family, sampling):
    (want, want_gradients), (got, gradients) = (heads_on(workers, tiny_model(family), s, sampling) for s in ({}, TP))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert_gradients_close(gradients, want_gradients)

    def rows_in_forward(worker):
        lm, rows = worker.models["policy"].lm, []
        with lm.model.get_output_embeddings().register_forward_pre_hook(lambda head, _: rows.append(len(head.weight))):
            worker.forward([build_pack(random_pairs(1))], "policy", LogprobHead(), None)
        return rows

    assert workers.apply(rows_in_forward) == [[VOCABULARY // 2]] * 2


def test_a_vocabulary_that_does_not_divide_stays_whole_and_start_up_says_so(workers, tiny_model, tmp_path, capsys):
    model = stock_model(tiny_model("llama"))
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_stock_loss_and_gradients(workers, str(tmp_path), mesh=TP)
    assert "since 2 does not divide its 385 tokens" in capsys.readouterr().out


def test_the_work_really_is_split(workers, tiny_model):
    def watch(worker):
        worker.seen = []
        linear = worker.models["policy"].lm.model.model.layers[0].mlp.up_proj
        linear.register_forward_hook(lambda _, __, output: worker.seen.append(tuple(output.shape[1:])))

    def shapes(sizes):
        policy = load_policy(workers, tiny_model("llama"), mesh=sizes, tokens=4096)
        workers.apply(watch)
        policy.forward(random_pairs(3))
        return workers.apply(lambda worker: worker.seen[0])

    (rows, width), other = shapes(TP)
    assert (rows, width) == other == (rows, 48 // 2)
    assert shapes(CP) == [((rows + 1) // 2, 48)] * 2


@pytest.mark.parametrize("family", ["biased llama", "olmo2"])
def test_adapters_train_as_they_do_unsplit(workers, tiny_model, family):
    def second_gradients(sizes):
        policy = load_policy(workers, tiny_model(family), mesh=sizes, lora={"enabled": True, "dim": 3})
        policy.forward_backward(random_pairs(5), DPO_LOSS)
        policy.step(1e-2)
        policy.forward_backward(random_pairs(5), DPO_LOSS)
        return whole_gradients(workers)

    assert_gradients_close(second_gradients(TP), second_gradients(mesh()), tolerance=1e-3)


@BOTH
@pytest.mark.parametrize("lora", [{}, {"enabled": True}], ids=["full", "lora"])
def test_the_export_is_the_trained_model(workers, tiny_model, tmp_path, sizes, lora):
    folder, groups = tiny_model("biased llama"), random_pairs(5)
    policy = load_policy(workers, folder, mesh=sizes, lora=lora)
    policy.forward_backward(groups, DPO_LOSS)
    policy.step(1e-3)
    loss = policy.evaluate(groups, DPO_LOSS)["loss"]
    policy.export(tmp_path)
    assert loss < 0.68
    assert stock_dpo_loss(stock_model(tmp_path), stock_model(folder), groups).item() == pytest.approx(loss, abs=1e-5)


def test_start_up_says_what_is_split(workers, tiny_model, capsys):
    load_policy(workers, tiny_model("mixtral"), mesh=TP)
    said = capsys.readouterr().out
    assert "8 linears split\n" in said
    assert "Experts: 4 in each of 2 layer(s), all on each worker" in said
    assert "Head: split by vocabulary" in said


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_split_that_changes_the_logprobs_is_refused(workers, tiny_model, precision):
    def drop_the_sum(worker):
        from nemo_rl_lite.parallel import tensor as tensor_parallel

        worker.right, tensor_parallel.all_reduce_sum = tensor_parallel.all_reduce_sum, lambda y, mesh: y

    def mend(worker):
        from nemo_rl_lite.parallel import tensor as tensor_parallel

        tensor_parallel.all_reduce_sum = worker.right

    workers.apply(drop_the_sum)
    try:
        with pytest.raises(InputError, match="cannot run as 1 data x 1 context x 2 tensor parallel: its logprobs"):
            load_policy(workers, tiny_model("llama"), precision, mesh=TP)
    finally:
        workers.apply(mend)


def test_a_model_that_cannot_share_a_pack_has_no_context_parallelism(workers, tiny_model):
    with pytest.raises(InputError, match=r"context_parallel_size must be 1 for this model.*attention interface"):
        load_policy(workers, tiny_model("bloom"), mesh=CP)


def test_a_mask_rule_that_reads_only_a_ranks_own_rows_is_refused_at_start_up(workers, tmp_path):
    save_small_model("gemma4_unified", tmp_path)
    with pytest.raises(InputError, match="cannot run as 1 data x 2 context x 1 tensor parallel"):
        load_policy(workers, str(tmp_path), mesh=CP)


@pytest.mark.parametrize(
    ("family", "sizes", "count", "problem", "fitting"),
    [
        ("llama", mesh(tp=2), 3, "2 does not divide 3 worker", "1 x 1"),
        ("llama", mesh(tp=4), 4, "4 does not divide 2 key-value heads", "1 x 1, 1 x 2, 1 x 4, 2 x 1, 2 x 2"),
        ("llama", mesh(cp=3), 6, "3 does not divide 4 attention heads", "1 x 1, 1 x 2, 2 x 1"),
        ("gpt2", mesh(tp=2), 2, "no tensor-parallel plan for gpt2", "1 x 1, 1 x 2"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_would(
    tiny_model, family, sizes, count, problem, fitting
):
    with pytest.raises(InputError, match=f"{problem}.*: {fitting}$"):
        check_sizes(DTensorConfig(**sizes), load_model_config(tiny_model(family)), count)


def test_only_the_first_rank_reads_the_weights(workers, tiny_model):
    def count_reads(worker):
        from nemo_rl_lite.model import loading

        worker.reads, find = [], loading.weight_paths
        loading.weight_paths = lambda name, *others: worker.reads.append(name) or find(name, *others)

    workers.apply(count_reads)
    load_policy(workers, tiny_model("llama"))
    assert workers.apply(lambda worker: len(worker.reads)) == [1, 0]


@pytest.mark.parametrize(
    ("sizes", "teacher"), [({}, "wide llama"), (CP, "phi"), (SP, "wordy llama")], ids=["dp", "cp", "sp"]
)
def test_distillation_and_a_reward_model_are_split_too(workers, tiny_model, tmp_path, sizes, teacher):
    folder, divergence = tiny_model("llama"), Divergence(0.3, top_k=200)
    assert_plain_distillation(workers, folder, tiny_model(teacher), divergence, mesh=sizes)
    assert_its_own_teacher_teaches_nothing(workers, folder, divergence, "bfloat16-mixed", mesh=sizes)
    assert_plain_reward_model(workers, folder, tmp_path, **sizes)
