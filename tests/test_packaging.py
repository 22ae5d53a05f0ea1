"""The wheel, unpacked away from the checkout. CONTRIBUTING.md has the check in a new environment."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_with_its_own_configs_kernels_and_template(tiny_model, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    shipped = tmp_path / "site/nemo_rl_lite/_shipped"
    files = [path.relative_to(ROOT) for name in ("configs", "kernels") for path in (ROOT / name).rglob("*.*")]
    assert [path for path in files if not (shipped / path).exists()] == []
    program = "import sys, nemo_rl_lite.cli as c, nemo_rl_lite.utils.shipped as s; print(s.KERNELS); sys.exit(c.main())"
    settings = [f"policy.model_name={tiny_model('llama')}", "cluster.launcher=local", "logger.wandb_enabled=false"]
    command = [sys.executable, "-c", program, "dpo", "precision=float32", "dpo.max_num_steps=1", "output_dir=run"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([*command, *settings], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(str(shipped))
    assert (tmp_path / "run/report.html").exists()
