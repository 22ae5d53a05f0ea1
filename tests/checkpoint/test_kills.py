"""SIGKILL at random moments. Every step is saved, so that many of them fall within a save."""

import multiprocessing
import random
import time

import psutil
import pytest

from nemo_rl_lite.cli import main
from tests.support.resuming import assert_same_run, overrides, run

STARTER = multiprocessing.get_context("forkserver")  # which imports torch once for all starts
STARTER.set_forkserver_preload(
    ["nemo_rl_lite.algorithms.grpo.algorithm", "nemo_rl_lite.algorithms.dpo.algorithm", "nemo_rl_lite.cli"]
)


def latest_step(folder):
    return max((int(p.name[5:]) for p in folder.glob("checkpoints/step_*") if p.name[5:].isdigit()), default=0)


def kill_whole_run(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("algorithm", "kills", "settings"),
    [
        ("grpo", 8, ["grpo.async_grpo.enabled=true"]),
        pytest.param("grpo", 50, ["grpo.async_grpo.enabled=true"], marks=pytest.mark.slow),
        pytest.param("dpo", 50, ["cluster.launcher=ray", "cluster.cpu_workers_per_node=2"], marks=pytest.mark.slow),
    ],
    ids=["short", "50 in process", "50 on ray"],
)
@pytest.mark.long
def test_kills_lose_nothing(tiny_model, tmp_path, algorithm, kills, settings):
    rng, folder = random.Random(0), tmp_path / "run"
    settings = [*settings, "checkpointing.save_period=1", f"{algorithm}.max_num_epochs={kills + 2}"]
    command = [algorithm, *overrides(algorithm, tiny_model("llama"), folder, *settings)]
    within_saves, reached = 0, []
    for _ in range(kills):
        (process := STARTER.Process(target=main, args=(command,))).start()
        try:
            # A moment in start-up, within a save, or within the next few steps.
            moment, before, stale = rng.choice("abbcc"), latest_step(folder), set(folder.glob("checkpoints/*"))
            if moment == "b":
                wait_for(lambda stale=stale: set(folder.glob("checkpoints/*partial*")) - stale, process)
            elif moment == "c":
                wait_for(lambda before=before: latest_step(folder) > before, process)
            time.sleep(rng.uniform(0, {"a": 1.0, "b": 0.02, "c": 0.25}[moment]))
        finally:
            kill_whole_run(process.pid)
            process.join()
        assert process.exitcode == -9
        within_saves += bool(set(folder.glob("checkpoints/*partial*")) - stale)
        reached.append(latest_step(folder))
    print(f"{within_saves} of {kills} kills fell within a save; the latest checkpoints were {reached}")
    assert within_saves >= kills // 4
    assert reached == sorted(reached)
    assert reached[-1] > 0
    finished = run(algorithm, tiny_model("llama"), folder, *settings)
    assert_same_run(finished, run(algorithm, tiny_model("llama"), tmp_path / "unbroken", *settings))
    assert len(list(folder.glob("checkpoints/*"))) == 2
