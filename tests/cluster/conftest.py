import pytest


@pytest.fixture
def workers(two_workers):
    return two_workers
