import pytest

from nemo_rl_lite.cluster.placement import Placement, plan_placement, split_placement
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.errors import InputError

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


CPUS, GPUS, TP2 = Placement(1, 2, False, 4), Placement(3, 8, True, 4), {"vllm_cfg": {"tensor_parallel_size": 2}}


def apart(**resources):
    return {"colocated": {"enabled": False, "resources": resources}}


@pytest.mark.parametrize(
    ("whole", "settings", "overlapped", "policy", "engines"),
    [
        (CPUS, {}, False, CPUS, Placement(1, 1, False, 8)),
        (CPUS, {"cpu_replicas": 2} | TP2, False, CPUS, Placement(1, 2, False, 2)),
        (CPUS, {}, True, Placement(1, 2, False, 2), Placement(1, 1, False, 4)),
        (Placement(2, 1, False, 8), apart(num_nodes=1), True, Placement(1, 1, False, 8), Placement(1, 1, False, 8)),
        (GPUS, TP2, False, GPUS, Placement(3, 4, True, 4)),
        (GPUS, apart(gpus_per_node=2), True, Placement(3, 6, True, 4), Placement(3, 2, True, 4)),
        (GPUS, apart(num_nodes=1) | TP2, False, Placement(2, 8, True, 4), Placement(1, 4, True, 4)),
    ],
)
def test_the_policy_and_the_engines_share_the_resources(whole, settings, overlapped, policy, engines):
    assert split_placement(whole, GenerationConfig(**settings), overlapped) == (policy, engines)


@pytest.mark.parametrize(
    ("whole", "settings", "overlapped", "message"),
    [
        (GPUS, {}, True, "colocated.enabled=false"),
        (GPUS, apart(), False, "gpus_per_node is not set"),
        (GPUS, apart(gpus_per_node=8), False, "each need some"),
        (GPUS, apart(gpus_per_node=3) | TP2, False, "does not divide 3"),
        (GPUS, apart(num_nodes=4), False, "asks for 4 of cluster.num_nodes"),
        (CPUS, apart(gpus_per_node=1), False, "the run has 0"),
    ],
)
def test_a_split_that_cannot_be_is_refused(whole, settings, overlapped, message):
    with pytest.raises(InputError, match=message):
        split_placement(whole, GenerationConfig(**settings), overlapped)
