"""Prints what GRPO loses when a slow reward holds up one episode in 16, on a tiny random model.

With `--baseline FOLDER`, asynchronous training is also compared with the faster mode of the checkout in that folder.
Further arguments are run_grpo.py's overrides, such as `cluster.launcher=ray`.
"""

import argparse
import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from random_model import save_random_model

import nemo_rl_lite as rl

PROMPTS = 4
GENERATIONS = 8
ONE_IN = 16
AGE = 4
ASYNCHRONOUS = "grpo.async_grpo.enabled=true"
Records = list[dict[str, float]]  # each step's metrics

_calls = itertools.count(1)


async def held_up(prompt: Any, completion: str, row: dict[str, Any]) -> float:
    """Counts vowels. It waits as a call to a server would, so that several delays can pass at once."""
    if next(_calls) % ONE_IN == 0:
        await asyncio.sleep(row["delay"])
    return sum(letter in "aeiou" for letter in completion)


def settings(folder: Path, name: str, delay: float, options: argparse.Namespace) -> list[str]:
    """Writes a run's data, and returns its overrides."""
    rows = [{"prompt": f"Say {index}.", "delay": delay} for index in range(PROMPTS * options.steps)]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"policy.model_name={folder}/model",
        f"output_dir={folder}/{name}",
        f"data.train.data_path={folder}/{name}.jsonl",
        f"data.cache_dir={folder}/{name}-cache",
        "data.validation_fraction=0",
        "cluster.launcher=local",
        "logger.wandb_enabled=false",
        "checkpointing.enabled=false",
        "precision=float32",
        f"grpo.rewards=['{Path(__file__).absolute()}:held_up']",
        f"grpo.num_prompts_per_step={PROMPTS}",
        f"grpo.num_generations_per_prompt={GENERATIONS}",
        f"grpo.max_num_steps={options.steps}",
        "grpo.logprob_error_threshold=99",  # explaining the lag would sample again
        "policy.generation.backend=transformers",
        "policy.generation.max_new_tokens=16",
        *options.overrides,
    ]


def run_all(checkout: Path, folder: Path, runs: dict[str, list[str]]) -> list[Records]:
    """Trains with each list of overrides, in one process that imports the package from `checkout`."""
    script = (
        "import json, sys, nemo_rl_lite as rl\n"
        "assert rl.__file__.startswith(sys.argv[1]), rl.__file__\n"
        "for overrides in json.loads(sys.argv[2]): rl.run(rl.load_config('grpo', *overrides))"
    )
    checkout = checkout.resolve()
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(Path(__file__).absolute().parent)])}
    command = [sys.executable, "-c", script, str(checkout), json.dumps(list(runs.values()))]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return [list(map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())) for name in runs]


def typical(records: Records, timing: str) -> float:
    return median(record[f"timing/train/{timing}"] for record in records)


def throughput(label: str, records: Records) -> float:
    """Prints and returns episodes a second, from the start of the first step to the end of the last."""
    seconds = sum(record["timing/train/total_step_time"] for record in records)
    rate = sum(record["train/num_valid_samples"] for record in records) / seconds
    print(f"{label}: {rate:.1f} episodes a second", flush=True)
    return rate


def measure(folder: Path, options: argparse.Namespace) -> None:
    def plan(name: str, delay: float, *more: str) -> dict[str, list[str]]:
        return {name: [*settings(folder, name, delay, options), *more]}

    bounded = f"grpo.async_grpo.max_trajectory_age_steps={AGE}", "grpo.async_grpo.in_flight_weight_updates=true"
    runs = plan("plain", 0) | plan("delayed", options.delay) | plan("ahead", options.delay, ASYNCHRONOUS, *bounded)
    plain, delayed, ahead = run_all(Path(rl.__file__).parents[1], folder, runs)
    undelayed = typical(plain, "total_step_time")
    step = typical(delayed, "total_step_time")
    slowest = typical(delayed, "generation")  # all episodes start with the step, and the rollout ends with the last
    print(f"{PROMPTS} x {GENERATIONS} episodes a step, one in {ONE_IN} held up for {options.delay:g} s")
    print(f"A synchronous step: {undelayed:.2f} s without delays, {step:.2f} s with them")
    print(f"Its slowest episode: {slowest:.2f} s")
    print(f"The step over the longer of that and the step without delays: {step / max(slowest, undelayed):.2f}")
    throughput("Synchronous", delayed)
    rate = throughput(f"Asynchronous, up to {AGE} steps ahead", ahead)
    if not options.baseline:
        return

    # The first run only warms the process up, as the run without delays did above.
    runs = plan("warm-up", 0, "grpo.max_num_steps=1")
    runs |= plan("synchronous", options.delay) | plan("one-step", options.delay, ASYNCHRONOUS)
    _, synchronous, one_step = run_all(options.baseline, folder, runs)
    best = max(throughput("Baseline, synchronous", synchronous), throughput("Baseline, one step ahead", one_step))
    print(f"Asynchronous over the baseline's faster mode: {rate / best:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout of this project")
    parser.add_argument("--delay", type=float, default=10.0, help="in seconds")
    parser.add_argument("--steps", type=int, default=5, help="in each run")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        save_random_model(Path(name) / "model")
        measure(Path(name), options)


if __name__ == "__main__":
    main()
