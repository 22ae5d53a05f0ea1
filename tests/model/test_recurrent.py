"""Hybrid models and attention sinks in packs, against stock transformers one sequence at a time."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl_lite.batch import Group, build_pack
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.runs import DPO_LOSS, PRECISIONS, assert_exact_first_step, load_policy
from tests.support.tiny import VOCABULARY

FAMILIES = ["qwen3.5", "qwen3.5 moe", "qwen3 next", "nemotron h", "bamba", "gpt_oss"]


def nested_pairs():
    """Prompts with prefixes within prefixes. Some segments are shorter than a convolution, and some span chunks."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    system = tokens(70)
    task = system + tokens(9)
    prompts = [task + tokens(1), task + tokens(2), task, system + tokens(130), tokens(1), tokens(2)]
    replies = [(2, 66), (1, 5), (3, 20), (12, 9), (4, 2), (65, 3)]
    return [Group(prompt, [tokens(a), tokens(b)]) for prompt, (a, b) in zip(prompts, replies, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_stock_models(local_group, tiny_model, capsys, family):
    groups = nested_pairs()
    policy = load_policy(local_group, tiny_model(family), tokens=1000)
    said = capsys.readouterr().out
    print(said)
    assert "each prompt stored once" in said
    model = drift(local_group.worker.models["policy"].lm.model)
    loss = policy.forward_backward(groups, DPO_LOSS).metrics["loss"]
    expected_loss, expected = stock_loss_and_gradients(tiny_model(family), groups)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
