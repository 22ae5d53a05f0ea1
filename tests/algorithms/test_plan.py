"""`nemo-rl-lite plan`, and what a run checks of it. tests/simulated_gpu/dry holds its GPU memory to a dry run's."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli import main
from nemo_rl_lite.runner import planning
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.shipped import CONFIGS
from tests.simulated_gpu.models import MODELS, save_config
from tests.support.resuming import run

GIB = 2**30
QWEN_8B_WEIGHTS = 8_190_735_360


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The words that plan a job. A recipe's model is replaced by a folder that holds its config and nothing else."""
    monkeypatch.chdir(tmp_path)

    def words(algorithm, size, *more):
        (name,) = (name for name in MODELS if name in (CONFIGS / f"size/{size}.yaml").read_text())
        return ["plan", algorithm, f"size={size}", f"policy.model_name={save_config(name, tmp_path / 'model')}", *more]

    return words


@pytest.fixture
def plan(command, capsys):
    def as_json(*arguments):
        assert main([*command(*arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


def test_the_parts_are_what_arithmetic_gives_and_nothing_is_written(plan, tmp_path):
    result = plan("sft", "8b-1node", "sft.max_num_steps=1000", "checkpointing.keep_top_k=2")
    parts, whole = result["parts_gib"], QWEN_8B_WEIGHTS / GIB
    expected = {"weights": 4 * whole / 8, "gradients": 4 * whole / 8, "optimizer": 8 * whole / 8, "reference": 0}
    assert {name: parts["training"][name] for name in expected} == pytest.approx(expected, abs=1e-3)
    root = (2 * 151936 + 1) * 4096 / GIB
    phases = {"load": 4 * root, "save": 12 * whole, "export": 5e9 / GIB + 4 * root}
    assert {name: parts["host"][name] for name in phases} == pytest.approx(phases, abs=1e-3)
    assert result["disk_gib"] == pytest.approx((3 * 12 + 4) * whole, abs=1e-3)
    assert result["gpu_peak_gib"] == pytest.approx(sum(parts["training"].values()), abs=1e-2)
    assert result["host_peak_gib"] > phases["save"]
    assert (result["fits"], result["advice"]) == (True, [])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("size", sorted(path.stem for path in CONFIGS.glob("size/*.yaml")))
def test_a_recipe_names_the_host_memory_that_its_hungriest_algorithm_needs(plan, size, monkeypatch):
    def measure_once(*arguments, measure=planning.measure_model):
        measured[:] = measured or [measure(*arguments)]  # host memory does not depend on what the algorithm changes
        return measured[0]

    measured = []
    monkeypatch.setattr(planning, "measure_model", measure_once)
    algorithms = SCHEMAS.keys() - {"distillation"}  # whose needs depend on a teacher, which no recipe names
    needed = max(plan(algorithm, size)["host_peak_gib"] for algorithm in algorithms)
    (named,) = re.findall(r"(\d+) GiB of host memory", (CONFIGS / f"size/{size}.yaml").read_text())
    assert needed <= int(named) <= needed + 10


@pytest.mark.parametrize(
    "job",
    [
        ("dpo", "8b-1node", "cluster.gpus_per_node=2"),
        ("dpo", "1b-1gpu", "--gpu-memory=24"),
        ("sft", "8b-1node", "policy.dtensor_cfg.activation_checkpointing=false", "precision=float32"),
        ("grpo", "8b-1node", "policy.generation.vllm_cfg.gpu_memory_utilization=0.2"),
        ("grpo", "8b-lora", "--gpu-memory=24"),
    ],
    ids=" ".join,
)
def test_each_advice_makes_a_job_fit(plan, job):
    result = plan(*job)
    assert not result["fits"]
    assert result["advice"]
    assert all(plan(*job, *changes)["fits"] for changes in result["advice"])


def test_the_text_names_each_part_and_the_keys(command, capsys):
    assert main(command("grpo", "8b-1node", "--gpu-memory", "16")) == 0
    text = capsys.readouterr().out
    parts = "weights", "optimizer", "activations", "KV cache", "at load", "at save", "at export", "checkpoints"
    assert [part for part in parts if part not in text] == []
    assert "tensor_parallel_size=2" in text


@pytest.mark.parametrize("amount", ["0", "-1", "nan", "inf", "80GB", ""])
def test_a_gpu_size_that_is_no_number_of_gib_is_refused(capsys, amount):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "dpo", f"--gpu-memory={amount}"])
    assert "should be a number of GiB" in capsys.readouterr().err


@pytest.mark.parametrize("bad", ["policy.model_name=./nowhere", "policy.dtensor_cfg.tensor_parallel_size=3"])
def test_a_job_that_could_not_start_is_refused(command, capsys, bad):
    assert main(command("dpo", "8b-1node", bad)) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_runs_files_are_as_large_as_planned(tiny_model, tmp_path, capsys):
    folder = run("sft", tiny_model("deep llama"), tmp_path / "run", "sft.max_num_steps=1")
    (planned,) = re.findall(r"^Plan, estimated: .* (\S+) GiB of disk$", capsys.readouterr().out, re.MULTILINE)
    written = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    assert float(planned) * GIB == pytest.approx(written, rel=0.03)


def test_a_run_is_refused_a_full_disk_and_warned_of_a_small_one(tiny_model, tmp_path, monkeypatch, capsys):
    def run_with(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=GIB, free=free))
        return run("sft", tiny_model("llama"), tmp_path / "run", "checkpointing.save_period=3")

    with pytest.raises(InputError, match="a checkpoint takes"):
        run_with(200_000)
    assert "Loading the weights" not in capsys.readouterr().out
    assert (run_with(500_000) / "model").exists()
    assert "checkpointing.keep_top_k" in capsys.readouterr().out
