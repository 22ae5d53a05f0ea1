import pytest

from tests.support.layouts import cpu_workers


@pytest.fixture(scope="module")
def workers():
    """Two real Ray actors over gloo. They are started once for a file, and load a model for each test."""
    with cpu_workers(2) as group:
        yield group
