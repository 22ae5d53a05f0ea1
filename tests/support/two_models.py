"""Checks two models that live on the same workers."""

import random

import torch

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import load_policy

BUDGET = 40


def split_groups():
    """The first and the last are over the budget, and so are split between packs."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 300) for _ in range(count)]

    groups = []
    for count in (7, 1, 4):
        replies = [tokens(rng.randint(9, 20)) for _ in range(count)]
        masks = [[True] + [rng.random() < 0.7 for _ in reply[1:]] for reply in replies]
        groups.append(Group(tokens(10), replies, masks, separable=True))
    return groups


def flat_logprobs(model, groups):
    return torch.cat([output.logprobs for outputs in model.forward(groups) for output in outputs])


def assert_stock_logprobs(model, folder, groups):
    stock = stock_model(folder, torch.float64)
    for group, outputs in zip(groups, model.forward(groups), strict=True):
        for reply, mask, output in zip(group.continuations, group.masks, outputs, strict=True):
            expected = stock_logprobs(stock, group.prompt, reply)[mask].detach()
            torch.testing.assert_close(output.logprobs.double(), expected, atol=1e-4, rtol=0)


def assert_own_logprobs(workers, tiny_model, **teacher_settings):
    small, large = tiny_model("llama"), tiny_model("wide qwen2")
    assert stock_model(large).num_parameters() > 2 * stock_model(small).num_parameters()
    frozen = {"name": "teacher", "trainable": False, "reference": None}
    teacher = load_policy(workers, large, tokens=BUDGET, **frozen, **teacher_settings)
    student = load_policy(workers, small, tokens=BUDGET, alone=False)
    groups = split_groups()
    packs = [pack for packs in student._plan(groups) for pack in packs]
    assert sum(any(member.group == 0 for member in pack.members) for pack in packs) > 2

    assert_stock_logprobs(teacher, large, groups)
    assert_stock_logprobs(student, small, groups)

    before = {model: flat_logprobs(model, groups) for model in (teacher, student, student.reference)}
    assert torch.equal(before[student], before[student.reference])
    student.forward_backward(groups, sft_loss)
    student.step(1e-2)
    unchanged = [torch.equal(flat_logprobs(model, groups), logprobs) for model, logprobs in before.items()]
    assert unchanged == [True, False, True]
