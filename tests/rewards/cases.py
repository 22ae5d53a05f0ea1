"""Rewards that are hard on whatever runs them. Those that take a `log` write process ids to that file."""

import asyncio
import ctypes
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ProcessPoolExecutor

pool = ProcessPoolExecutor(1)


def _note(log, pid):
    with open(log, "a") as file:
        print(pid, file=file)


def runs_code(prompt, completion, row):
    child = multiprocessing.Process(target=time.sleep, args=(60,))
    child.start()
    child.join(0.5)
    child.terminate()
    child.join()
    _note(row["log"], child.pid)
    return -1.0 if child.exitcode == -signal.SIGTERM else 0.0


def keeps_a_pool(prompt, completion, row):
    _note(row["log"], pool.submit(os.getpid).result())
    return len(completion)


def sets_its_own_alarm(prompt, completion, row):
    """Does to the alarm what math-verify does."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(5)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    time.sleep(float(completion))
    return 1.0


def catches_everything(prompt, completion, row):
    try:
        time.sleep(float(completion))
    except BaseException:
        return 0.5
    return 1.0


async def catches_its_cancellation(prompt, completion, row):
    try:
        await asyncio.sleep(float(completion))
    except BaseException:
        return 0.5
    return 1.0


async def never_awaits(prompt, completion, row):
    time.sleep(float(completion))
    return 1.0


def ignores_signals(prompt, completion, row):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(float(completion))
    return 1.0


async def blocks_briefly(prompt, completion, row):
    await asyncio.sleep(0.01)
    time.sleep(0.1)
    await asyncio.sleep(0.01)
    return 1.0


def crashes(prompt, completion, row):
    if completion == "crash":
        ctypes.string_at(0)
    return 1.0


def is_killed_once(prompt, completion, row):
    if not os.path.exists(row["log"]):
        _note(row["log"], os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)
    return 1.0


def process_id(prompt, completion, row):
    return os.getpid()


def raises(prompt, completion, row):
    return row["absent"]


async def draws(prompt, completion, row):
    first = random.random()
    await asyncio.sleep(float(completion))
    return first + random.random()


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if data_source != "sums":
        return None
    return {"score": float(ground_truth in solution_str), "index": extra_info["index"], "remark": "not a number"}


def batched(prompts, completions, answer, **columns):
    return [float(a in c[-1]["content"]) if a else None for c, a in zip(completions, answer, strict=True)]
