"""Runs jobs on an embedded Ray as a user does, and checks that they stay on loopback and leave no process behind."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.marks import long, slow
from tests.support.runs import read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
DPO = [sys.executable, EXAMPLES / "run_dpo.py"]
GRPO = [sys.executable, EXAMPLES / "run_grpo.py", "grpo.async_grpo.enabled=true", "grpo.num_prompts_per_step=2"]
# With no other interface, a fault shows in the trace without anything leaving the machine.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The second run starts after the first one's thread has ended, and Ray's processes with it.
IN_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor

import nemo_rl_lite as rl

for algorithm in ("sft", "dpo"):
    config = rl.load_config(algorithm, f"output_dir={algorithm}", f"{algorithm}.max_num_steps=2", *sys.argv[1:])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(rl.run, config).result()
"""


@pytest.fixture
def env(tmp_path):
    """Returns the environment of a user who has set nothing, with a marker that all of the run's processes inherit."""
    ours = ("WANDB_", "RAY_", "GLOO_", "NETRC")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return inherited | {"HOME": str(tmp_path), "RUN_MARKER": uuid.uuid4().hex, "SPT_NOENV": "1"}


def marked_processes(env):
    found = psutil.process_iter(["environ", "name"])
    return [p for p in found if (p.info["environ"] or {}).get("RUN_MARKER") == env["RUN_MARKER"]]


def assert_all_ended(env, seconds=5):
    deadline = time.monotonic() + seconds
    while marked_processes(env) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not marked_processes(env)


def has_an_actor(env):
    """Ray titles a worker process `ray::` and what it runs."""
    titles = [process.info["name"] or "" for process in marked_processes(env)]
    return any(title.startswith("ray::") and not title.startswith("ray::IDLE") for title in titles)


def has_trained(folder):
    """The log has a line for the first validation, and one for each step."""
    log = folder / "metrics.jsonl"
    return log.exists() and log.read_text().count("\n") >= 3


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)


def beyond_loopback(trace):
    """Returns the lines of an strace log that reach another address, or a name server anywhere."""
    lines = []
    for line in trace.splitlines():
        for text in re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', line):
            address = ipaddress.ip_address(text)
            address = getattr(address, "ipv4_mapped", None) or address
            if not (address.is_loopback or address.is_unspecified) or "htons(53)" in line:
                lines.append(line)
    return lines


def test_the_trace_reader_can_fail():
    near = 'connect(3, {sa_family=AF_INET6, sin6_port=htons(80), inet_pton(AF_INET6, "::ffff:127.0.0.1", &a)}, 28)'
    far = 'connect(3, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("192.0.2.1")}, 16)'
    lookup = 'connect(3, {sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("127.0.0.53")}, 16)'
    assert beyond_loopback("\n".join([near, far, lookup])) == [far, lookup]


@pytest.mark.parametrize("algorithm", ["dpo", pytest.param("grpo", marks=pytest.mark.vllm)])
@pytest.mark.long
def test_a_whole_run_opens_no_connection_beyond_loopback(tiny_model, tmp_path, env, algorithm):
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    trace = tmp_path / "trace"
    run = tmp_path / "run"
    command = DPO if algorithm == "dpo" else [*GRPO, "policy.generation.backend=vllm"]
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", trace]
    settings = [f"policy.model_name={tiny_model('wide llama')}", f"output_dir={run}", f"{algorithm}.max_num_steps=2"]
    settings += ["cluster.gpus_per_node=0", "cluster.cpu_workers_per_node=2"]
    done = subprocess.run(
        [*ISOLATED, *strace, *command, *settings],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert list(run.rglob("offline-run-*"))  # wandb ran, and offline, since nobody is logged in
    _, first, second = read_metrics(run)
    if algorithm == "dpo":
        assert first["train/ref_logprob_max_abs_diff"] == 0
    else:
        assert second["train/weight_version_lag"] == 1
    assert "127.0.0.1" in trace.read_text()
    assert beyond_loopback(trace.read_text()) == []
    assert_all_ended(env)


@pytest.mark.long
def test_sft_and_dpo_run_off_the_main_thread(tiny_model, tmp_path, env):
    command = [sys.executable, "-c", IN_THREADS, f"policy.model_name={tiny_model('llama')}", "cluster.gpus_per_node=0"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for algorithm in ("sft", "dpo"):
        assert read_metrics(tmp_path / algorithm)[-1]["step"] == 2
        assert (tmp_path / algorithm / "model/model.safetensors").exists()
    assert_all_ended(env)


# A terminal and `timeout` signal the whole process group.
@pytest.mark.parametrize(
    ("algorithm", "phase", "send", "number", "code"),
    [
        slow("dpo", "training", os.killpg, signal.SIGINT, 130, id="ctrl-c in training"),
        long("dpo", "start-up", os.killpg, signal.SIGINT, 130, id="ctrl-c in start-up"),
        pytest.param("dpo", "training", os.killpg, signal.SIGTERM, 143, id="sigterm"),
        long("dpo", "training", os.kill, signal.SIGKILL, -9, id="sigkill"),
        long("grpo", "training", os.killpg, signal.SIGINT, 130, id="ctrl-c while sampling and training"),
    ],
)
def test_an_interrupted_run_saves_and_leaves_no_process(
    tiny_model, tmp_path, env, algorithm, phase, send, number, code
):
    folder = tmp_path / "run"
    command = DPO if algorithm == "dpo" else [*GRPO, "policy.generation.backend=transformers"]
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={folder}", "cluster.gpus_per_node=0"]
    settings += [f"{algorithm}.max_num_epochs=1000"]
    with subprocess.Popen(
        [*command, *settings],
        env=env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as run:
        try:
            wait_until(lambda: has_trained(folder) if phase == "training" else has_an_actor(env), run)
            assert "raylet" in {process.name() for process in marked_processes(env)}
            send(run.pid, number)
            _, errors = run.communicate(timeout=60)
        finally:
            run.kill()
    assert run.returncode == code
    if code > 0 and phase == "training":
        last = read_metrics(folder)[-1]["step"]
        assert (folder / f"checkpoints/step_{last}/SHA256SUMS").exists()
        assert re.search(rf"\b{last}\b", errors)  # the user is told which step was saved
    assert "Traceback" not in errors
    if code < 0:  # Ray's two agents, which hold no worker, would try to report the kill for a minute
        for process in marked_processes(env):
            if process.info["name"].endswith("Agent"):
                process.kill()
    assert_all_ended(env, seconds=5 if code > 0 else 30)


@pytest.mark.long
def test_more_gpus_than_exist_is_one_message(tiny_model, tmp_path, env):
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}/run", "cluster.gpus_per_node=99"]
    done = subprocess.run([*DPO, *settings], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    (message,) = done.stderr.splitlines()
    assert "cluster.gpus_per_node" in message
    assert "99" in message
    assert not (tmp_path / "run").exists()
    assert_all_ended(env)
