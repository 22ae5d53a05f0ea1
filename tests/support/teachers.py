"""Distillation and reward models the plain way, in fp64 on stock models, and checks that hold in every layout."""

import functools

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from nemo_rl_lite.algorithms.distillation.loss import distillation_loss
from nemo_rl_lite.algorithms.rm.config import RMSection
from nemo_rl_lite.algorithms.rm.loss import rm_loss
from nemo_rl_lite.cluster.model import load_model
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.heads import DivergenceHead, ScalarHead
from tests.support.layouts import whole_gradients
from tests.support.oracle import assert_gradients_close, stock_model
from tests.support.runs import load_policy
from tests.support.tiny import random_pairs
from tests.support.workers import unload_all


def reply_logits(model, groups):
    pairs = [(group.prompt, reply) for group in groups for reply in group.continuations]
    return torch.cat([model(torch.tensor([[*p, *r]]), use_cache=False).logits[0, len(p) - 1 : -1] for p, r in pairs])


def plain_divergence(ours, theirs, divergence):
    shared = min(ours.shape[1], theirs.shape[1])
    p, q = (logits[:, :shared].softmax(1) for logits in (ours, theirs))
    if divergence.top_k:
        top = q.topk(divergence.top_k).indices
        p, q = (torch.cat([own.gather(1, top), 1 - own.gather(1, top).sum(1, keepdim=True)], 1) for own in (p, q))
    forward, reverse = (q * (q / p).log()).sum(1), (p * (p / q).log()).sum(1)
    return (divergence.forward_weight * forward + (1 - divergence.forward_weight) * reverse).mean()


def load_student(workers, folder, teachers_folder, divergence, precision="float32", offloaded=False, **settings):
    layout = settings.get("mesh", {}) | {"cpu_offload": offloaded}
    teacher = load_policy(workers, teachers_folder, precision, reference=None, mesh=layout, name="t", trainable=False)
    student = load_policy(workers, folder, precision, 60, reference=None, alone=False, **settings)
    student.train_with(DivergenceHead(divergence), teacher)
    return student


def assert_plain_distillation(workers, folder, teachers_folder, divergence, **settings):
    groups, model = random_pairs(4), stock_model(folder, torch.float64)
    theirs = reply_logits(stock_model(teachers_folder, torch.float64), groups).detach()
    loss = plain_divergence(reply_logits(model, groups), theirs, divergence)
    loss.backward()
    student = load_student(workers, folder, teachers_folder, divergence, **settings)
    assert student.forward_backward(groups, distillation_loss).metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_close(whole_gradients(workers), {name: p.grad for name, p in model.named_parameters()})


def assert_its_own_teacher_teaches_nothing(workers, folder, divergence, precision, **settings):
    student = load_student(workers, folder, folder, divergence, precision, **settings)
    assert student.forward_backward(random_pairs(5), distillation_loss).metrics["loss"] == 0
    assert student.step(0.0).grad_norm == 0


def load_reward_model(workers, folder, precision="float32", **layout):
    workers.apply(unload_all)
    packing = {"train_mb_tokens": 60}
    config = PolicyConfig(model_name=str(folder), precision=precision, dtensor_cfg=layout, sequence_packing=packing)
    model = load_model(workers, config, None, 0, (), scores={2})
    model.train_with(ScalarHead())
    return model


def stock_classifier(folder, dtype=torch.float32):
    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def stock_rewards(model, groups):
    sequences = [[*group.prompt, *reply] for group in groups for reply in group.continuations]
    return torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences]).view(-1, 2)


def assert_plain_reward_model(workers, folder, export, **layout):
    """The oracle is the export, which is made before any step."""
    groups = [group.with_constants("gap", [index / 4] * 2) for index, group in enumerate(random_pairs(5))]
    ours = load_reward_model(workers, folder, **layout)
    ours.export(export)
    model = stock_classifier(export, torch.float64)
    chosen, rejected = stock_rewards(model, groups).unbind(1)
    loss = (F.softplus(rejected - chosen + 0.5 + torch.arange(5) / 4) + 0.1 * (chosen + rejected) ** 2).mean()
    loss.backward()
    settings = RMSection(margin=0.5, margin_column="gap", center_rewards_coefficient=0.1)
    metrics = ours.forward_backward(groups, functools.partial(rm_loss, settings)).metrics
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((chosen > rejected).double().mean().item())
    assert_gradients_close(whole_gradients(workers), {name: p.grad for name, p in model.named_parameters()})
