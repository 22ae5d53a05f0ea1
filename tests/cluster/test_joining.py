"""Tests `cluster.address` against a real Ray of two nodes on this machine's loopback."""

import inspect
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_rl_lite.utils.errors import InputError, RunError
from tests.support.marks import long, slow
from tests.support.runs import grpo_config, local_config, read_metrics, trained

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
from nemo_rl_lite.utils.compat.ray import without_api_server

with without_api_server():
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.mark.parametrize("algorithm", [slow("dpo"), long("grpo")])
def test_two_nodes_give_the_single_workers_metrics(tiny_model, tmp_path, monkeypatch, algorithm):
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (settings | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "token"}).items():
        monkeypatch.setenv(name, value)
    if algorithm == "dpo":
        alone = trained(local_config(tiny_model("llama"), tmp_path / "alone"))
        layout = []
    else:
        alone = trained(grpo_config(tiny_model("llama"), tmp_path / "alone", "policy.generation.backend=transformers"))
        layout = ["policy.generation.colocated={enabled:false,resources:{num_nodes:1}}"]  # a node for each side
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        command = [sys.executable, "-m", "nemo_rl_lite.cli", algorithm, "--config", alone / "config.yaml"]
        command += ["output_dir=joined", "cluster.launcher=ray", f"cluster.address={address}", "cluster.num_nodes=2"]
        command += layout
        subprocess.run(command, cwd=tmp_path, check=True, timeout=180)
    for got, want in zip(read_metrics(tmp_path / "joined"), read_metrics(alone), strict=True):
        names = [name for name in want if name.startswith(("train/", "validation/"))]
        assert [got[name] for name in names] == pytest.approx([want[name] for name in names], rel=1e-3, abs=1e-5)
    assert (tmp_path / "joined/model/model.safetensors").exists()


def variables_seen(_):
    from huggingface_hub import constants, get_token

    return constants.HF_HOME, get_token(), os.environ.get("NCCL_ALGO"), os.environ.get("VLLM_HOST_IP")


@pytest.mark.long
def test_the_drivers_variables_reach_a_joined_clusters_workers_and_its_token_no_log(tmp_path, monkeypatch):
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
    for name, value in (settings | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    program = (
        "import sys; from nemo_rl_lite.cluster.launch import start_cluster, ClusterConfig\n"
        "from nemo_rl_lite.utils.compat.ray import session_dir\n"
        f"import os\n{inspect.getsource(variables_seen)}\n"
        "with start_cluster(ClusterConfig(address=sys.argv[1], gpus_per_node=0)) as cluster:\n"
        "    print(*cluster.workers.apply(variables_seen)[0], session_dir())"
    )
    token = secrets.token_hex(8)
    own = {"HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": token, "NCCL_ALGO": "Ring", "VLLM_HOST_IP": "127.0.0.9"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as cluster:
        command = [sys.executable, "-c", program, cluster.stdout.readline().strip()]
        *seen, session = subprocess.check_output(command, env=os.environ | own, text=True).splitlines()[-1].split()
        logs = b"".join(path.read_bytes() for path in Path(session, "logs").rglob("*") if path.is_file())
    assert seen == [own["HF_HOME"], token, "Ring", "None"]
    assert b"OMP_NUM_THREADS" in logs  # Ray does log a runtime environment
    assert token.encode() not in logs


def test_ray_timing_out_at_start_up_is_one_message(tiny_model, tmp_path, monkeypatch):
    def timing_out(*_, **__):
        raise Exception("The current node timed out during startup. This could happen because\nof many things")

    monkeypatch.setattr("ray.init", timing_out)
    with pytest.raises(RunError, match=r"^Ray did not start: The current node timed out[^\n]*needs no Ray$"):
        trained(local_config(tiny_model("llama"), tmp_path, cluster={}))


def test_an_address_where_nothing_listens_is_refused_at_once(tiny_model, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        with pytest.raises(InputError, match=f"cluster.address.*{address}"):
            trained(local_config(tiny_model("llama"), tmp_path, cluster={"address": address}))
