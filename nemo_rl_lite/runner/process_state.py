"""Restores the process-wide state that a run changes, for the sake of the program that called it."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "WANDB_ERROR_REPORTING", "WANDB_SILENT")


def _save_generators(undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())


def _save_numerics(undo: ExitStack) -> None:
    backends: Any = torch.backends
    for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    # These older switches overwrite those above, so they are restored first. torch refuses to read them in a program
    # that has used the newer ones.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)


def _save_logging(undo: ExitStack) -> None:
    logging = transformers.utils.logging
    undo.callback(logging.set_verbosity, logging.get_verbosity())
    if logging.is_progress_bar_enabled():
        undo.callback(logging.enable_progress_bar)


@contextmanager
def restoring_process_state() -> Iterator[None]:
    with ExitStack() as undo:
        _save_generators(undo)
        _save_numerics(undo)
        _save_logging(undo)
        for name in _VARIABLES:
            if name not in os.environ:  # a run sets only those
                undo.callback(os.environ.pop, name, None)
        yield
