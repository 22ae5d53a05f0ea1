import pytest

from nemo_rl_lite.cluster.policy import start_workers
from nemo_rl_lite.config.schema import ClusterConfig


@pytest.fixture(scope="module")
def workers():
    """Two real Ray actors over gloo. They are started once for a file, and load a model for each test."""
    with start_workers(ClusterConfig(gpus_per_node=0, cpu_workers_per_node=2)) as group:
        group.run = lambda function: group.call("__ray_call__", function)
        yield group
