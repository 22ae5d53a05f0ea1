"""Whole runs: where sampling stops, what an export stops at, and added tokens."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import nemo_rl_lite as rl
from nemo_rl_lite.model.vocabulary import untrained_rows
from tests.support.data import assistant, user
from tests.support.oracle import stock_model
from tests.support.runs import grpo_config, read_metrics, start_grpo, write_jsonl
from tests.support.sampling import NOT_EXACT, ON_RAY, sample_episodes, script_replies, take_step
from tests.support.templates import family_tokenizer
from tests.support.tiny import VOCABULARY

LOCAL = ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]
END_OF_TURN, BOS = 2, 0


def run_sft(model, folder, *overrides):
    settings = [f"policy.model_name={model}", f"output_dir={folder}", "sft.max_num_steps=1", "sft.val_at_start=false"]
    return rl.run(rl.load_config("sft", *settings, *LOCAL, *overrides))


@pytest.fixture
def base_model(tiny_model, tmp_path):
    """Its EOS is not the token that its template ends a turn with, which it has never been trained to give."""
    folder = tmp_path / "base"
    model = stock_model(tiny_model("untied llama"))
    with torch.no_grad():
        model.lm_head.weight[[END_OF_TURN, -1]] = model.lm_head.weight[-2].clone()
    model.config.eos_token_id = model.generation_config.eos_token_id = BOS
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model("llama"), eos_token="<s>").save_pretrained(folder)
    return folder


def test_the_export_stops_at_the_terminator_that_was_trained(base_model, tmp_path, capsys):
    exported = run_sft(base_model, tmp_path / "run").model_dir
    assert GenerationConfig.from_pretrained(exported).eos_token_id == [BOS, END_OF_TURN]
    assert "Warning" not in capsys.readouterr().out


def test_lora_warns_only_of_a_terminator_that_it_cannot_learn(base_model, tiny_model, tmp_path, capsys):
    for model, warns in ((base_model, True), (tiny_model("untied llama"), False)):
        run_sft(
            model, tmp_path / str(warns), "policy.dtensor_cfg.lora_cfg.enabled=true", "policy.optimizer.kwargs.lr=1e-4"
        )
        warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
        assert ["<|im_end|>" in line for line in warnings] == [True] * warns


def test_a_row_of_zeros_is_untrained_too():
    head = torch.randn(50, 16, generator=torch.Generator().manual_seed(0))
    head[7] = 1e-20
    assert untrained_rows(head, [3, 7]) == [7]


def test_sampling_ends_at_the_generation_configs_tokens_and_the_users(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    GenerationConfig(eos_token_id=list(range(10, 60))).save_pretrained(folder)
    asked = f"policy.generation.stop_token_ids={list(range(300, 350))}".replace(" ", "")
    with start_grpo(grpo_config(folder, tmp_path / "run", asked, "policy.generation.max_new_tokens=60")) as grpo:
        replies = [episode.branches[0].tokens.tolist() for episode in sample_episodes(grpo, 32)]
    stops = {END_OF_TURN, *range(10, 60), *range(300, 350)}
    assert all(tokens[-1] in stops and stops.isdisjoint(tokens[:-1]) for tokens in replies)
    assert {tokens[-1] >= 300 for tokens in replies} == {False, True}
    with pytest.raises(rl.InputError, match="stop_token_ids"):
        start_grpo(grpo_config(folder, tmp_path / "run", f"policy.generation.stop_token_ids=[{VOCABULARY}]"))


def added(count):
    return "policy.tokenizer.add_tokens=[" + ",".join(f"'<t{n}>'" for n in range(count)) + "]"


def test_added_tokens_resize_the_model_and_are_learned(tiny_model, tmp_path):
    rows = [{"messages": [user(f"Hello {n}"), assistant("<t99>")]} for n in range(8)]
    data = f"data.train.data_path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    settings = added(100), data, "sft.max_num_steps=15", "sft.max_num_epochs=15", "policy.optimizer.kwargs.lr=2e-2"
    exported = run_sft(tiny_model("llama"), tmp_path / "run", *settings).model_dir
    model, tokenizer = stock_model(exported), AutoTokenizer.from_pretrained(exported)
    (token,) = tokenizer.encode("<t99>", add_special_tokens=False)
    assert VOCABULARY <= token < model.config.vocab_size
    prompt = tokenizer.apply_chat_template([user("Hello 3")], add_generation_prompt=True, return_tensors="pt").input_ids
    assert model.generate(prompt, do_sample=False, max_new_tokens=5)[0, prompt.shape[1] :].tolist() == [
        token,
        END_OF_TURN,
    ]


@pytest.mark.parametrize("exact", ["true", "false"])
@pytest.mark.parametrize(
    "backend", [[], pytest.param(ON_RAY, marks=[pytest.mark.vllm, pytest.mark.slow])], ids=["ours", "vllm"]
)
def test_a_sampler_follows_a_resized_policy(tiny_model, tmp_path, backend, exact):
    settings = added(100), "policy.generation.stop_strings=['<t99>']", f"policy.generation.exact={exact}"
    config = grpo_config(tiny_model("wide llama"), tmp_path, *settings, *backend)
    with start_grpo(config) as grpo:
        assert take_step(grpo)["train/token_mult_prob_error"] < 1.0002
        episodes = sample_episodes(grpo, 16)
    assert max(episode.branches[0].tokens.max() for episode in episodes) >= VOCABULARY


def environment_config(tiny_model, tmp_path, response, *overrides):
    rl.register_environment("fixed")(lambda messages, row: response)
    settings = "grpo.environment=fixed", "grpo.max_rollout_turns=2", "grpo.max_num_steps=1", "grpo.val_at_start=false"
    stops = "policy.generation.stop_strings=[a,e,i,o,u,s,t]", "data.validation_fraction=0.01"
    return grpo_config(tiny_model("llama"), tmp_path / "run", *settings, *stops, *overrides)


def test_samples_show_the_text_that_the_model_saw(tiny_model, tmp_path):
    family_tokenizer("gemma4").save_pretrained(tmp_path / "tokenizer")
    result = {"role": "tool", "name": "tide", "content": "4 m"}
    rl.run(environment_config(tiny_model, tmp_path, result, f"policy.tokenizer.name={tmp_path / 'tokenizer'}"))
    samples = [
        sample for sample in read_metrics(tmp_path / "run", "samples.jsonl") if sample["prompt"][-1]["role"] == "tool"
    ]
    assert samples
    assert all('response:tide{value:<|"|>4 m<|"|>}<tool_response|>' in sample["text"] for sample in samples)


def test_an_environments_reply_of_millions_of_characters_is_refused(tiny_model, tmp_path):
    with pytest.raises(rl.RunError, match=r"grpo\.environment: fixed .* 3,000,\d+ characters"):
        rl.run(environment_config(tiny_model, tmp_path, "a" * 3_000_000))


@pytest.mark.parametrize(
    ("template", "reply", "rewards"),
    [
        ("qwen3_5_think", "Two and two.</think><answer>4</answer>", {"math": 1, "format": 1}),
        ("qwen3_5_think", "So it may be 4", {"math": 0, "format": 0}),
        ("qwen3_5_think", "<think>a</think><answer>4</answer>", {"math": 1, "format": 0}),
        ("qwen3", "Two and two.</think><answer>4</answer>", {"math": 1, "format": 0}),
        ("qwen3", "So it is 4", {"math": 1, "format": 0}),
        ("qwen3", "<think>a</think><think>b</think><answer>1</answer><answer>2</answer>", {"math": 0, "format": 0}),
    ],
)
def test_rewards_see_the_block_that_the_prompt_opened(tiny_model, tmp_path, monkeypatch, template, reply, rewards):
    tokenizer = family_tokenizer(template)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    ids = tokenizer.encode(f"{reply}<|im_end|>", add_special_tokens=False)
    script_replies(monkeypatch, lambda prompt: ids)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "2+2?", "answer": "4"}])
    settings = f"policy.tokenizer.name={tmp_path / 'tokenizer'}", f"data.validation.data_path={data}", NOT_EXACT
    metrics = rl.evaluate(grpo_config(tiny_model("llama"), tmp_path / "run", *settings, "grpo.rewards=[math,format]"))
    assert {name: metrics[f"validation/reward/{name}"] for name in rewards} == rewards
