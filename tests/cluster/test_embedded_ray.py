"""The examples as a user starts them: they stay on loopback, and leave no process behind."""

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

from tests.support.runs import read_metrics

EXAMPLE = [sys.executable, str(Path(__file__).parents[2] / "examples/run_dpo.py")]
GRPO = [
    sys.executable,
    EXAMPLE[1].replace("run_dpo", "run_grpo"),
    "grpo.async_grpo.enabled=true",
    "grpo.num_prompts_per_step=2",
]
# With no other interface, a fault shows in the trace without anything leaving the machine.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def env(tmp_path):
    """That of a user who has set nothing and never logged in. The marker is inherited by all that the run starts."""
    ours = ("WANDB_", "RAY_", "GLOO_", "NETRC")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return inherited | {"HOME": str(tmp_path), "RUN_MARKER": uuid.uuid4().hex, "SPT_NOENV": "1"}


def marked_processes(env):
    found = psutil.process_iter(["environ", "status"])
    return [p for p in found if (p.info["environ"] or {}).get("RUN_MARKER") == env["RUN_MARKER"]]


def assert_all_ended(env, seconds=5):
    deadline = time.monotonic() + seconds
    while (left := marked_processes(env)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left


def beyond_loopback(trace):
    """The lines of an strace log that reach another address, or a name server anywhere."""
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
def test_a_whole_run_opens_no_connection_beyond_loopback(tiny_model, tmp_path, env, algorithm):
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    trace, run = tmp_path / "trace", tmp_path / "run"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", trace]
    settings = [f"policy.model_name={tiny_model('wide llama')}", f"output_dir={run}", f"{algorithm}.max_num_steps=2"]
    settings += ["cluster.gpus_per_node=0", "cluster.cpu_workers_per_node=2"]
    done = subprocess.run(
        [
            *ISOLATED,
            *strace,
            *(EXAMPLE if algorithm == "dpo" else [*GRPO, "policy.generation.backend=vllm"]),
            *settings,
        ],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "wandb: offline, since nobody is logged in" in done.stdout
    _, first, second = read_metrics(run)
    assert (
        first["train/ref_logprob_max_abs_diff"] == 0 if algorithm == "dpo" else second["train/weight_version_lag"] == 1
    )
    assert "127.0.0.1" in trace.read_text()
    assert beyond_loopback(trace.read_text()) == []
    assert_all_ended(env)


@pytest.mark.parametrize(
    ("algorithm", "after", "send", "code"),
    [
        (
            "dpo",
            "step 2/",
            lambda pid: os.killpg(pid, signal.SIGINT),
            130,
        ),  # a terminal signals the whole process group
        ("dpo", "Workers:", lambda pid: os.killpg(pid, signal.SIGINT), 130),
        ("dpo", "step 2/", lambda pid: os.killpg(pid, signal.SIGTERM), 143),  # as `timeout` does
        ("dpo", "step 2/", lambda pid: os.kill(pid, signal.SIGKILL), -9),
        ("grpo", "step 2/", lambda pid: time.sleep(0.05) or os.killpg(pid, signal.SIGINT), 130),
    ],
    ids=["ctrl-c in training", "ctrl-c in start-up", "sigterm", "sigkill", "ctrl-c while sampling and training"],
)
def test_an_interrupted_run_saves_and_leaves_no_process(tiny_model, tmp_path, env, algorithm, after, send, code):
    settings = [
        f"policy.model_name={tiny_model('llama')}",
        f"output_dir={tmp_path}/run",
        f"{algorithm}.max_num_epochs=1000",
    ]
    with subprocess.Popen(
        [
            *(EXAMPLE if algorithm == "dpo" else [*GRPO, "policy.generation.backend=transformers"]),
            *settings,
            "cluster.gpus_per_node=0",
        ],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as run:
        try:
            assert any(line.startswith(after) for line in run.stdout)
            assert "raylet" in {process.name() for process in marked_processes(env)}
            send(run.pid)
            _, errors = run.communicate(timeout=60)
        finally:
            run.kill()
    assert run.returncode == code
    assert ("Interrupted" in errors) == (code > 0)
    if code > 0 and after.startswith("step"):
        last = read_metrics(tmp_path / "run")[-1]["step"]
        assert f"goes on after step {last}" in errors
        assert (tmp_path / f"run/checkpoints/step_{last}/SHA256SUMS").exists()
    assert "Traceback" not in errors
    if code < 0:  # Ray's two agents, which hold no worker, would try to report the kill for a minute
        for agent in (process for process in marked_processes(env) if process.name().endswith("Agent")):
            agent.kill()
    assert_all_ended(env, seconds=5 if code > 0 else 30)


def test_more_gpus_than_exist_is_one_message(tiny_model, tmp_path, env):
    settings = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path}/run", "cluster.gpus_per_node=99"]
    done = subprocess.run([*EXAMPLE, *settings], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert re.fullmatch(r"error: cluster.gpus_per_node asks for 99 GPUs .* have \d+\n", done.stderr)
    assert not (tmp_path / "run").exists()
    assert_all_ended(env)
