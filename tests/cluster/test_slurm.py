"""examples/slurm.sbatch under a real Slurm, on two nodes in network namespaces that reach only each other."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import two_nodes
from tests.support.resuming import overrides
from tests.support.runs import read_metrics

SCRIPT = Path(__file__).parents[2] / "examples/slurm.sbatch"
CONFIG = """
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
NodeName=head NodeAddr={head} CPUs=1
NodeName=worker NodeAddr={worker} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm, and root"),
]


class Slurm:
    """Each node has a network, a host name and a /tmp/ray of its own. Slurm switches users, so they need real root."""

    def __init__(self, undo, folder):
        self._undo, self.folder, self._holders = undo, folder, {}
        self.env = two_nodes.clean_environment(folder / "home") | {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **two_nodes.ADDRESSES))
        hosts = {"localhost": "127.0.0.1", **two_nodes.ADDRESSES}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        for name in ("home", "state", "spool-head", "spool-worker"):
            (folder / name).mkdir()
        for node in two_nodes.ADDRESSES:
            setup = f"hostname {node}; mount --bind {folder}/hosts /etc/hosts; mkdir -p /tmp/ray"
            script = f"{setup}; mount -t tmpfs none /tmp/ray; echo; exec sleep infinity"
            holder = self._spawn("unshare", "--net", "--uts", "--mount", "sh", "-ec", script, stdout=subprocess.PIPE)
            holder.stdout.readline()
            self._holders[node] = holder.pid
        self.run("head", *f"ip link add name eth0 type veth peer name eth0 netns {self._holders['worker']}".split())
        for node, address in two_nodes.ADDRESSES.items():
            self.run(node, "sh", "-ec", f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")

        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("head", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 10)
        self.start("head", "slurmctld", "-D")
        for node in two_nodes.ADDRESSES:
            self.start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("head", "sinfo", "-h", "-o", "%D %T") == "2 idle", 60)

    def _spawn(self, *command, **options):
        process = subprocess.Popen(list(map(str, command)), env=self.env, text=True, **options)
        self._undo.callback(two_nodes.kill_tree, process)
        return process

    def start(self, node, *command, **options):
        entering = "nsenter", "--target", self._holders[node], "--net", "--uts", "--mount", f"--wdns={self.folder}"
        return self._spawn(*entering, *command, **options)

    def run(self, node, *command):
        process = self.start(node, *command, stdout=subprocess.PIPE)
        output, _ = process.communicate(timeout=60)
        assert process.returncode == 0, command
        return output.strip()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


def test_a_two_node_job_of_a_new_account_saves_at_its_time_limit_and_resumes(tiny_model):
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        slurm = Slurm(undo, folder)
        settings = overrides("dpo", tiny_model("llama"), folder / "unused", "dpo.max_num_epochs=100000")
        settings = [text for text in settings if not text.startswith(("output_dir", "cluster.launcher"))]
        (script := folder / "job.sbatch").write_text(SCRIPT.read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
        limit = "--time=20", "--signal=B:USR1@60"
        job = slurm.run(
            "head", "sbatch", "--parsable", *limit, script, "dpo", *settings, "checkpointing.save_period=100000"
        )
        undo.callback(wait_until, lambda: not slurm.run("head", "squeue", "-h"), 120)
        undo.callback(slurm.run, "head", "scancel", job)
        log = folder / f"slurm-{job}.out"
        undo.callback(lambda: print(log.read_text()[-6000:]))

        def wait_for(pattern, seconds):
            wait_until(lambda: log.exists() and re.search(pattern, log.read_text()), seconds)
            return re.search(pattern, log.read_text())

        wait_for("step 1/", 400)
        elapsed_minutes = int(slurm.run("head", "squeue", "-h", "-o", "%M").partition(":")[0])
        slurm.run("head", "scontrol", "update", f"JobId={job}", f"TimeLimit={elapsed_minutes + 2}")
        stopped = int(wait_for(r"the same command resumes after step (\d+)", 180)[1])
        wait_until(lambda: slurm.run("head", "squeue", "-h", "-o", "%T") == "PENDING", 120)
        slurm.run("head", "scontrol", "update", f"JobId={job}", "TimeLimit=20", "StartTime=now")
        wait_for(rf"Resuming from .*, after step {stopped} of(.|\n)*step {stopped + 2}/", 500)
        assert "Nodes: 10.9.0.2, 10.9.0.10" in log.read_text()
        steps = [record["step"] for record in read_metrics(folder / f"outputs/slurm-{job}")]
        assert steps[: stopped + 2] == list(range(stopped + 2))

        joining = "import ray; ray.init('10.9.0.2:6379')"
        stranger = slurm.start("worker", "env", "RAY_AUTH_TOKEN=wrong", "python", "-c", joining, stderr=subprocess.PIPE)
        assert "AuthenticationError" in stranger.communicate(timeout=120)[1]
        assert not (folder / "home/.ray/auth_token").exists()
