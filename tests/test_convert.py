"""NeMo RL's configs. The files here are written in its style; NEMO_RL=CHECKOUT also converts its own."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from nemo_rl_lite.cli.nemo_rl.files import read_config
from nemo_rl_lite.config.validate import leaves

BASE = """
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 2
  val_period: 5
  max_val_samples: 7
  normalize_rewards: true
  use_leave_one_out_baseline: true
  advantage_clip_low: -3
  reward_shaping: {enabled: false, overlong_buffer_length: 9}
loss_fn: {truncated_importance_sampling_type: icepop, truncated_importance_sampling_ratio: 4.0}
checkpointing: {enabled: true, checkpoint_dir: results/a, metric_name: "val:accuracy", save_period: 10}
policy:
  model_name: a/b
  precision: bfloat16
  tokenizer: {name: "${policy.model_name}", chat_template: null}
  train_micro_batch_size: 2
  max_total_sequence_length: 100
  dtensor_cfg: {enabled: true, tensor_parallel_size: 2}
  megatron_cfg: {enabled: false, optimizer: {lr: 0.5}, scheduler: {lr_decay_style: cosine}}
  sequence_packing:
    enabled: true
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${add:1,${..train_micro_batch_size}}}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1.0e-6, fused: true}}
  scheduler:
    - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 6}}
    - {name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 50, eta_min: 1.0e-7}}
    - {milestones: [6]}
  generation: {backend: vllm, max_new_tokens: "${policy.max_total_sequence_length}"}
data:
  train: {dataset_name: DeepScaler, split_validation_size: 0.1}
  default: {env_name: math, prompt_file: cot.txt}
logger: {log_dir: "${oc.env:NO_SUCH_VARIABLE}", monitor_gpus: true}
"""


@pytest.fixture
def converted(tmp_path, capsys):
    """Converts a child of BASE, and returns the flat config that the output loads as, and the notes."""

    def convert(child, encoding="utf-8"):
        (tmp_path / "recipes").mkdir(exist_ok=True)
        (tmp_path / "base.yaml").write_text(BASE)
        (tmp_path / "recipes/child.yaml").write_text(f"defaults: ../base.yaml\r\n{child}", encoding)
        assert main(["convert", str(tmp_path / "recipes/child.yaml")]) == 0
        printed = capsys.readouterr()
        (tmp_path / "ours.yaml").write_text(printed.out)
        return dict(leaves(rl.load_config("grpo", file=tmp_path / "ours.yaml").model_dump())), printed.err

    return convert


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parents_and_resolvers_are_followed_and_each_change_is_named(converted, encoding):
    config, notes = converted("policy: {max_total_sequence_length: 200}", encoding)
    want = {
        "output_dir": "results/a",
        "policy.precision": "bfloat16-mixed",
        "policy.tokenizer.chat_template": "passthrough",
        "policy.sequence_packing.train_mb_tokens": 600,
        "policy.generation.max_new_tokens": 200,
        "policy.optimizer.kwargs.lr": 1e-6,
        "policy.scheduler.name": "cosine",
        "policy.scheduler.warmup_steps": 6,
        "policy.scheduler.min_lr": 1e-7,
        "policy.dtensor_cfg.tensor_parallel_size": 2,
        "loss_fn.importance_ratio_mask": "token",
        "loss_fn.importance_ratio_max": 4,
        "grpo.overlong_buffer_fraction": 0,
        "data.train.dataset_name": "agentica-org/DeepScaleR-Preview-Dataset",
        "data.columns.answer": "answer",
        "data.validation_fraction": 0.1,
        "data.validation.max_rows": 7,
        "checkpointing.metric_name": "validation/accuracy",
    }
    assert {key: config[key] for key in want} == want
    named = "chat_template=null", "precision=bfloat16", "standard deviation", "advantage_clip_low=-3", "prompt_file"
    assert [
        word for word in (*named, "fused=True", "NO_SUCH_VARIABLE", "grpo.reward_shaping") if word not in notes
    ] == []
    assert "overlong_buffer_length" not in notes


def test_megatrons_settings_count_when_it_is_on(converted):
    config, notes = converted("policy: {megatron_cfg: {enabled: true}, dtensor_cfg: {enabled: false}}")
    assert (config["policy.optimizer.kwargs.lr"], config["policy.dtensor_cfg.tensor_parallel_size"]) == (0.5, 1)
    assert "there is no Megatron" in notes


def test_data_or_a_reward_that_we_lack_is_never_replaced_by_ours(converted):
    config, notes = converted("data: {_override_: true, train: {dataset_name: puzzles, env_name: sliding}}")
    assert (config["data.train.data_path"], config["grpo.rewards"]) == ("puzzles.train.jsonl", ["sliding.py:reward"])
    assert config["data.validation_fraction"] == 0
    assert "there is no reader for puzzles" in notes


@pytest.mark.parametrize("name", ["null", "'${oc.env:NO_SUCH_VARIABLE}'"])
def test_a_model_that_is_not_named_is_never_replaced_by_ours(converted, name):
    config, notes = converted(f"policy: {{model_name: {name}}}")
    assert config["policy.model_name"] == "/path/to/model"
    assert "it names no model" in notes


@pytest.mark.parametrize("text", [BASE, "defaults: base.yaml", "defaults: [base.yaml]", "defaults: gone.yaml"])
def test_config_points_to_convert(tmp_path, capsys, text):
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "c.yaml").write_text(text)
    assert main(["grpo", "--config", str(tmp_path / "c.yaml")]) == 2
    assert f"`nemo-rl-lite convert {tmp_path / 'c.yaml'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: c.yaml", "lead back to it"),
        ("defaults: gone.yaml", "gone.yaml: no such file"),
        ("ppo: {seed: 1}", "no section of an algorithm"),
        ("sft:\n\tseed: 1", "line 2"),
        ("- a", "expected sections"),
        ("3", "c.yaml"),
        ("sft: {val_period: often}", "another type"),
        ("sft: {seed: -1}", "needs a change before it loads:\nsft.seed"),
    ],
)
def test_a_bad_file_is_one_message(tmp_path, capsys, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert main(["convert", str(tmp_path / "c.yaml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif("NEMO_RL" not in os.environ, reason="needs a checkout of NeMo RL: NEMO_RL=FOLDER")
def test_nemo_rls_own_examples(tmp_path, capsys):
    counts = Counter()
    for path in sorted(Path(os.environ["NEMO_RL"], "examples").rglob("*.yaml")):
        code = main(["convert", str(path)])
        printed = capsys.readouterr()
        algorithm = re.match(r"# nemo-rl-lite (\w+)", printed.out)
        if not algorithm:
            assert "no section of an algorithm" in printed.err
            continue
        assert main([algorithm[1], "--config", str(path), "--cfg", "job"]) == 2
        assert "nemo-rl-lite convert" in capsys.readouterr().err
        policy = read_config(path)["policy"]
        counts["Megatron" if policy.get("megatron_cfg", {}).get("enabled") else "DTensor", code == 0] += 1
        if code == 0:
            (tmp_path / "ours.yaml").write_text(printed.out)
            assert rl.load_config(algorithm[1], file=tmp_path / "ours.yaml").data.train.is_named
            assert yaml.safe_load(printed.out)["policy"]["model_name"] == (policy["model_name"] or "/path/to/model")
        else:
            with capsys.disabled():
                print(path.name, printed.err.partition("error: ")[2])
    with capsys.disabled():
        print(counts)
    assert counts["DTensor", True] >= 9 * counts["DTensor", False]
