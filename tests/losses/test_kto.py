"""KTO through the real model, against TRL's trainer on a stock one."""

import datasets
import pytest
import torch
import trl

from nemo_rl_lite.algorithms.kto.algorithm import mismatched
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cli.load import load_config
from nemo_rl_lite.runner.prepare import prepare_run
from tests.support.oracle import assert_gradients_close, stock_model
from tests.support.tiny import random_pairs, tiny_tokenizer

SETTINGS = {"beta": 0.3, "desirable_weight": 1.7, "undesirable_weight": 0.6}


def labelled(labels):
    pairs = zip(random_pairs(len(labels)), labels, strict=True)
    return [pair.select([0]).with_constants("label", [float(label)]) for pair, label in pairs]


@torch.no_grad()
def scaled(model, factor):
    for parameter in model.parameters():
        parameter.mul_(factor)
    return model


def trls_step(folder, groups, labels, factor, tmp_path):
    """Its loss, metrics and gradients."""
    model = scaled(stock_model(folder), factor)
    arguments = trl.KTOConfig(
        str(tmp_path), per_device_train_batch_size=len(groups), use_cpu=True, bf16=False, report_to=[], **SETTINGS
    )
    rows = datasets.Dataset.from_list([{"prompt": "a", "completion": "b", "label": label} for label in (True, False)])
    trainer = trl.KTOTrainer(
        model, stock_model(folder), args=arguments, train_dataset=rows, processing_class=tiny_tokenizer()
    )
    batch = [
        {
            "prompt_ids": group.prompt,
            "completion_ids": group.continuations[0],
            "KL_completion_ids": groups[index - 1].continuations[0],
            "label": label,
        }
        for index, (group, label) in enumerate(zip(groups, labels, strict=True))
    ]
    loss = trainer.compute_loss(model.eval(), trainer.data_collator(batch))
    loss.backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["eval"].items()}
    return metrics | {"loss": loss.item()}, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("labels", "factor", "has_kl", "tokens"),
    [
        ([True, False, False, True, True, False, True], 0.9, True, 4096),
        ([True, False, False, True, True, False, True], 0.9, True, 50),
        ([True, False, False, True, True], 1.05, False, 50),
        ([True] * 4, 0.9, True, 50),
        ([False] * 4, 0.9, True, 50),
    ],
    ids=["one micro-batch", "several", "a negative estimate", "only desirable", "only undesirable"],
)
def test_loss_metrics_and_gradients_match_trls(tiny_model, tmp_path, monkeypatch, labels, factor, has_kl, tokens):
    folder, groups = tiny_model("llama"), labelled(labels)
    want, want_gradients = trls_step(folder, groups, labels, factor, tmp_path)
    assert (want["kl"] > 0) == has_kl

    overrides = [f"kto.{key}={value}" for key, value in SETTINGS.items()]
    overrides += [f"policy.model_name={folder}", f"output_dir={tmp_path / 'run'}", "precision=float32"]
    overrides += ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]
    config = load_config("kto", *overrides, f"policy.sequence_packing.train_mb_tokens={tokens}")
    with prepare_run(config).start() as kto:
        policy = kto.policy.workers.worker.models["policy"]
        model = scaled(policy.lm.model, factor)
        monkeypatch.setattr(policy.optimizer, "zero_grad", lambda: None)
        got = kto.step(1, groups, lr=0.0).metrics
        gradients = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}

    assert_gradients_close(gradients, want_gradients)
    names = "loss", "kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"
    ours = {name: got[f"train/{name}"] for name in names if f"train/{name}" in got}
    assert ours == pytest.approx({name: want[name] for name in names if name in want}, rel=1e-4, abs=2e-5)


def test_a_prompt_never_gets_a_completion_of_its_own():
    groups = [Group([1], [[10]]), Group([1], [[11]]), Group([2, 2, 2], [[20]]), Group([3], [[30, 31, 32]])]
    crossed = mismatched(groups, max_length=3 + 1)
    assert [group.prompt for group in crossed] == [[1], [1], [2, 2, 2], [3]]
    assert [group.continuations[0] for group in crossed] == [[30, 31, 32], [30, 31, 32], [11], [20]]
    assert mismatched(groups[2:], max_length=4)[0].continuations == [[30]]
    assert mismatched(groups[:2], max_length=4) == []
