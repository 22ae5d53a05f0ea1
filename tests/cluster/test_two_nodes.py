"""Jobs submitted to a real two-node cluster, and the files that start one."""

import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.nodes import by_address
from tests.support import user_functions
from tests.support.resuming import assert_same_run, overrides
from tests.support.two_nodes import is_possible, kill_tree, two_nodes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def cluster():
    if not is_possible():
        pytest.skip("needs network namespaces, veth, ip and nsenter")
    with two_nodes() as started:
        yield started


@pytest.fixture
def submit(cluster, tiny_model, tmp_path):
    """The reward's file is only in the working directory, which Ray ships."""
    (shipped := tmp_path / "shipped").mkdir()
    shutil.copy(user_functions.__file__, shipped / "mine.py")

    def submit(algorithm, folder, *settings):
        settings += ("cluster.launcher=ray",) + ("grpo.rewards=[mine.py:vowels]",) * (algorithm == "grpo")
        return cluster.submit(shipped, algorithm, *overrides(algorithm, tiny_model("llama"), folder, *settings))

    return submit


def finish(job, code=0):
    said = job.communicate(timeout=300)[0]
    assert job.returncode == code, said
    return said


def await_line(job, text):
    said = []
    for line in job.stdout:
        if text in line:
            return line
        said.append(line)
    pytest.fail(f"no {text!r} in:\n{''.join(said)}")


@pytest.mark.slow
def test_grpo_on_two_nodes_is_the_single_node_run(submit, tmp_path):
    steps = "grpo.max_num_steps=3"
    said = finish(submit("grpo", tmp_path / "two", steps, "cluster.num_nodes=2"))
    assert "Nodes: 10.9.0.2, 10.9.0.10, with the driver's versions and folders" in said
    finish(
        submit("grpo", tmp_path / "one", steps, "cluster.cpu_workers_per_node=2", "policy.generation.cpu_replicas=2")
    )
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.long
def test_a_folder_that_a_node_does_not_see_is_refused(cluster, submit, tmp_path):
    elsewhere = f"checkpointing.checkpoint_dir={cluster.home}/unshared/saved"
    said = finish(submit("sft", tmp_path / "run", "cluster.num_nodes=2", elsewhere), code=1)
    assert f"error: node 10.9.0.10 does not see the driver's {cluster.home}/unshared/saved" in said
    assert "Loading the weights" not in said


@pytest.mark.parametrize("fault", ["killed", pytest.param("cut off", marks=pytest.mark.slow)])
@pytest.mark.long
def test_dpo_outlives_its_worker_node_and_is_the_single_node_run(cluster, submit, tmp_path, fault):
    settings = "dpo.max_num_epochs=20", "checkpointing.save_period=5"
    finish(submit("dpo", tmp_path / "one", *settings, "cluster.cpu_workers_per_node=2"))
    job = submit("dpo", tmp_path / "two", *settings, "cluster.num_nodes=2")
    while not (tmp_path / "two/checkpoints/step_5").exists():
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.02)
    if fault == "cut off":  # its peers then get no reset, only silence
        cluster.run("worker", "ip", "address", "flush", "dev", "eth0")
    kill_tree(cluster.nodes["worker"])
    struck = time.monotonic()
    line = await_line(job, "Restart 1 of")
    print(f"named after {(seconds := time.monotonic() - struck):.1f} s: {line}")
    assert "policy worker 1 (pid" in line
    assert "on 10.9.0.10) died" in line
    assert seconds < 30
    await_line(job, "Waiting up to 900 s for nodes")
    cluster.run("worker", "ip", "address", "replace", "10.9.0.10/24", "dev", "eth0")
    cluster.start_worker_node()
    finish(job)
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_another_version_is_named():
    assert on_node.find_problems(on_node.versions(), []) == []
    (problem,) = on_node.find_problems(on_node.versions() | {"torch": "1.0"}, [])
    assert problem == f"has torch {on_node.versions()['torch']}, but the driver has 1.0"


def test_nodes_are_ordered_by_address():
    addresses = ["10.0.0.9", "10.0.0.10", "10.0.1.1"]
    nodes = [{"NodeManagerAddress": address, "NodeManagerHostname": ""} for address in addresses]
    assert sorted([nodes[1], nodes[2], nodes[0]], key=by_address) == nodes


def test_the_launch_files_parse_and_use_real_keys():
    subprocess.run(["bash", "-n", EXAMPLES / "slurm.sbatch"], check=True)
    job = yaml.safe_load((EXAMPLES / "kuberay.yaml").read_text())["spec"]
    _, algorithm, *settings = shlex.split(job["entrypoint"])
    (config,) = load_configs(settings, algorithm=algorithm)
    assert config.cluster.num_nodes == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
