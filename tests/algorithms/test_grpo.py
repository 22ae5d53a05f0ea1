"""Whole runs, in process, on the transformers sampler."""

import itertools
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.algorithms.grpo.algorithm import GRPO
from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.optimizer import CompensatedAdamW
from nemo_rl_lite.rollout.episodes import as_groups
from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.shipped import CONFIGS
from nemo_rl_lite.workers.trainer import TrainerWorker
from tests.support.marks import slow
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import grpo_config, read_metrics, start_grpo, trained, write_jsonl
from tests.support.sampling import NOT_EXACT, sample_episodes, script_replies, take_step
from tests.support.tiny import tiny_tokenizer

FUNCTIONS = Path(__file__).parents[1] / "support/user_functions.py"


@pytest.fixture
def run(tiny_model, tmp_path):
    def steps(*overrides, name="run", family="llama"):
        quick = ["grpo.val_at_start=false", "data.validation_fraction=0.02"]
        return read_metrics(trained(grpo_config(tiny_model(family), tmp_path / name, *quick, *overrides)))

    return steps


def column(records, name):
    return [record[f"train/{name}"] for record in records]


@pytest.mark.parametrize("overrides", [slow([]), ["precision=bfloat16"], ["grpo.async_grpo.enabled=true"]], ids=str)
def test_the_reward_rises(run, overrides):
    rewards = column(
        run(
            "grpo.max_num_steps=20", "grpo.num_generations_per_prompt=8", "policy.optimizer.kwargs.lr=1e-2", *overrides
        ),
        "reward",
    )
    assert sum(rewards[-3:]) > 3 * sum(rewards[:3])


def test_metrics_and_samples_have_their_names(run, tmp_path):
    first, last = run(
        f"grpo.rewards=[math,'{FUNCTIONS}:vowels']", "grpo.reward_weights=[1,2]", "grpo.num_logged_samples=5"
    )
    names = ["loss", "grad_norm", "lr", "num_valid_samples", "reward", "reward/math", "reward/vowels", "kl_penalty"]
    names += ["approx_entropy", "truncation_rate", "zero_variance_groups", "token_mult_prob_error", "gen_kl_error"]
    names += ["policy_kl_error", "js_divergence_error", "sampling_importance_ratio", "refit_logprob_max_abs_error"]
    assert {"timing/train/refit", *(f"train/{name}" for name in names)} <= first.keys()
    assert first["train/reward"] == pytest.approx(first["train/reward/math"] + 2 * first["train/reward/vowels"])
    assert (first["train/kl_penalty"], first["train/refit_mismatched_tensors"], first["train/num_valid_samples"]) == (
        0,
        0,
        12,
    )
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert [
        name
        for name in last
        if name.startswith(("train/", "timing/")) and "reward/" not in name and f"`{name}`" not in manual
    ] == []
    samples = read_metrics(tmp_path / "run", "samples.jsonl")
    assert [(sample["step"], sample["weight_version"]) for sample in samples] == [(1, 0)] * 5 + [(2, 1)] * 5
    assert all(s["rewards"]["vowels"] == sum(letter in "aeiou" for letter in s["completion"]) / 3 for s in samples)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_same_seed_gives_the_same_bits(run, tmp_path, asynchronous):
    settings = [f"grpo.async_grpo.enabled={asynchronous}", "grpo.max_num_steps=3"]
    for name, seed in zip("abc", (1, 1, 2), strict=True):
        torch.manual_seed(ord(name))
        records = run(*settings, f"grpo.seed={seed}", "data.shuffle=false", name=name)
    a, b, c = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in "abc")
    assert a == b != c
    assert column(records, "weight_version_lag") == ([0, 1, 1] if asynchronous else [0, 0, 0])
    assert [error > 1.01 for error in column(records, "token_mult_prob_error")] == [False, asynchronous, asynchronous]


def test_asynchronous_runs_are_importance_corrected(run):
    settings = ["grpo.async_grpo.enabled=true", "loss_fn.reference_policy_kl_penalty=0"]
    whole, halved = (
        run(*settings, f"loss_fn.truncated_importance_sampling_ratio={r}", name=str(r))[0] for r in (2, 0.5)
    )
    assert halved["train/grad_norm"] == pytest.approx(whole["train/grad_norm"] / 2, rel=1e-4)


@pytest.mark.parametrize(("kl", "updates", "forwards"), [(0, 1, 1), (0.1, 1, 2), (0.1, 3, 4)])
def test_no_forward_pass_runs_whose_result_is_known_and_a_prompt_is_computed_once(
    tiny_model, tmp_path, monkeypatch, kl, updates, forwards
):
    settings = [f"loss_fn.reference_policy_kl_penalty={kl}", f"grpo.updates_per_rollout={updates}", NOT_EXACT]
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path, *settings)) as grpo:
        packs, forward, sampled = [], LogprobModel.forward, []
        monkeypatch.setattr(
            LogprobModel, "forward", lambda self, pack, *rest: packs.append(pack) or forward(self, pack, *rest)
        )
        grpo.sampler._engines.worker.model.register_forward_pre_hook(lambda _, inputs: sampled.append(inputs[0].shape))
        assert (take_step(grpo)["train/clip_fraction"] > 0) == (updates > 1)
    assert len(packs) == forwards
    assert [segment.parent for segment in packs[0].segments[:4]] == [None, 0, 0, 0]  # their opening, and three prompts
    assert sum(segment.parent in (None, 0) for segment in packs[0].segments) - 1 == sampled[0][0] == 3
    assert {shape[1] for shape in sampled[1:]} == {1}


@pytest.mark.parametrize("recipe", sorted(path.stem for path in CONFIGS.glob("recipe/*.yaml")))
def test_each_recipe_trains(run, recipe):
    assert all(
        norm > 0
        for norm in column(run(f"recipe={recipe}", "policy.generation.stop_strings=[a,e,i,o,u,s,t]"), "grad_norm")
    )


def test_an_update_that_is_skipped_is_named_and_the_others_count(run, monkeypatch, capsys):
    norms, gradient_norm = iter([None, math.nan, None]), CompensatedAdamW.gradient_norm
    monkeypatch.setattr(CompensatedAdamW, "gradient_norm", lambda own: next(norms, None) or gradient_norm(own))
    run("grpo.updates_per_rollout=3", "grpo.val_at_start=false")
    said = capsys.readouterr().out
    assert "Step 1 skipped update 2 of 3, for a gradient that is not finite, and applied the rest" in said
    assert "changed nothing" not in said


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mistral", "mixtral", "bamba"])
def test_other_families_sample_what_the_trainer_scores(run, tmp_path, family):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hello there " * n} for n in range(1, 8)])
    records = run(f"data.train.data_path={path}", family=family)
    assert max(column(records, "token_mult_prob_error")) < 1.0002


def test_dynamic_sampling_fills_the_batch_with_groups_that_vary(run):
    settings = [f"grpo.rewards=['{FUNCTIONS}:only_even_rows']", "grpo.num_prompts_per_step=6", "grpo.max_num_steps=1"]
    (plain,), (dynamic,) = (run(*settings, f"grpo.use_dynamic_sampling={on}", name=str(on)) for on in (False, True))
    assert plain["train/num_valid_samples"] == dynamic["train/num_valid_samples"] == 24
    assert plain["train/zero_variance_groups"] > 0
    assert dynamic["train/grad_norm"] > plain["train/grad_norm"]


def test_overlong_filtering_trains_only_on_what_finished(run):
    (record, _) = run("grpo.overlong_filtering=true", "policy.generation.stop_strings=[a,e,i,o,u,s,t]")
    assert 0 < record["train/truncation_rate"] < 1
    assert record["train/num_valid_samples"] == round(12 * (1 - record["train/truncation_rate"]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_rewards_change_nothing(run, tiny_model, tmp_path, capsys, dynamic):
    records = run(f"grpo.rewards=['{FUNCTIONS}:constant']", f"grpo.use_dynamic_sampling={dynamic}")
    assert column(records, "zero_variance_groups") == [1, 1]
    assert ("Step 2 made no update" in capsys.readouterr().out) == dynamic
    assert torch.equal(
        *(stock_model(folder).lm_head.weight for folder in (tmp_path / "run/model", tiny_model("llama")))
    )


def test_only_the_models_own_sampled_ids_are_scored_over_several_turns(tiny_model, tmp_path):
    settings = [
        f"grpo.environment='{FUNCTIONS}:echo'",
        "grpo.max_rollout_turns=3",
        "policy.generation.max_new_tokens=60",
    ]
    tokenizer, model = tiny_tokenizer(), stock_model(tiny_model("llama"))
    with start_grpo(
        grpo_config(tiny_model("llama"), tmp_path, *settings, "policy.generation.stop_strings=[a,e,i,o,u,s,t]")
    ) as grpo:
        episodes = sample_episodes(grpo, 8)
        metrics = take_step(grpo)
    assert metrics["train/avg_turns_per_sample"] > 2
    assert metrics["train/token_mult_prob_error"] < 1.0002
    (group,) = as_groups(episodes)
    for ids, mask, episode in zip(group.continuations, group.masks, episodes, strict=True):
        runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
        scored = [tokenizer.decode([token for token, _ in run]) for is_scored, run in runs if is_scored]
        said = [turn["content"] for turn in episode.messages[len(episode.prompt.messages) :: 2]]
        assert len(scored) == episode.turns
        assert [text.removesuffix("<|im_end|>") for text in scored] == said
    is_retokenized_otherwise = []
    for episode in episodes:
        (branch,) = episode.branches
        tokens = branch.tokens.tolist()
        is_retokenized_otherwise.append(tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False) != tokens)
        expected = stock_logprobs(model, episode.prompt.ids, tokens)[branch.sampled.tolist()]
        assert branch.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert any(is_retokenized_otherwise)


@pytest.mark.parametrize("ending", [[2], []], ids=["closed by the model", "cut at a stop string"])
def test_the_tool_example_gives_the_templates_tokens(tiny_model, tmp_path, monkeypatch, ending):
    tokenizer, seen = tiny_tokenizer(), []

    def reply_to(prompt):
        seen.append(prompt)
        reply = "12" if "Result: 12<" in tokenizer.decode(prompt) else "calc(3 * 4)"
        return tokenizer.encode(reply, add_special_tokens=False) + ending

    script_replies(monkeypatch, reply_to)
    monkeypatch.chdir(tmp_path)
    settings = ["cluster.launcher=local", "logger.wandb_enabled=false", "output_dir=run", "grpo.max_num_steps=1"]
    monkeypatch.setattr(sys, "argv", ["", f"policy.model_name={tiny_model('llama')}", NOT_EXACT, *settings])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/run_tool_use.py"), run_name="__main__")
    sample = read_metrics(tmp_path / "run", "samples.jsonl")[0]
    assert [*(turn["content"] for turn in sample["prompt"][-2:]), sample["completion"]] == [
        "calc(3 * 4)",
        "Result: 12",
        "12",
    ]
    assert tokenizer.apply_chat_template(sample["prompt"], add_generation_prompt=True).input_ids in seen


@pytest.mark.parametrize(
    ("overrides", "fault", "advice"),
    [
        (
            ["policy.generation.vllm_cfg.precision=bfloat16"],
            None,
            "dtype. Try policy.generation.vllm_cfg.precision=float32\n",
        ),
        (
            ["precision=bfloat16-mixed", "policy.generation.vllm_cfg.precision=float32"],
            None,
            "dtype. Try policy.precision=float32\n",
        ),
        (
            ["grpo.async_grpo.enabled=true", "grpo.max_num_steps=3"],
            None,
            "weights. Try a lower policy.optimizer.kwargs.lr or",
        ),
        ([NOT_EXACT], "another activation", "remainder. Try policy.generation.backend=vllm"),
    ],
    ids=["sampler's dtype", "trainer's dtype", "lag", "different computation"],
)
def test_a_high_error_is_given_its_cause_once_and_the_run_is_not_disturbed(
    run, monkeypatch, capsys, overrides, fault, advice
):
    if fault:
        load = TransformersEngine.load

        def load_with_gelu(engine, config):
            report = load(engine, config)
            engine.model.model.layers[0].mlp.act_fn = torch.nn.GELU()
            return report

        monkeypatch.setattr(TransformersEngine, "load", load_with_gelu)
    explained, quiet = (
        run(*overrides, f"grpo.logprob_error_threshold={limit}", name=str(limit)) for limit in (1.001, 99)
    )
    printed = capsys.readouterr().out
    warnings = [line for line in printed.splitlines() if "Warning" in line and "replies are cut off" not in line]
    assert len(warnings) == printed.count(f"The main cause is {advice}") == 1
    assert ("  weights: 0 (" in printed) == (not advice.startswith("weights"))
    assert column(explained, "grad_norm") == column(quiet, "grad_norm")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), ValueError("no luck")], ids=repr)
def test_a_diagnosis_that_fails_only_warns(run, monkeypatch, capsys, error):
    def fail(*_):
        raise error

    sampler = "policy.generation.vllm_cfg.precision=bfloat16"
    quiet = run(sampler, "grpo.logprob_error_threshold=99", name="quiet")
    monkeypatch.setattr(LogprobModel, "computing_in", fail)
    assert column(run(sampler, name="warned"), "grad_norm") == column(quiet, "grad_norm")
    assert capsys.readouterr().out.count("Its cause could not be measured") == 1


def test_a_mismatch_is_on_record_before_it_stops_the_run(run, tmp_path, monkeypatch):
    load = TransformersEngine.load_bucket
    monkeypatch.setattr(TransformersEngine, "load_bucket", lambda e, bucket: e.version == 1 or load(e, bucket))
    with pytest.raises(RunError, match=r"in 20 tensor\(s\): model.embed_tokens.weight, "):
        run()
    assert column(read_metrics(tmp_path / "run"), "refit_mismatched_tensors") == [0, 20]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["policy.generation.backend=vllm"], "needs a process of its own"),
        (["policy.generation.cpu_replicas=2"], "one colocated sampler"),
        (["policy.generation.vllm_cfg.tensor_parallel_size=2"], "the backend is transformers"),
        (["policy.train_global_batch_size=5"], "^policy.train_global_batch_size: .* whole rollout of 12"),
        (["grpo.num_generations_per_prompt=1"], "greater than or equal to 2"),
        (["grpo.reward_weights=[1,2]"], "2 entries for 1 reward"),
        (["grpo.max_rollout_turns=2"], "set both or neither"),
        (["grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=false"], "older weights"),
        (["policy.generation.temperature=0"], "policy.generation.temperature: should be"),
        (["recipe=ppo"], "should be one of cispo, dapo, .* gspo"),
        (["grpo.rewards=[math]", "data.train.data_path=rows.jsonl"], r"line \d: 'Paris'"),
        (
            ["grpo.rewards=[math]", "data.train.data_path=rows.jsonl", "data.columns.answer=gold"],
            "line 1: field 'gold'",
        ),
    ],
)
def test_bad_input_is_refused(run, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [{"question": f"Capital {n}?", "answer": "Paris"} for n in range(3)])
    with pytest.raises(InputError, match=message):
        run(*overrides)
    assert not (tmp_path / "run").exists()


NO_KL = "loss_fn.reference_policy_kl_penalty=0"


@pytest.fixture
def backward_passes(monkeypatch):
    """Lists the number of sequences in each pack that gets a backward pass. Filler has none."""
    counts = []
    train = TrainerWorker._forward_backward

    def counting(self, model, pack, *others):
        counts.append(len(pack.members))
        return train(self, model, pack, *others)

    monkeypatch.setattr(TrainerWorker, "_forward_backward", counting)
    return counts


@pytest.mark.parametrize("reward", ["only_even_rows", "constant"])
def test_skipping_groups_without_an_advantage_changes_no_result(run, tmp_path, monkeypatch, backward_passes, reward):
    settings = [NO_KL, f"grpo.rewards=['{FUNCTIONS}:{reward}']", "grpo.num_prompts_per_step=6", "grpo.max_num_steps=1"]
    settings += ["grpo.updates_per_rollout=2", "policy.optimizer.kwargs.weight_decay=0.5"]
    (skipping,) = run(*settings, name="skipping")
    assert skipping["train/zero_variance_groups"] > 0
    assert sum(backward_passes) == round(2 * 24 * (1 - skipping["train/zero_variance_groups"]))

    monkeypatch.setattr(GRPO, "_without_gradient", lambda *_: set())
    (whole,) = run(*settings, name="whole")
    for name in filter(lambda name: name.startswith("train/"), whole):
        assert skipping[name] == pytest.approx(whole[name], rel=1e-3, abs=1e-5), name
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("skipping", "whole")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_with_a_kl_term_every_group_gets_a_backward_pass(run, backward_passes):
    run(f"grpo.rewards=['{FUNCTIONS}:constant']", "loss_fn.reference_policy_kl_penalty=0.1", "grpo.max_num_steps=1")
    assert sum(backward_passes) == 12
