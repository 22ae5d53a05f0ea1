import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms.dpo.config import DPOConfig
from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli import main
from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.utils.shipped import CONFIGS
from tests.support.runs import PRECISIONS, read_metrics, write_jsonl

LOCAL = ["cluster.launcher=local", "logger.wandb_enabled=false"]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command that must be refused, and returns its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        assert main(["dpo", *LOCAL, *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert not Path("outputs").exists()
        return line

    return run


def test_defaults_are_the_schemas_and_every_key_can_be_overridden():
    assert load_configs([], algorithm="dpo") == load_configs([], CONFIGS / "dpo.yaml", algorithm="dpo") == [DPOConfig()]
    overrides = [f"{key}={json.dumps(value)}" for key, value in leaves(DPOConfig().model_dump(mode="json"))]
    assert load_configs(overrides, algorithm="dpo") == [DPOConfig()]
    (config,) = load_configs(
        ["policy.tokenizer.chat_template_kwargs.think=false", "+data.train.data_path=[a,b]"], algorithm="dpo"
    )
    assert (config.policy.tokenizer.chat_template_kwargs, config.data.train.data_path) == ({"think": False}, ["a", "b"])


@pytest.mark.parametrize(
    ("algorithm", "precision"), [("sft", "float32"), ("dpo", "bfloat16-mixed"), ("grpo", "bfloat16")]
)
def test_each_algorithm_has_its_precision_and_its_help(algorithm, precision, capsys):
    defaults = SCHEMAS[algorithm](data={"train": {"data_path": "a"}})

    def typed(value):
        return "'" + value.replace("'", r"\'") + "'" if isinstance(value, str) else json.dumps(value)

    overrides = [f"{key}={typed(value)}" for key, value in leaves(defaults.model_dump(mode="json"))]
    assert load_configs(overrides, algorithm=algorithm) == [defaults]
    with pytest.raises(SystemExit):
        main([algorithm, "--help"])
    assert f"policy.precision={precision}\n" in capsys.readouterr().out


def test_the_built_in_tasks_defaults_yield_to_the_users_and_leave_with_the_task(tmp_path):
    (tmp_path / "c.yaml").write_text("policy: {generation: {max_new_tokens: 7}}")
    cases = [([], None), ([], tmp_path / "c.yaml"), (["data.train.data_path=a"], None)]
    configs = [load_configs(["recipe=dr_grpo", *words], file, algorithm="grpo")[0] for words, file in cases]
    assert [config.loss_fn.fixed_length_normalizer for config in configs] == [12, 7, 256]


@pytest.mark.parametrize("typed", ["1.50", "007", "no", "1e5", "true", "12:30", "2026-01-02", "1_000"])
def test_text_is_taken_as_typed_and_keys_in_any_case(tmp_path, typed):
    (tmp_path / "c.yaml").write_text(
        f'Data:\n  "System_Prompt ": {typed}\n  columns: {{Prompt: {typed}}}\nDPO: {{seed: 010}}'
    )
    overrides = [f"data.system_prompt={typed}", f"data.columns.prompt={typed}", "dpo.seed=10"]
    for (config,) in (load_configs([], tmp_path / "c.yaml", algorithm="dpo"), load_configs(overrides, algorithm="dpo")):
        assert (config.data.system_prompt, config.data.columns, config.dpo.seed) == (typed, {"prompt": typed}, 10)


def test_preview_marks_the_scored_tokens_and_needs_no_weights(tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"messages": [{"role": role, "content": f"\x1b{role}"} for role in ("user", "assistant") * 2]}]
    settings = [f"policy.model_name={folder}", f"data.train.data_path={write_jsonl(tmp_path / 'a.jsonl', rows)}"]
    assert main(["preview", "sft", *settings]) == 0
    printed = capsys.readouterr().out
    assert "read as conversations (messages)" in printed
    assert re.findall(r"^ +(\w+) +\d+  '(.*)'$", printed, re.MULTILINE)[1:] == [
        ("SCORED", r"\x1bassistant<|im_end|>\n"),
        ("context", r"<|im_start|>user\n\x1buser<|im_end|>\n<|im_start|>assistant\n"),
        ("SCORED", r"\x1bassistant<|im_end|>\n"),
    ]
    for algorithm, label in (("dpo", "SCORED, rejected"), ("grpo", "answer")):
        assert main(["preview", algorithm, settings[0]]) == 0
        assert f" {label} " in capsys.readouterr().out


@pytest.mark.parametrize("key", ["precision", "policy.precision"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_precision_is_a_group_and_a_key_and_beats_the_file(tmp_path, key, precision):
    (tmp_path / "c.yaml").write_text("policy: {precision: bfloat16}")
    assert load_configs([f"{key}={precision}"], tmp_path / "c.yaml", algorithm="dpo")[0].policy.precision == precision


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_lies_between_defaults_and_overrides(tmp_path, encoding):
    (tmp_path / "parent.yaml").write_text("dpo: {seed: 1, val_period: 1, max_num_epochs: 3}")
    text = "defaults: [parent, precision: float32, _self_]\r\ndpo: {seed: 2, val_period: 2}\r\n"
    (tmp_path / "c.yaml").write_bytes((text + "policy: {optimizer: {kwargs: {lr: 1e-4}}}").encode(encoding))
    (config,) = load_configs(["dpo.seed=7"], tmp_path / "c.yaml", algorithm="dpo")
    assert (config.dpo.seed, config.dpo.val_period, config.dpo.max_num_epochs) == (7, 2, 3)
    assert (config.policy.precision, config.policy.optimizer.kwargs.lr) == ("float32", 1e-4)


@pytest.mark.parametrize("text", [r"costs \${x}: é", "1e5", "no", r"a\b"])
def test_a_printed_config_reads_back_the_same(tmp_path, capsys, text):
    override = f"data.system_prompt='{text}'"
    assert main(["dpo", "--cfg", "job", override]) == 0
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out)
    assert (
        load_configs([], tmp_path / "c.yaml", algorithm="dpo")
        == load_configs([override], algorithm="dpo")
        != [DPOConfig()]
    )


def test_multirun_gives_each_run_a_folder_a_name_a_group_and_a_row(tiny_model, tmp_path, capsys):
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}", "dpo.max_num_steps=1"]
    assert main(["dpo", "--multirun", *LOCAL, *settings, "policy.optimizer.kwargs.lr=1e-3,2e-3"]) == 0
    assert [read_metrics(tmp_path / run)[-1]["train/lr"] for run in "01"] == [1e-3, 2e-3]
    config = yaml.safe_load((tmp_path / "1/config.yaml").read_text())
    assert config["output_dir"] == str(tmp_path / "1")
    assert (config["logger"]["wandb"]["name"], config["logger"]["wandb"]["group"]) == ("lr=0.002", tmp_path.name)
    loss = f"{read_metrics(tmp_path / '1')[-1]['validation/loss']:.4f}"
    assert capsys.readouterr().out.splitlines()[-2].split() == ["1", "lr=0.002", "validation/loss", loss, "1", loss]


def test_a_run_that_fails_does_not_end_its_sweep(tiny_model, tmp_path, capsys):
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}", "dpo.max_num_steps=5"]
    assert main(["dpo", "--multirun", *LOCAL, *settings, "policy.optimizer.kwargs.lr=1e30,1e-3"]) == 1
    printed = capsys.readouterr()
    assert [line.endswith("Failed.") for line in printed.out.splitlines()[-3:-1]] == [True, False]
    assert "1 of the sweep's 2 runs failed" in printed.err
    assert (tmp_path / "1/model").exists()


@pytest.mark.parametrize(
    ("algorithm", "key", "ours"),
    [
        ("dpo", "dpo.beta", "dpo.reference_policy_kl_penalty"),
        ("grpo", "beta", "loss_fn.reference_policy_kl_penalty"),
        ("kto", "beta", "kto.beta"),
        ("dpo", "policy.optimizer.kwargs.beta", "policy.optimizer.kwargs.betas"),
        ("dpo", "model", "policy.model_name"),
        ("dpo", "lora_r", "policy.dtensor_cfg.lora_cfg.dim"),
        ("sft", "policy.lora.enabled", "policy.dtensor_cfg.lora_cfg.enabled"),
        ("sft", "epochs", "sft.max_num_epochs"),
        ("sft", "max_steps", "sft.max_num_steps"),
        ("sft", "dpo.max_num_steps", "sft.max_num_steps"),
        ("sft", "warmup_ratio", "policy.scheduler.warmup_ratio"),
        ("grpo", "temprature", "policy.generation.temperature"),
        ("grpo", "trainer.nnodes", "cluster.num_nodes"),
        ("sft", "beta", None),
        ("sft", "temperature", None),
        ("sft", "neftune_noise_alpha", None),
        ("sft", "packing", None),
        ("sft", "enabled", None),
        ("dpo", "dpo.tau", None),
        ("dpo", "debug", None),
    ],
)
def test_a_suggestion_helps_or_is_not_made(algorithm, key, ours):
    with pytest.raises(rl.InputError) as failure:
        rl.load_config(algorithm, f"{key}=1")
    assert str(failure.value).endswith(f" {ours}" if ours else "; --help lists the keys")


def test_all_of_a_configs_problems_are_reported_at_once():
    words = "precision=fp8 dpo.seed a.b=1 a.c=2 dpo.loss_type=ipo dpo.label_smoothing=0.1 dpo.sead=1 data.shuffle=3"
    with pytest.raises(rl.InputError) as failure:
        rl.load_config("dpo", *words.split())
    parts = "precision=fp8", "write KEY=VALUE", "a.b", "a.c", "label_smoothing is for", "dpo.sead", "data.shuffle"
    lines = str(failure.value).splitlines()
    assert [sum(part in line for line in lines) for part in parts] == [1] * len(lines) == [1] * 7


@pytest.mark.parametrize("text", ["it's ${x}, \\'a\\", "1e5", "null", "{{ a }}\n[é]", ""])
def test_a_dict_of_overrides_keeps_its_values_and_its_place(text):
    values = {"data.system_prompt": text, "precision": "float32", "dpo": {"seed": 3}, "policy.max_grad_norm": None}
    values |= {"data.train.sources": [{"data_path": Path("a b"), "weight": 1e-5}], "logger.wandb.tags": ("a", "b,c")}
    config = rl.load_config("dpo", "dpo.seed=1", "dpo.val_period=1", values, "dpo.val_period=2")
    assert (config.data.system_prompt, config.policy.precision, config.policy.max_grad_norm) == (text, "float32", None)
    assert (config.dpo.seed, config.dpo.val_period, config.logger.wandb.tags) == (3, 2, ["a", "b,c"])
    assert (config.data.train.sources[0].data_path, config.data.train.sources[0].weight) == ("a b", 1e-5)


def test_nothing_heavy_is_imported_before_the_config_is_checked():
    program = (
        "import sys, nemo_rl_lite.cli as c; c.main(['dpo', 'a=1']); print({'torch', 'ray', 'wandb'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("policy.precison=float32", "unknown key policy.precison; the nearest is policy.precision$"),
        ("polcy.optimizer.kwargs.lr=1", "nearest is policy.optimizer.kwargs.lr$"),
        ("+policy.lr=1", "nearest is policy.optimizer.kwargs.lr$"),
        ("max_num_steps=1", "nearest is dpo.max_num_steps$"),
        ("policy.precision=fp16", "policy.precision: should be 'float32', .* got 'fp16'"),
        ("precision=fp16", "should be one of bfloat16, "),
        ("dpo.max_num_steps=0", "dpo.max_num_steps: should be greater"),
        ("dpo.max_num_steps=true", "should be a number"),
        ("policy.optimizer.kwargs.lr=nan", "policy.optimizer.kwargs.lr: should be"),
        ("data.train=a.jsonl", "data.train is a section.* data.train.data_path"),
        ("data.train.data_path=[]", "data.train.data_path: "),
        ("data.columns.question=q", "data.columns: should be 'messages'"),
        ("data.encoding=klingon", "data.encoding: should be a text encoding"),
        ("data.train.split=test", "dataset_name names one"),
        ("dpo={loss_type:ipo,label_smoothing:0.1}", "label_smoothing is for the losses sigmoid and simpo"),
        ("dpo={loss_type:orpo,reference:offloaded}", "orpo has no reference"),
        ("dpo.seed=1,2", "need --multirun"),
        ("dpo.seed", "write KEY=VALUE"),
        ("dpo.seed=${nowhere}", "nowhere"),
        ("hydra.run.dir=a", "output_dir sets"),
        ("cluster.cpu_workers_per_node=2", "launcher=local runs one worker"),
        ("--config=none.yaml", "none.yaml: no such file"),
        ("policy.model_name=nobody/nothing", "policy.model_name: 'nobody/nothing' is no folder or readable hub id"),
        ("policy.model_name=.", "holds no model"),
    ],
)
def test_a_bad_argument_is_one_message(refusal, argument, message):
    assert re.search(message, refusal(argument))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dpo:\n  seed: 1\n  seed: 2", "c.yaml, line 3: not valid YAML: found duplicate key seed"),
        ("dpo:\n\tseed: 1", "c.yaml, line 2: not valid YAML"),
        ("policy: {scheduler: [{name: a}]}", "use policy.scheduler.name"),
        ("- a", "expected sections"),
        ("", "expected sections"),
        ("dpo: {sead: 1}", "nearest is dpo.seed"),
        ("defaults: [absent, _self_]", "absent"),
    ],
)
def test_a_bad_config_file_is_one_message(refusal, text, message):
    Path("c.yaml").write_text(text)
    assert message in refusal("--config", "c.yaml")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.train.data_path=none.jsonl", "data.train.data_path: no such file: none.jsonl"),
        ("data.validation.data_path=none.jsonl", "data.validation.data_path: no such file"),
        ("data.train.data_path=bad.jsonl", r"bad.jsonl, line 1: field 'chosen': missing"),
        ("data.train.data_path=bad.jsonl", r"The row has '\x1b[2J[red]'"),
        ("output_dir=bad.jsonl/run", "is not a folder that can be written to"),
        ("policy.tokenizer.name=nobody/nothing", "policy.tokenizer.name: no tokenizer"),
        ("policy.tokenizer.chat_template=none.jinja", "none.jinja: no such file"),
    ],
)
def test_bad_input_is_one_message(refusal, tiny_model, argument, message):
    write_jsonl(Path("bad.jsonl"), [{"\x1b[2J[red]": "a"}])
    assert message in refusal(f"policy.model_name={tiny_model('llama')}", argument)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if name != "model.norm.weight"}, folder / "model.safetensors"
    )


def edit_config(**changes):
    return lambda f: (f / "config.json").write_text(json.dumps(json.loads((f / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_weight, "lacks 1 of its weights, such as model.norm.weight"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer"),
        (edit_config(model_type="t5"), "not a causal language model"),
        (edit_config(model_type="unheard_of"), "unheard_of"),
        (edit_config(vocab_size=10), "the model has only 10 tokens"),
        (edit_config(quantization_config={"quant_method": "awq"}), "is quantized"),
    ],
)
def test_a_bad_model_is_one_message(refusal, tiny_model, damage, message):
    damage(Path(shutil.copytree(tiny_model("llama"), "damaged")))
    assert message in refusal("policy.model_name=damaged")
