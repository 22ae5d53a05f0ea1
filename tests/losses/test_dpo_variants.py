"""Each variant through the real model, against TRL's own code on a stock one."""

import functools
from types import SimpleNamespace

import datasets
import pytest
import torch
import trl
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from nemo_rl_lite.algorithms.dpo.config import DPOSection
from nemo_rl_lite.algorithms.dpo.loss import VARIANTS, dpo_loss
from nemo_rl_lite.batch import Group, Totals, build_pack
from nemo_rl_lite.loss import LossInput
from nemo_rl_lite.ops.logprobs import TokenLogprobs
from tests.support.oracle import assert_gradients_close, drift, stock_logprobs, stock_model
from tests.support.runs import load_policy
from tests.support.tiny import random_pairs, tiny_tokenizer

BETA, GROUPS = 0.7, random_pairs(6)


@pytest.fixture
def assert_matches(local_group, tiny_model):
    def check(settings, their_loss):
        config = DPOSection(reference_policy_kl_penalty=BETA, **settings)
        policy = load_policy(local_group, tiny_model("llama"), reference="resident" if config.needs_reference else None)
        ours = drift(local_group.worker.models["policy"].lm.model)
        loss = policy.forward_backward(GROUPS, functools.partial(dpo_loss, config)).metrics["loss"]
        model = drift(stock_model(tiny_model("llama")))
        (expected := their_loss(model, stock_model(tiny_model("llama")))).backward()
        assert loss == pytest.approx(expected.item(), rel=2e-5)
        got = {name: parameter.grad.full_tensor() for name, parameter in ours.named_parameters()}
        assert_gradients_close(got, {name: parameter.grad for name, parameter in model.named_parameters()})

    return check


def sides(model, reduce):
    return [
        torch.stack([reduce(stock_logprobs(model, g.prompt, g.continuations[side])) for g in GROUPS]) for side in (0, 1)
    ]


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({}, "sigmoid"),
        ({"loss_type": "hinge"}, "hinge"),
        ({"loss_type": "ipo"}, "ipo"),
        ({"preference_average_log_probs": True}, "sigmoid_norm"),
    ],
)
def test_against_trls_dpo_trainer(assert_matches, tmp_path, settings, theirs):
    def their_loss(model, reference):
        arguments = trl.DPOConfig(str(tmp_path), beta=BETA, loss_type=[theirs], use_cpu=True, bf16=False, report_to=[])
        rows = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
        trainer = trl.DPOTrainer(model, reference, arguments, train_dataset=rows, processing_class=tiny_tokenizer())
        batch = [
            {"prompt_ids": g.prompt, "chosen_ids": g.continuations[0], "rejected_ids": g.continuations[1]}
            for g in GROUPS
        ]
        return trainer.compute_loss(model.eval(), trainer.data_collator(batch))

    assert_matches(settings, their_loss)


def cpo_loss(kind, smoothing, chosen, rejected):
    trainer = SimpleNamespace(alpha=0, beta=BETA, loss_type=kind, label_smoothing=smoothing, simpo_gamma=0.3)
    trainer.accelerator = SimpleNamespace(device="cpu")
    return CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean()


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_simpo_against_trl(assert_matches, smoothing):
    settings = {"loss_type": "simpo", "simpo_gamma": 0.3, "label_smoothing": smoothing}
    assert_matches(settings, lambda model, _: cpo_loss("simpo", smoothing, *sides(model, torch.mean)))


def test_label_smoothing_and_the_sft_term_against_their_formulas_in_fp64(assert_matches):
    def formula(model, reference):
        (chosen, rejected), (old_chosen, old_rejected) = (sides(one.double(), torch.sum) for one in (model, reference))
        chance = torch.sigmoid(BETA * ((chosen - old_chosen) - (rejected - old_rejected)))
        return (-0.8 * chance.log() - 0.2 * (1 - chance).log() - 0.05 * chosen).mean()

    assert_matches({"label_smoothing": 0.2, "sft_loss_weight": 0.05}, formula)


def test_orpo_against_trls_odds_ratio_and_the_papers_sft_term(assert_matches):
    def their_loss(model, _):
        trainer, (chosen, rejected) = (
            SimpleNamespace(beta=BETA, accelerator=SimpleNamespace(device="cpu")),
            sides(model, torch.mean),
        )
        return -(chosen + ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0]).mean()

    assert_matches({"loss_type": "orpo"}, their_loss)


@pytest.mark.parametrize("values", [[0.0, 0.0], [0.0, -1e4], [-1e4, 0.0]])
@pytest.mark.parametrize("name", VARIANTS)
def test_certain_and_impossible_replies_stay_finite(name, values):
    config, logprobs = DPOSection(loss_type=name), torch.tensor(values, requires_grad=True)
    reference = torch.zeros(2) if config.needs_reference else None
    batch = LossInput(
        build_pack([Group([1], [[2], [3]])]), TokenLogprobs(logprobs, logprobs, None), reference, None, Totals(1, 2, 2)
    )
    (loss := dpo_loss(config, batch).loss).backward()
    assert torch.cat([loss[None], logprobs.grad]).isfinite().all()
