"""Runs that are stopped, and what must be the same as if they had not been."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.checkpoint.tensors import file_name
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.runner.resume import find_resume_point
from nemo_rl_lite.tracking.run_folder import RunFolder
from nemo_rl_lite.utils.errors import Interrupted
from tests.support.runs import read_metrics, trained, write_jsonl

ROWS = [{"prompt": f"What is {n} + 7?", "chosen": "It is 19." * (1 + n % 2), "rejected": "Maybe"} for n in range(8)]
REWARD = f"{Path(__file__).with_name('user_functions.py')}:noisy_vowels"


def overrides(algorithm, model, folder, *more):
    """Three epochs of three steps, the last of each a short one. The data lies beside the run's folder."""
    settings = [f"policy.model_name='{model}'", f"output_dir='{folder}'", "logger.wandb_enabled=false"]
    settings += ["cluster.launcher=local", "cluster.gpus_per_node=0", "policy.optimizer.kwargs.lr=1e-3"]
    rows = [{"prompt": row["prompt"]} for row in ROWS] if algorithm == "grpo" else ROWS
    for split, part in (("train", rows), ("validation", rows[:2])):
        settings += [f"data.{split}.data_path='{write_jsonl(folder.parent / f'{algorithm}-{split}.jsonl', part)}'"]
    settings += [f"{algorithm}.max_num_epochs=3", f"{algorithm}.val_period=4", "policy.scheduler.warmup_steps=2"]
    if algorithm != "grpo":
        return [*settings, "policy.train_global_batch_size=3", *more]
    settings += ["grpo.num_prompts_per_step=3", "grpo.num_generations_per_prompt=3", f"grpo.rewards=['{REWARD}']"]
    return [*settings, "policy.generation.max_new_tokens=6", "policy.generation.backend=transformers", *more]


def run(algorithm, model, folder, *more):
    from nemo_rl_lite.cli.compose import load_configs

    (config,) = load_configs(overrides(algorithm, model, folder, *more), algorithm=algorithm)
    return trained(config)


def resume_point(algorithm, model, folder, *more):
    """Decides where a run would begin, without starting it."""
    from nemo_rl_lite.cli.compose import load_configs

    (config,) = load_configs(overrides(algorithm, model, folder, *more), algorithm=algorithm)
    return find_resume_point(prepare_run(config).job)


@contextmanager
def after_logging(act):
    """Calls `act(step)` whenever a step has been logged."""
    log = RunFolder.log
    with mock.patch.object(RunFolder, "log", lambda folder, step, metrics: (log(folder, step, metrics), act(step))):
        yield


@contextmanager
def stopped_after(last):
    with (
        after_logging(lambda step: step == last and os.kill(os.getpid(), signal.SIGTERM)),
        pytest.raises(Interrupted, match=f"after step {last}$"),
    ):
        yield


def results(folder):
    return [
        {name: value for name, value in record.items() if not name.startswith(("timing/", "performance/"))}
        for record in read_metrics(folder)
    ]


def assert_same_weights(got, want):
    got, want = (load_file(folder / "model/model.safetensors") for folder in (got, want))
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def assert_same_run(got, want):
    assert results(got) == results(want)
    assert_same_weights(got, want)
    if (want / "samples.jsonl").exists():
        got, want = ([s | {"row": None} for s in read_metrics(folder, "samples.jsonl")] for folder in (got, want))
        assert got == want


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def save(policy, folder):
    """Just the workers' files."""
    folder.mkdir()
    policy.begin_save(folder)
    return [folder / file_name(rank) for rank, _ in enumerate(policy.save_outcomes(wait=True))]
