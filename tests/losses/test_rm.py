"""A reward model through the real packs and model, against a plain fp64 loop and against TRL."""

import functools

import datasets
import pytest
import trl
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from nemo_rl_lite.algorithms.rm.config import RMSection
from nemo_rl_lite.algorithms.rm.loss import rm_loss
from nemo_rl_lite.model.heads import ScalarHead
from nemo_rl_lite.utils.errors import InputError
from tests.support.layouts import whole_gradients
from tests.support.oracle import assert_gradients_close
from tests.support.teachers import assert_plain_reward_model, load_reward_model, stock_classifier, stock_rewards
from tests.support.tiny import random_pairs, tiny_tokenizer


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "qwen3.5", "bloom"])
def test_loss_and_gradients_match_a_plain_fp64_loop(local_group, tiny_model, tmp_path, family):
    assert_plain_reward_model(local_group, tiny_model(family), tmp_path)


def test_loss_and_gradients_match_trl(local_group, tiny_model, tmp_path):
    groups, ours = random_pairs(5), load_reward_model(local_group, tiny_model("qwen3"))
    ours.export(tmp_path / "model")
    model = stock_classifier(tmp_path / "model")
    arguments = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], center_rewards_coefficient=0.1)
    rows = datasets.Dataset.from_list([{"chosen": "a", "rejected": "b"}])
    trainer = trl.RewardTrainer(model, args=arguments, train_dataset=rows, processing_class=tiny_tokenizer())
    sides = ("chosen_ids", "rejected_ids")
    batch = [
        {side: [*group.prompt, *reply] for side, reply in zip(sides, group.continuations, strict=True)}
        | {"margin": 0.5}
        for group in groups
    ]
    loss = trainer.compute_loss(model.eval(), trainer.data_collator(batch))
    loss.backward()
    loss_fn = functools.partial(rm_loss, RMSection(margin=0.5, center_rewards_coefficient=0.1))
    assert ours.forward_backward(groups, loss_fn).metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_close(whole_gradients(local_group), {name: p.grad for name, p in model.named_parameters()})


def test_with_lora_the_score_trains_too_and_both_exports_load(local_group, tiny_model, tmp_path):
    folder, groups = tiny_model("qwen3"), random_pairs(5)
    ours = load_reward_model(local_group, folder, lora_cfg={"enabled": True})
    ours.forward_backward(groups, functools.partial(rm_loss, RMSection()))
    assert whole_gradients(local_group)["score.weight"].any()
    ours.step(1e-2)
    ours.export(tmp_path)
    rewards = [own.values.item() for pair in ours.forward(groups, ScalarHead()) for own in pair]
    base = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    for model in (stock_classifier(tmp_path), PeftModel.from_pretrained(base, tmp_path / "adapter").eval()):
        assert stock_rewards(model, groups).flatten().tolist() == pytest.approx(rewards, abs=1e-4)


def test_a_model_with_no_such_classifier_is_refused(local_group, tiny_model):
    with pytest.raises(InputError, match="a bamba model cannot become a reward model"):
        load_reward_model(local_group, tiny_model("bamba"))
