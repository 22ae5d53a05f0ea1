"""Every family gives the stock model's loss and gradients, or is refused by name."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaModel

from nemo_rl_lite.batch import Group, build_pack
from nemo_rl_lite.model.pretrained import load_model
from nemo_rl_lite.model.probe import build_logprob_model
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.utils.errors import InputError
from tests.support.oracle import assert_gradients_close, drift, stock_logprobs, stock_loss_and_gradients, stock_model
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import FAMILIES, VOCABULARY, random_pairs

UNPACKED = {
    "recurrent_gemma": "one sequence at a time",
    "bloom": "attention interface",
    "longrope": "RoPE changes with the length",
}
SUPPORTED = [family for family in FAMILIES if family != "bert"]


@pytest.mark.parametrize("family", SUPPORTED)
def test_loss_and_gradients_are_the_stock_models(local_group, tiny_model, capsys, family):
    groups, policy = random_pairs(6), load_policy(local_group, tiny_model(family))
    model = drift(local_group.worker.models["policy"].lm.model)
    loss = policy.forward_backward(groups, DPO_LOSS).metrics["loss"]
    expected_loss, expected = stock_loss_and_gradients(tiny_model(family), groups)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
    assert UNPACKED.get(family, "each prompt stored once") in capsys.readouterr().out


def test_length_dependent_rope_packs_while_no_sequence_can_reach_the_switch(tiny_model):
    assert build_logprob_model(load_model(tiny_model("longrope")), max_length=24)[0].shares_prompts


def test_a_model_that_is_not_causal_is_refused_by_name(tiny_model):
    with pytest.raises(InputError, match=r"BertLMHeadModel is not supported: .*not causal"):
        build_logprob_model(load_model(tiny_model("bert")), 64)


def test_a_model_that_cannot_compute_in_bf16_is_refused_with_the_precision_that_works(local_group, tiny_model):
    with pytest.raises(InputError, match=r"^XGLMForCausalLM cannot compute in bf16: .*precision=float32$"):
        load_policy(local_group, tiny_model("xglm"), "bfloat16-mixed")
    assert_exact_first_step(load_policy(local_group, tiny_model("xglm"), "float32"))


def test_another_failure_in_bf16_is_not_blamed_on_the_precision(local_group, tiny_model, monkeypatch):
    def failing(self, **kwargs):
        raise RuntimeError("out of memory")

    policy = load_policy(local_group, tiny_model("llama"), "bfloat16")
    monkeypatch.setattr(LlamaModel, "forward", failing)
    with pytest.raises(RuntimeError, match=r"^out of memory$"):
        policy.forward_backward(random_pairs(2), DPO_LOSS)


def test_an_unknown_change_to_the_logits_is_refused_by_name(tiny_model, monkeypatch):
    stock = LlamaForCausalLM.forward

    def clamping(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        output.logits = output.logits.clamp(max=50)  # which no ordinary input reaches
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", clamping)
    with pytest.raises(InputError, match=r"LlamaForCausalLM is not supported: .*its logits"):
        build_logprob_model(load_model(tiny_model("llama")), 64)


def test_an_unknown_input_to_attention_is_not_ignored(tiny_model, monkeypatch):
    stock = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, **kwargs: stock(self, blocks=torch.ones(1), **kwargs))
    lm, notes, _ = build_logprob_model(load_model(tiny_model("llama")), 64)
    assert not lm.shares_prompts
    assert "its attention takes blocks" in notes[-1]


def test_a_model_that_ignores_positions_is_not_packed(tiny_model, monkeypatch):
    stock = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, position_ids=None, **kwargs: stock(self, **kwargs))
    lm, notes, _ = build_logprob_model(load_model(tiny_model("llama")), 64)
    assert not lm.shares_prompts
    assert "differ from the stock forward's" in notes[-1]


@pytest.mark.parametrize(
    ("family", "count", "unit_offset", "round_first"),
    [("llama", 5, False, True), ("qwen3", 9, False, True), ("olmo2", 9, False, False), ("gemma3", 13, True, False)],
)
def test_each_family_keeps_its_norms_meaning(tiny_model, family, count, unit_offset, round_first):
    model = stock_model(tiny_model(family), torch.bfloat16)
    x = torch.randn(200, 32).bfloat16()
    stock = model.model.norm(x)
    assert patch_norms(model) == f"{count} deterministic RMSNorm"
    options = {"eps": model.config.rms_norm_eps, "unit_offset": unit_offset, "round_first": round_first}
    assert model.model.norm.rms_norm_options == options
    assert "nemo_rl_lite" in model.model.norm(x).grad_fn.name()
    assert (model.model.norm(x) == stock).float().mean() > 0.999


def test_gated_deltanets_norm_keeps_its_meaning_and_saves_no_fp32_copy(tiny_model):
    model = stock_model(tiny_model("qwen3.5"), torch.bfloat16)
    norm, saved = model.model.layers[0].linear_attn.norm, []
    x, gate = (3 * torch.randn(2, 200, 8)).bfloat16().requires_grad_()
    stock = norm(x, gate)
    assert patch_norms(model) == "8 deterministic RMSNorm"
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        torch.testing.assert_close(norm(x, gate), stock)
    assert {tensor.dtype for tensor in saved if tensor.shape == x.shape} == {torch.bfloat16}


def test_other_norms_are_left_and_named(tiny_model):
    assert "5 LayerNorm left stock" in patch_norms(load_model(tiny_model("gpt2")))
    assert "1 BambaRMSNormGated left stock" in patch_norms(load_model(tiny_model("bamba")))


@pytest.mark.parametrize("family", ["llama", "gemma2", "bamba"])
def test_changing_one_reply_leaves_the_others_logprobs_alone(tiny_model, family):
    lm, *_ = build_logprob_model(load_model(tiny_model(family)), 64)
    first, *others = random_pairs(4)[::-1]
    changed = Group(first.prompt, [[VOCABULARY - token for token in first.continuations[0]], first.continuations[1]])
    before, after = (lm(build_pack([group, *others], lm.shares_prompts)).logprobs for group in (first, changed))
    length = len(first.continuations[0])
    assert torch.equal(before[length:], after[length:])
    assert not torch.equal(before[:length], after[:length])
    torch.testing.assert_close(
        after[:length], stock_logprobs(stock_model(tiny_model(family)), first.prompt, changed.continuations[0])
    )


def test_nothing_of_size_tokens_by_vocabulary_is_kept_for_backward(tiny_model):
    lm, *_ = build_logprob_model(load_model(tiny_model("llama")), 64)
    pack, shapes = build_pack(random_pairs(4)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)) or t, lambda t: t):
        lm(pack)
    assert {shape for shape in shapes if VOCABULARY in shape} == {(VOCABULARY, 32)}  # the head's weight
