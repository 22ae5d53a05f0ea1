"""Distillation through the real packs and models, against a plain fp64 loop and against TRL."""

import pytest
import torch

from nemo_rl_lite.algorithms.distillation.loss import distillation_loss
from nemo_rl_lite.ops import logprobs
from nemo_rl_lite.ops.divergence import Divergence
from tests.support.layouts import whole_gradients
from tests.support.oracle import assert_gradients_close, stock_model
from tests.support.runs import PRECISIONS
from tests.support.teachers import assert_its_own_teacher_teaches_nothing, assert_plain_distillation, load_student
from tests.support.tiny import random_pairs

FORWARD, REVERSE = Divergence(1.0), Divergence(0.0)


@pytest.mark.parametrize(
    ("student", "teacher", "divergence"),
    [
        ("llama", "wide qwen2", FORWARD),
        ("gemma2", "phi", REVERSE),  # a softcap, and a bias
        ("granite", "gemma2", Divergence(0.3, top_k=5)),  # a scale
        ("llama", "wordy llama", Divergence(0.5)),  # the teacher's head has more rows
        ("wordy llama", "llama", Divergence(0.0, top_k=1)),
    ],
    ids=str,
)
def test_loss_and_gradients_match_a_plain_fp64_loop(local_group, tiny_model, monkeypatch, student, teacher, divergence):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(logprobs, "MIN_CHUNK_ROWS", 9)
    assert_plain_distillation(local_group, tiny_model(student), tiny_model(teacher), divergence)


@pytest.mark.parametrize("divergence", [FORWARD, REVERSE], ids=["forward", "reverse"])
def test_loss_and_gradients_match_trl(local_group, tiny_model, divergence):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    def hidden_states(model):
        pairs = [(group.prompt, reply) for group in groups for reply in group.continuations]
        states = [model.model(torch.tensor([[*p, *r]])).last_hidden_state[:, len(p) - 1 : -1] for p, r in pairs]
        return torch.cat(states, 1)

    groups, folders = random_pairs(4), (tiny_model("llama"), tiny_model("wide qwen2"))
    model, teacher = stock_model(folders[0]), stock_model(folders[1]).requires_grad_(False)
    states = [hidden_states(own) for own in (model, teacher)]
    heads, mask = [own.lm_head.weight for own in (model, teacher)], torch.ones(states[0].shape[:2])
    loss, *_ = _chunked_divergence_loss(*states, *heads, mask, beta=1 - divergence.forward_weight)
    loss.backward()
    metrics = load_student(local_group, *folders, divergence).forward_backward(groups, distillation_loss).metrics
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_close(whole_gradients(local_group), {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize(
    ("precision", "divergence", "settings"),
    [
        *((precision, Divergence(0.5), {}) for precision in PRECISIONS),
        ("bfloat16-mixed", Divergence(0.5, top_k=7), {"offloaded": True, "checkpointing": True}),
        ("bfloat16", REVERSE, {"lora": {"enabled": True}}),
    ],
    ids=str,
)
def test_as_its_own_teacher_the_loss_is_exactly_0(local_group, tiny_model, precision, divergence, settings):
    assert_its_own_teacher_teaches_nothing(local_group, tiny_model("gemma2"), divergence, precision, **settings)


def test_no_logits_are_kept_and_both_models_compute_a_prompt_once(local_group, tiny_model):
    student = load_student(local_group, tiny_model("wordy llama"), tiny_model("wordy llama"), REVERSE)
    (group,), embedded, saved = random_pairs(2)[1:], [], []
    for model in local_group.worker.models.values():
        model.lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0].numel()))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        student.forward_backward([group], distillation_loss)
    assert embedded == [len(group.prompt) + sum(group.scored_lengths) - 2] * 2
    assert {shape for shape in saved if 20_000 in shape} == {(20_000, 32)}
