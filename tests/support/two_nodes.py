"""A real Ray cluster of two nodes, each in a network namespace that reaches only the other."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ADDRESSES = {"head": "10.9.0.2", "worker": "10.9.0.10"}
RAY = str(Path(sys.executable).with_name("ray"))
_ISOLATED = ["unshare", "--map-root-user", "--net"]


def is_possible():
    trial = [*_ISOLATED, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.run(trial).returncode


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for victim in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()


def clean_environment(home):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return variables | {"HOME": str(home), "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}


class TwoNodes:
    def __init__(self, undo, home):
        self._undo, self.home, self._holders, self.nodes = undo, home, {}, {}
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would look for cloud metadata
        self._env = clean_environment(home) | {"PYTHONUNBUFFERED": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        # As in the launch files.
        self._env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._env |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
        self._env["RAY_health_check_failure_threshold"] = "5"

        holding = ["sh", "-c", "echo; exec sleep infinity"]
        self._holders["head"] = self._spawn([*_ISOLATED, *holding], stdout=subprocess.PIPE)
        self._holders["head"].stdout.readline()
        self._holders["worker"] = self.start("head", "unshare", "--net", *holding, stdout=subprocess.PIPE)
        self._holders["worker"].stdout.readline()
        pair = f"ip link add name eth0 type veth peer name eth0 netns {self._holders['worker'].pid}"
        self.run("head", *pair.split())
        for node, address in ADDRESSES.items():
            self.run(node, "sh", "-c", f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")

    def _spawn(self, command, **options):
        process = subprocess.Popen(list(map(str, command)), env=self._env, text=True, **options)
        self._undo.callback(kill_tree, process)
        return process

    def start(self, node, *command, **options):
        entering = ["nsenter", "--target", self._holders[node].pid, "--user", "--net", "--preserve-credentials"]
        return self._spawn([*entering, *command], **options)

    def run(self, node, *command):
        assert self.start(node, *command).wait(60) == 0

    def start_ray(self, node, *options):
        """The worker node has a folder of its own where the head has `unshared`."""
        (unshared := self.home / "unshared").mkdir(exist_ok=True)
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', unshared]
        command = [*hiding * (node == "worker"), RAY, "start", "--block", "--num-cpus=1", "--num-gpus=0", *options]
        command += [f"--node-ip-address={ADDRESSES[node]}", f"--object-store-memory={200 << 20}"]
        with (log := self.home / f"{node}.log").open("w") as output:
            self.nodes[node] = self.start(node, *command, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert self.nodes[node].poll() is None and time.monotonic() < deadline, log.read_text()  # noqa: PT018
            time.sleep(0.2)

    def start_worker_node(self):
        self.start_ray("worker", f"--address={ADDRESSES['head']}:6379")

    def submit(self, working_dir, *arguments):
        """`ray job submit`, which prints the job's output and ends with it."""
        command = [RAY, "job", "submit", "--address=http://127.0.0.1:8265", f"--working-dir={working_dir}", "--"]
        job = ["python", "-m", "nemo_rl_lite.cli", *arguments]
        return self.start("head", *command, *job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


@contextmanager
def two_nodes():
    with ExitStack() as undo:
        home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, since Ray's sockets lie in it
        undo.callback(shutil.rmtree, home, ignore_errors=True)
        cluster = TwoNodes(undo, home)
        cluster.start_ray("head", "--head", "--port=6379", f"--temp-dir={home}/ray")
        cluster.start_worker_node()
        yield cluster
