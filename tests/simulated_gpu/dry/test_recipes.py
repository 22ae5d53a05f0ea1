"""A rank's step of every size recipe, at full size. Every figure is an estimate."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from nemo_rl_lite.model import observed_dtypes
from nemo_rl_lite.utils.shipped import CONFIGS
from tests.simulated_gpu.dry_run import GB, Workload, dry_run, summary
from tests.support.marks import slow

SIZES = sorted(path.stem for path in CONFIGS.glob("size/*.yaml"))
LEAST_MFU = {"1b-1gpu": 0.42, "8b-1node": 0.5}  # in DPO
PAIRS = Workload()
RECOMPUTING = "policy.dtensor_cfg.activation_checkpointing=true"


def checked(algorithm, *overrides, workload=PAIRS):
    """Dry-runs a job, and checks what must hold of any."""
    result = forked(algorithm, overrides, workload)
    print(f"{algorithm} {' '.join(overrides)}: {summary(result)}")
    assert result["hazards"] == []
    assert result["waits_in_packs"] == []
    assert result["peak"] <= 72 * GB
    assert result["fits"]
    assert result["planned_peak"] == pytest.approx(result["peak"], rel=0.1)
    assert result["planned_step"] == pytest.approx(result["peaks"]["step"], rel=0.1)
    return result


def forked(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(dry_run, *arguments).result()


@pytest.mark.parametrize(
    ("algorithm", "size"),
    [
        *(("grpo", size) for size in SIZES),
        *(("sft", size) if size in LEAST_MFU else slow("sft", size) for size in SIZES),  # DPO's step includes SFT's
    ],
)
def test_a_recipe_fits(algorithm, size):
    result = checked(algorithm, f"size={size}")
    assert result["mfu"] > 0.2  # float32 would give 0.04
    assert result["peaks"].get("diagnosis", 0) < result["peaks"]["step"]


@pytest.mark.parametrize("size", ["1b-1gpu", slow("8b-lora"), slow("9b-hybrid"), "30b-a3b-2nodes", "32b-4nodes"])
def test_a_dpo_recipe_fits(size):
    assert checked("dpo", f"size={size}")["mfu"] >= LEAST_MFU.get(size, 0.2)


def test_the_8b_dpo_recipes_fit_and_fp8_is_the_faster():
    bf16, fp8 = checked("dpo", "size=8b-1node"), checked("dpo", "size=8b-fp8")
    assert bf16["mfu"] >= LEAST_MFU["8b-1node"]
    assert bf16["tokens"] == fp8["tokens"]
    assert bf16["seconds"] / fp8["seconds"] >= 1.15


def test_kto_fits_the_8b_recipe():
    checked("kto", "size=8b-1node")


def test_a_long_system_prompt_stays_within_the_plan():
    checked("dpo", "size=1b-1gpu", workload=Workload(system=2000, prompt=40, reply=12))


@pytest.mark.parametrize(
    "job",
    [
        ("sft", "size=1b-1gpu", "policy.model_name=meta-llama/Llama-3.2-3B", RECOMPUTING),
        ("dpo", "size=8b-1node", "policy.model_name=mistralai/Mistral-7B-v0.1"),
        ("dpo", "size=1b-1gpu", "policy.model_name=google/gemma-3-1b-it"),
    ],
    ids=["Llama", "Mistral", "Gemma"],
)
def test_the_plan_holds_for_a_model_that_no_recipe_names(job):
    checked(*job)


def test_an_all_reduce_hook_that_stays_is_a_hazard(monkeypatch):
    def set_but_never_remove(module, hook, set_hook=observed_dtypes.set_reduction_hook):
        set_hook(module, hook or (lambda _: None))

    monkeypatch.setattr(observed_dtypes, "set_reduction_hook", set_but_never_remove)
    assert forked("sft", ("size=1b-1gpu", "cluster.gpus_per_node=2"), PAIRS)["hazards"]
