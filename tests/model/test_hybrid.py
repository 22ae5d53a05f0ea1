"""Hybrid models where packages of GPU kernels are installed, which transformers finds as it is imported."""

import os
import subprocess
import sys

import pytest

from tests.support.resuming import overrides, results

pytestmark = pytest.mark.long

GPU_ONLY = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Anything()

class Anything:
    __getattr__ = staticmethod(__getattr__)

    def __call__(self, *arguments, **options):
        raise RuntimeError("Expected x.is_cuda() to be true")
"""
WITHOUT_THE_GUARD = "import nemo_rl_lite.model.transforms.hybrid as h; h._replaced_function = lambda _: None; "


@pytest.fixture
def run_with_kernels(tmp_path):
    (tmp_path / "site").mkdir()
    for package in ("fla", "causal_conv1d", "mamba_ssm"):
        (tmp_path / "site" / f"{package}.py").write_text(GPU_ONLY)

    def run(algorithm, model, prelude=""):
        program = f"{prelude}import sys, nemo_rl_lite.cli; sys.exit(nemo_rl_lite.cli.main())"
        settings = overrides(algorithm, model, tmp_path / "run", f"{algorithm}.max_num_steps=1", "precision=float32")
        paths = [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        command = [sys.executable, "-c", program, algorithm, *settings]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("algorithm", "family"), [("dpo", "bamba"), ("grpo", "qwen3.5")])
def test_a_cpu_leaves_the_gpu_kernels_alone(run_with_kernels, tiny_model, tmp_path, algorithm, family):
    done = run_with_kernels(algorithm, tiny_model(family))
    assert (done.returncode, done.stderr) == (0, "")
    assert results(tmp_path / "run")[-1]["train/grad_norm"] > 0


def test_transformers_alone_would_call_them(run_with_kernels, tiny_model):
    assert "is_cuda" in run_with_kernels("dpo", tiny_model("bamba"), WITHOUT_THE_GUARD).stderr
