"""A run leaves the program that called it as it found it."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers

import nemo_rl_lite as rl
from nemo_rl_lite.runner.process_state import restoring_process_state
from tests.support.runs import grpo_config

BACKENDS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv


def use_older_switches():
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True, warn_only=True)


def use_newer_switches():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cudnn.conv.fp32_precision = "ieee"


def process_state():
    state = {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "precisions": [backend.fp32_precision for backend in BACKENDS],
        "deterministic": torch.get_deterministic_debug_mode(),
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "cuBLAS": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }
    with suppress(RuntimeError):
        state["matmul"] = torch.get_float32_matmul_precision()
    return state


@pytest.mark.parametrize(
    ("set_up", "overrides"),
    [(use_older_switches, []), (use_newer_switches, ["policy.deterministic=true"])],
    ids=["older", "newer"],
)
@pytest.mark.parametrize("entry", [rl.run, rl.evaluate])
def test_generators_numerics_and_logging_are_as_they_were(tiny_model, tmp_path, entry, set_up, overrides):
    config = grpo_config(
        tiny_model("llama"), tmp_path, "grpo.max_num_steps=1", "data.validation_fraction=0.02", *overrides
    )
    with restoring_process_state():  # for the other tests
        set_up()
        transformers.logging.set_verbosity_warning()
        before = process_state()
        entry(config)
        assert process_state() == before


def test_they_are_after_a_failure_too(tiny_model, tmp_path):
    rl.register_reward("broken")(lambda prompt, completion, row: 1 / 0)
    config = grpo_config(tiny_model("llama"), tmp_path, "grpo.rewards=[broken]", "data.validation_fraction=0.02")
    before = process_state()
    with pytest.raises(rl.RunError):
        rl.run(config)
    assert process_state() == before
