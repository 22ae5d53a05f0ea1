"""Workers that die, hang or run out of memory, on a real Ray."""

import ctypes
import gc
import logging
import os
import signal
import time

import psutil
import pytest
import ray
import torch

from nemo_rl_lite.cluster.group import Call
from nemo_rl_lite.cluster.ray import watch as ray_watch
from nemo_rl_lite.utils.errors import RunError, WorkerLost
from tests.support.layouts import cpu_workers
from tests.support.resuming import after_logging, assert_same_run, run, stopped_after

RAY = "cluster.launcher=ray", "checkpointing.save_period=2"


@pytest.fixture
def watches(monkeypatch):
    """One for each start of the workers."""
    made, make = [], ray_watch.Watch.__init__
    monkeypatch.setattr(ray_watch.Watch, "__init__", lambda watch, *rest: made.append(watch) or make(watch, *rest))
    return made


@pytest.mark.slow
def test_a_run_outlives_a_dead_engine_and_a_frozen_policy(unbroken, tiny_model, tmp_path, watches, capsys):
    faults, victims = {3: ("generation worker 0", signal.SIGKILL), 6: ("policy worker 0", signal.SIGSTOP)}, []

    def strike(step):
        if step in faults:
            name, number = faults.pop(step)
            victims.append(psutil.Process(watches[-1].processes[name].pid))
            victims[-1].send_signal(number)

    settings = "grpo.async_grpo.enabled=true", *RAY
    with after_logging(strike):
        folder = run("grpo", tiny_model("llama"), tmp_path / "run", *settings, "cluster.worker_timeout_seconds=8")
    said = capsys.readouterr().out
    assert f"Restart 1 of at most 3, since generation worker 0 (pid {victims[0].pid} on 127.0.0.1) died" in said
    assert f"policy worker 0 (pid {victims[1].pid} on 127.0.0.1) hangs: its process or node is frozen" in said
    assert not [victim for victim in victims if victim.is_running() and victim.status() != psutil.STATUS_ZOMBIE]
    assert_same_run(folder, unbroken("grpo", *settings))


@pytest.mark.long
def test_restarts_are_bounded(tiny_model, tmp_path, watches):
    with (
        after_logging(lambda step: os.kill(watches[-1].processes["policy worker 0"].pid, signal.SIGKILL)),
        pytest.raises(WorkerLost, match=r"(?s)policy worker 0 .* died.*not started again, as cluster.max_restarts=1"),
    ):
        run("sft", tiny_model("llama"), tmp_path / "run", *RAY, "cluster.max_restarts=1")
    assert len(watches) == 2


@pytest.mark.long
def test_the_rank_that_the_others_wait_for_is_named_in_time(watches):
    def stuck_in_a_loop():
        while True:
            time.sleep(1)

    with cpu_workers(2) as workers:
        watches[0].deadline_seconds, started = 2, time.monotonic()
        with pytest.raises(
            WorkerLost, match=r"^policy worker 1 .* hangs: it is in stuck_in_a_loop .*\n.*passed cluster"
        ):
            workers.apply(lambda worker: stuck_in_a_loop() if worker.rank else torch.distributed.barrier())
        assert time.monotonic() - started < 2 + 30


@pytest.mark.long
def test_out_of_memory_and_a_death_while_others_are_busy(watches):
    with cpu_workers(2) as workers:
        with pytest.raises(
            RunError, match=r"policy worker 1 .*can't allocate memory.*lower .*train_mb_tokens"
        ) as error:
            workers.apply(lambda worker: torch.empty(worker.rank << 50).shape)
        assert not isinstance(error.value, WorkerLost)  # new workers would need as much
        waiting = workers.start(Call(lambda worker: time.sleep(600 * worker.rank), [(), ()], {}, is_method=False))
        time.sleep(1)  # worker 0 has answered, and nothing waits for it
        os.kill(watches[0].processes["policy worker 0"].pid, signal.SIGKILL)
        started = time.monotonic()
        with pytest.raises(WorkerLost, match=r"^policy worker 0 \(pid \d+ on .*\) died: its process ended"):
            waiting()
        assert time.monotonic() - started < 30


def test_out_of_memory_in_process_names_the_keys(local_group):
    with pytest.raises(RunError, match=r"lower policy\.sequence_packing\.train_mb_tokens"):
        local_group.apply(lambda worker: torch.empty(1 << 50))


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("overlapped", ["false", "true"])
def test_a_resume_with_vllm_gives_the_same_bits(tiny_model, tmp_path, overlapped):
    settings = *RAY, "policy.generation.backend=vllm", "policy.generation.vllm_cfg.cpu_kv_cache_mib=64"
    settings += "policy.max_total_sequence_length=96", f"grpo.async_grpo.enabled={overlapped}"
    with stopped_after(4):
        run("grpo", tiny_model("wide llama"), tmp_path / "run", *settings)
    folders = (run("grpo", tiny_model("wide llama"), tmp_path / name, *settings) for name in ("run", "unbroken"))
    assert_same_run(*folders)


def held(_=None):
    class Mallinfo(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "in_use", "i", "j")]

    gc.collect()
    libc, process = ctypes.CDLL(None), psutil.Process()
    libc.malloc_trim(0)  # or resident memory would count what has been freed
    libc.mallinfo2.restype = Mallinfo
    heap = libc.mallinfo2()
    return {
        "resident MiB": process.memory_info().rss >> 20,
        "heap MiB": round((heap.in_use + heap.mapped) / 2**20, 1),
        "Python objects": len(gc.get_objects()),
        "files": process.num_fds(),
        "threads": process.num_threads(),
        "Ray objects": len(ray._private.worker.global_worker.core_worker.get_all_reference_counts()),
    }


@pytest.mark.parametrize("algorithm", ["dpo", pytest.param("grpo", marks=pytest.mark.slow)])
@pytest.mark.long
def test_500_steps_leak_nothing(tiny_model, tmp_path, watches, monkeypatch, algorithm):
    """In float32, since in bf16 a CPU worker's heap takes longer to level off. With -s, this prints the figures."""
    monkeypatch.setattr(logging.getLogger("nemo_rl_lite"), "propagate", False)  # or pytest would keep every record
    seen = {}

    def measure(step):
        if step in (99, 499):  # when no checkpoint is being written
            workers = ray.get([actor.__ray_call__.remote(held) for actor in watches[0].actors.values()])
            seen[step] = [held(), *workers]

    settings = [f"{algorithm}.max_num_steps=500", f"{algorithm}.max_num_epochs=500", f"{algorithm}.val_period=20"]
    settings += ["precision=float32", *["grpo.async_grpo.enabled=true"] * (algorithm == "grpo")]
    with after_logging(measure):
        run(algorithm, tiny_model("llama"), tmp_path / "run", *RAY, "checkpointing.save_period=10", *settings)
    growth = {
        kind: [late[kind] - early[kind] for early, late in zip(*seen.values(), strict=True)] for kind in seen[99][0]
    }
    print("growth:", growth)
    # One leaked file, thread or object for each save would be 40, and one copy of the state for each would be 14 MiB.
    allowed = {"resident MiB": 12, "heap MiB": 4, "Python objects": 300, "files": 4, "threads": 4, "Ray objects": 4}
    assert {kind: amounts for kind, amounts in growth.items() if max(amounts) > allowed[kind]} == {}
