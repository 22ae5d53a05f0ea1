import pytest

from nemo_rl_lite.cluster.ray_group import Placement, plan_placement
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.errors import InputError

HEAD, CPU_NODE, GPU_NODE = {"memory": 1.0}, {"CPU": 6.0}, {"CPU": 32.0, "GPU": 8.0}


@pytest.mark.parametrize(
    ("settings", "nodes", "placement"),
    [
        ({}, [CPU_NODE], Placement(1, 1, False, 6)),
        ({"cpu_workers_per_node": 8}, [HEAD, CPU_NODE], Placement(1, 8, False, 1)),
        ({}, [CPU_NODE, GPU_NODE], Placement(1, 8, True, 4)),
        ({"gpus_per_node": 0}, [GPU_NODE], Placement(1, 1, False, 32)),
        ({"num_nodes": 2, "gpus_per_node": 2}, [GPU_NODE, CPU_NODE, GPU_NODE], Placement(2, 2, True, 16)),
    ],
)
def test_plans(settings, nodes, placement):
    assert plan_placement(ClusterConfig(**settings), nodes) == placement


@pytest.mark.parametrize(
    ("settings", "nodes", "message"),
    [
        ({"gpus_per_node": 9}, [GPU_NODE], "asks for 9 GPUs.*have 8"),
        ({"num_nodes": 2}, [HEAD, GPU_NODE], "asks for 2 nodes, but Ray has 1"),
        ({"num_nodes": 2}, [CPU_NODE, GPU_NODE], "asks for 8 GPUs on each of 2.*have 0, 8"),
    ],
)
def test_what_does_not_exist_is_set_beside_what_does(settings, nodes, message):
    with pytest.raises(InputError, match=message):
        plan_placement(ClusterConfig(**settings), nodes)
