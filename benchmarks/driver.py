"""Prints the driver's CPU time and peak memory in a large GRPO step, and how long saving its rollout takes.

The engines and the workers are stand-ins that do no work. What passes to and from them is pickled, as for Ray.
Further arguments are run_grpo.py's overrides.
"""

import argparse
import json
import pickle
import random
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from random_model import save_random_model

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms.grpo.algorithm import GRPO
from nemo_rl_lite.algorithms.grpo.saved_rollout import as_state, as_tensors
from nemo_rl_lite.cluster.dispatch import Dispatcher
from nemo_rl_lite.cluster.group import Call, WorkerGroup
from nemo_rl_lite.generation.engine import Completion, Progress, VersionSpan
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.runner.resume import find_resume_point
from nemo_rl_lite.runner.saving import Saver
from nemo_rl_lite.utils.event_loop import run_until
from nemo_rl_lite.workers.loaded_model import OptimizerStep
from nemo_rl_lite.workers.refit import RefitWorker
from nemo_rl_lite.workers.trainer import Shares

WORKERS = 8
PROMPT_TOKENS = 256  # about
FINISHED_IN_A_SLICE = 4


class MadeUpEngines(WorkerGroup[Any]):
    """Answers every request with a copy of one completion."""

    def __init__(self, size: int, tokens: int) -> None:
        self.size = size
        self._tokens = tokens
        rng = np.random.default_rng(0)
        ids = rng.integers(2, 256, tokens, np.int32)
        completion = Completion(ids, -rng.random(tokens, np.float32), "word" * tokens, False, [VersionSpan(0, 0)])
        self._pickled = pickle.dumps(completion)
        self._waiting: deque[int] = deque()

    def member(self, rank: int) -> "MadeUpEngines":
        return MadeUpEngines(1, self._tokens)

    def start(self, call: Call) -> Callable[[], list[Any]]:
        pickle.dumps(call.args)
        self._waiting.extend(call.args[0][0])
        count = min(FINISHED_IN_A_SLICE, len(self._waiting))
        finished = {self._waiting.popleft(): pickle.loads(self._pickled) for _ in range(count)}
        return lambda: [Progress(finished, 0, count * self._tokens)]


class IdleWorkers(WorkerGroup[RefitWorker]):
    """Takes packs, and counts their scored tokens."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.scored_tokens = 0

    def member(self, rank: int) -> "IdleWorkers":
        return IdleWorkers(1)

    def start(self, call: Call) -> Callable[[], list[Any]]:
        if call.function is RefitWorker.step:
            return lambda: [OptimizerStep(1.0, 0.0, [])] * self.size
        shares = []
        for arguments in call.args:
            pickle.dumps(arguments, protocol=5)
            packs = [pack for pack in arguments[0] if not pack.is_filler]
            self.scored_tokens += sum(len(pack.targets) for pack in packs)
            shares.append(Shares({"loss": [0.0] * len(packs)}, {}, {}, [], None))
        return lambda: shares


def peak_gib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


@contextmanager
def measuring(what: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_gib()
    wall = time.perf_counter()
    cpu = time.process_time()
    yield
    times = f"{time.process_time() - cpu:.1f} s of CPU time, {time.perf_counter() - wall:.1f} s by the clock"
    print(f"{what}: {times}, at most {peak_gib():.2f} GiB resident ({before:.2f} before)", flush=True)


def measure(grpo: GRPO, tokens: int) -> None:
    job = grpo.job
    prompts = job.examples(1)
    workers = IdleWorkers(WORKERS)
    with mock.patch.object(grpo.policy, "workers", workers), measuring("A step"):
        grpo.step(1, prompts, lr=0.0)
    assert workers.scored_tokens == len(prompts) * grpo.config.grpo.num_generations_per_prompt * tokens
    print(f"  {workers.scored_tokens:,} scored tokens, in packs for {WORKERS} workers")

    episodes = run_until(grpo.sample_and_reward(2, prompts))
    rollouts = {2: grpo.with_advantages(2, episodes, len(prompts), time.perf_counter())}
    saver = Saver(job, grpo.policy, find_resume_point(job))
    with measuring("Saving a rollout"):
        saver.begin(1, {"metrics": {}, "algorithm": {"rollouts": as_state(rollouts)}}, as_tensors(rollouts))
        saver.finish(wait=True)
    assert saver.saved_step == 1
    size = sum(path.stat().st_size for path in job.checkpoints.folder.glob("*/*"))
    print(f"  {size / 2**30:.2f} GiB, flushed to the disk and hashed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--generations", type=int, default=16, help="for each prompt")
    parser.add_argument("--tokens", type=int, default=8192, help="in each completion")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    rl.register_reward("chance")(lambda prompt, completion, row: random.random())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random_model(folder / "model")
        rows = [{"prompt": f"{index} ".ljust(PROMPT_TOKENS, "x")} for index in range(options.prompts)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = rl.load_config(
            "grpo",
            f"policy.model_name={folder}/model",
            f"output_dir={folder}/run",
            f"data.train.data_path={folder}/rows.jsonl",
            f"data.cache_dir={folder}/cache",
            "data.validation_fraction=0",
            "cluster.launcher=local",
            "logger.wandb_enabled=false",
            "grpo.rewards=[chance]",
            f"grpo.num_prompts_per_step={options.prompts}",
            f"grpo.num_generations_per_prompt={options.generations}",
            f"policy.generation.max_new_tokens={options.tokens}",
            f"policy.max_total_sequence_length={options.tokens + 2 * PROMPT_TOKENS}",
            *options.overrides,
        )
        run = prepare_run(config)
        with run.job.claim_folders(), run.start() as grpo:
            assert isinstance(grpo, GRPO)
            with closing(Dispatcher(MadeUpEngines(WORKERS, options.tokens))) as grpo.sampler.dispatcher:
                measure(grpo, options.tokens)


if __name__ == "__main__":
    main()
