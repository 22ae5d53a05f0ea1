"""Hydra's private API that we use. Tested with Hydra 1.3, by tests/compat/test_hydra.py."""

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override


def expand_sweeps(overrides: list[Override]) -> list[list[str]]:
    """Returns the overrides of each run in a sweep. Publicly, only `@hydra.main` expands one, and it also runs it."""
    (runs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return runs
