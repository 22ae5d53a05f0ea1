"""`model:FOLDER` gives the scores of the stock model, run on one conversation at a time."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl_lite.model.reward_model import RewardModel
from nemo_rl_lite.utils.errors import InputError
from tests.rewards.support import MESSAGES, started
from tests.support.runs import grpo_config, read_metrics, trained
from tests.support.tiny import tiny_tokenizer

CHATS = [[*MESSAGES, {"role": "assistant", "content": "It is 4. " * repeats}] for repeats in (1, 5, 0, 3, 2)]


def save_classifier(model, folder, tokenizer=None, **settings):
    torch.manual_seed(1)
    config = AutoConfig.from_pretrained(model, **{"num_labels": 1} | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def stock_scores(folder, chats):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    else:
        inputs = [tokenizer(chat[0]["content"], chat[1]["content"], return_tensors="pt") for chat in chats]
    return pytest.approx([model(**one).logits.item() for one in inputs], abs=1e-5)


def our_scores(folder, chats, batch_tokens=4096):
    return RewardModel(folder, torch.device("cpu"), torch.float32, batch_tokens).score(chats)


@pytest.mark.parametrize("batch_tokens", [1, 150, 4096])
@pytest.mark.parametrize("pad", [2, None])
def test_batches_give_the_stock_scores(tiny_model, tmp_path, pad, batch_tokens):
    folder = save_classifier(tiny_model("llama"), tmp_path, pad_token_id=pad)
    scores = our_scores(folder, CHATS, batch_tokens)
    assert scores == stock_scores(folder, CHATS)
    assert len({round(score, 3) for score in scores}) == len(CHATS)


def test_an_encoder_reads_a_pair_of_texts(tiny_model, tmp_path):
    tokenizer = tiny_tokenizer(template=None)
    tokenizer.sep_token = "<|im_start|>"
    folder = save_classifier(tiny_model("bert"), tmp_path, tokenizer)
    assert our_scores(folder, CHATS) == stock_scores(folder, CHATS)


def test_a_conversation_that_is_too_long_is_not_cut(tiny_model, tmp_path):
    limit = len(tiny_tokenizer().apply_chat_template(CHATS[0])["input_ids"])
    folder = save_classifier(tiny_model("llama"), tmp_path, max_position_embeddings=limit)
    fitting, too_long = our_scores(folder, CHATS[:2])
    assert [fitting] == stock_scores(folder, CHATS[:1])
    assert too_long.endswith(f"tokens, and the model takes {limit}")


def test_other_models_are_refused_before_the_run(tiny_model, tmp_path):
    problems = {
        tiny_model("llama"): "is not a reward model",
        save_classifier(tiny_model("llama"), tmp_path / "two", num_labels=2): "is not a reward model",
        save_classifier(tiny_model("llama"), tmp_path / "bare", tiny_tokenizer(template=None)): "has no chat template",
        tmp_path / "absent": "is no folder",
    }
    for folder, message in problems.items():
        with pytest.raises(InputError, match=message):
            started(rewards=[f"model:{folder}"])


def test_a_run_logs_the_stock_scores(tiny_model, tmp_path):
    folder = save_classifier(tiny_model("llama"), tmp_path / "critic")
    settings = [f"grpo.rewards=['model:{folder}']", "grpo.reward_weights=[2]", "grpo.num_logged_samples=5"]
    settings += ["grpo.val_at_start=false", "data.validation_fraction=0.02"]
    run = trained(grpo_config(tiny_model("llama"), tmp_path / "run", *settings))
    samples = read_metrics(run, "samples.jsonl")
    chats = [[*one["prompt"], {"role": "assistant", "content": one["completion"]}] for one in samples]
    assert len(samples) == 10
    assert [one["rewards"]["critic"] for one in samples] == stock_scores(folder, chats)
    assert [one["reward"] / 2 for one in samples] == stock_scores(folder, chats)
    assert read_metrics(run)[0]["train/grad_norm"] > 0
