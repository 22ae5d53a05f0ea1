"""Several named models on one worker. tests/cluster/test_two_workers.py has them on two."""

import pytest
import torch

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.loss import LossOutput
from nemo_rl_lite.model.heads import ScalarHead
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.support.oracle import stock_model
from tests.support.runs import load_policy
from tests.support.two_models import BUDGET, assert_own_logprobs, flat_logprobs, split_groups

FROZEN = {"name": "teacher", "trainable": False, "reference": None}


def test_two_models_of_different_sizes_give_their_own_logprobs(local_group, tiny_model):
    assert_own_logprobs(local_group, tiny_model)


def test_a_name_is_free_again_only_after_unloading(local_group, tiny_model):
    policy = load_policy(local_group, tiny_model("llama"))
    with pytest.raises(RunError, match="named policy"):
        load_policy(local_group, tiny_model("gpt2"), alone=False)
    policy.unload()
    assert local_group.worker.models == {}


def test_a_frozen_model_cannot_be_trained(local_group, tiny_model):
    teacher = load_policy(local_group, tiny_model("llama"), **FROZEN)
    with pytest.raises(ValueError, match="frozen"):
        teacher.forward_backward(split_groups(), sft_loss)


def test_an_attached_models_logprobs_reach_the_loss_and_can_be_kept(local_group, tiny_model):
    def loss_fn(batch):
        return LossOutput(batch.scores.logprobs.sum(), {"teacher": batch.pack.values["teacher_logprobs"].sum()})

    teacher = load_policy(local_group, tiny_model("wide qwen2"), tokens=BUDGET, **FROZEN)
    student = load_policy(local_group, tiny_model("llama"), tokens=BUDGET, reference=None, alone=False)
    student.attach("teacher_logprobs", teacher)
    groups = split_groups()
    metrics, kept = student.forward_backward(groups, loss_fn, keep_as="own")
    assert metrics["teacher"] == pytest.approx(flat_logprobs(teacher, groups).sum().item(), rel=1e-5)
    for key, model in (("teacher_logprobs", teacher), ("own", student)):
        values = [value for group in kept for of_reply in group.values[key] for value in of_reply]
        assert torch.equal(torch.tensor(values), flat_logprobs(model, groups))


def test_a_model_that_needs_other_packs_cannot_be_attached(local_group, tiny_model):
    teacher = load_policy(local_group, tiny_model("bloom"), **FROZEN)
    student = load_policy(local_group, tiny_model("llama"), alone=False)
    with pytest.raises(InputError, match="share prompts"):
        student.attach("teacher_logprobs", teacher)


def test_each_head_gives_an_output_for_each_continuation(local_group, tiny_model):
    model = load_policy(local_group, tiny_model("llama"), tokens=BUDGET, **FROZEN)
    stock = stock_model(tiny_model("llama"))
    groups = split_groups()
    weight = torch.randn(stock.config.hidden_size, generator=torch.Generator().manual_seed(0))
    results = zip(groups, model.forward(groups), model.forward(groups, ScalarHead(weight)), strict=True)
    for group, outputs, scalars in results:
        for reply, mask, own, scalar in zip(group.continuations, group.masks, outputs, scalars, strict=True):
            with torch.no_grad():
                output = stock(torch.tensor([[*group.prompt, *reply]]), output_hidden_states=True)
            logits = output.logits[0, len(group.prompt) - 1 : -1][mask]
            logprobs = logits.log_softmax(1).gather(1, torch.tensor(reply)[mask, None])[:, 0]
            torch.testing.assert_close(own.logprobs, logprobs, atol=1e-4, rtol=0)
            torch.testing.assert_close(scalar.values, output.hidden_states[-1][0, -1:] @ weight, atol=1e-4, rtol=0)
