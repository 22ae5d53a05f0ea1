"""Marks one case of a parametrized test. tests/conftest.py says when each kind runs."""

import pytest

from tests import simulated_gpu


def long(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.long, id=id)


def slow(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def slow_if_simulated(*values):
    return slow(*values) if simulated_gpu.MODE else values
