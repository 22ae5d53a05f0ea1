"""Marks one case of a parametrized test. tests/conftest.py says when each kind runs."""

import pytest


def long(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.long, id=id)


def slow(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)
