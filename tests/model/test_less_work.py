"""Work that a step skips, or does ahead of time, changes no result."""

import functools

import pytest
from transformers.models.llama.modeling_llama import LlamaModel

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster import model as cluster_model
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.probe import Probe
from nemo_rl_lite.packing import plan_packs
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, assert_exact_first_step, load_policy
from tests.support.tiny import random_pairs

SKIPS = "Last layer: runs at the scored tokens only"
LONG_PROMPT = Group(list(range(3, 63)), [[70, 71, 72], [80, 81]])


def lm_of(group):
    return group.worker.models["policy"].lm


def assert_stock_gradients(group, policy, folder):
    pairs = [LONG_PROMPT, *random_pairs(4)]
    loss, gradients = stock_loss_and_gradients(folder, pairs)
    model = drift(lm_of(group).model)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, gradients)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_skipping_in_the_last_layer_gives_the_stock_gradients(local_group, tiny_model, capsys, family, checkpointing):
    policy = load_policy(local_group, tiny_model(family), checkpointing=checkpointing)
    assert SKIPS in capsys.readouterr().out
    assert_stock_gradients(local_group, policy, tiny_model(family))


def test_the_last_layer_computes_only_keys_and_values_at_a_prompt(local_group, tiny_model):
    policy = load_policy(local_group, tiny_model("llama"), reference=None)
    tokens = {}

    def record(key, _, inputs):
        tokens[key] = inputs[0].shape[-2]

    for index, layer in enumerate(find_layers(lm_of(local_group))):
        for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp"):
            layer.get_submodule(name).register_forward_pre_hook(functools.partial(record, (index, name)))
    policy.evaluate([LONG_PROMPT], sft_loss)
    # A reply's last token predicts nothing, so it is in no pack. The prompt's last token predicts both first ones.
    assert list(tokens.values()) == [63, 63, 63, 63, 4, 63, 4, 4]


def test_a_model_that_reads_its_last_layer_twice_runs_it_everywhere(local_group, tiny_model, capsys, monkeypatch):
    build = LlamaModel.__init__

    def build_looped(self, config):
        build(self, config)
        last = self.layers[-1]
        last.register_forward_hook(lambda _, __, named, y: last.forward(y, **named), with_kwargs=True)

    monkeypatch.setattr(LlamaModel, "__init__", build_looped)
    policy = load_policy(local_group, tiny_model("llama"))
    assert "Last layer: runs at every token, since skipping the others fails" in capsys.readouterr().out
    assert_stock_gradients(local_group, policy, tiny_model("llama"))

    monkeypatch.setattr(Probe, "skipping_obstacle", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_stock_gradients(local_group, load_policy(local_group, tiny_model("llama")), tiny_model("llama"))


def test_an_mlp_that_returns_a_tuple_is_not_skipped(local_group, tiny_model, capsys):
    policy = load_policy(local_group, tiny_model("gpt_oss"))
    assert "Last layer: runs at every token, since" in capsys.readouterr().out
    assert_exact_first_step(policy)


@pytest.mark.parametrize("trained", [0, 1, 4])
def test_groups_without_a_gradient_get_packs_of_their_own_on_every_rank(trained):
    groups = random_pairs(7)
    plan = plan_packs(groups, ranks=3, max_tokens=100, without_gradient=range(trained, 7))
    flags = [[pack.needs_backward for pack in packs] for packs in plan]
    assert flags[0] == flags[1] == flags[2] == sorted(flags[0], reverse=True)  # collectives pair up
    assert flags[0][0]
    members = [(member.group, pack.needs_backward) for packs in plan for pack in packs for member in pack.members]
    assert sorted(members) == [(index, index < trained) for index in range(7) for _ in range(2)]


def test_packs_made_ahead_serve_only_the_groups_that_they_were_made_for(local_group, tiny_model, monkeypatch):
    policy = load_policy(local_group, tiny_model("llama"), reference=None)
    groups, others = random_pairs(5), random_pairs(5, seed=3)
    expected = [policy.evaluate(batch, sft_loss) for batch in (groups, others, groups[::-1])]
    policy.plan_ahead(groups)
    planned = []

    def counting(batch, **settings):
        planned.append(batch)
        return plan_packs(batch, **settings)

    monkeypatch.setattr(cluster_model, "plan_packs", counting)
    assert [policy.evaluate(batch, sft_loss) for batch in (groups, others, groups[::-1])] == expected
    assert planned == [others, groups[::-1]]
