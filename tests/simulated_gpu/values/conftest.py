import pytest

from nemo_rl_lite.cluster.local import local_workers
from nemo_rl_lite.config.schema import ClusterConfig


@pytest.fixture
def gpu_group():
    with local_workers(ClusterConfig(launcher="local", gpus_per_node=1)) as workers:
        yield workers
