"""Runs real vLLM in a few seconds, where a Ray actor takes a minute. Most of that is imports, which here happen once.

Each call gets a fresh fork, since vLLM cannot be started twice in a process. There the policy shares its process.
"""

import io
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import forkserver
from unittest import mock

from nemo_rl_lite.algorithms import on_policy
from nemo_rl_lite.cluster.launch import choose_engines
from tests.support.runs import grpo_config, start_grpo

SMALL = "policy.generation.vllm_cfg.cpu_kv_cache_mib=64", "policy.max_total_sequence_length=96"
_SERVER = forkserver.ForkServer()  # not the default one, which other tests start with other imports
_SERVER.set_forkserver_preload(["tests.support.vllm_imports"])


def _as_if_on_ray(cluster, *arguments):
    return choose_engines(cluster.model_copy(update={"launcher": "ray"}), *arguments)


def _call(function, arguments):
    printed = io.StringIO()
    logging.getLogger("nemo_rl_lite").handlers = [logging.StreamHandler(printed)]
    with mock.patch.object(on_policy, "choose_engines", _as_if_on_ray):
        return function(*arguments), printed.getvalue()


@contextmanager
def fork():
    """Yields a function that calls a module's function in the fork, and returns its result and what it printed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        with mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(_call, function, arguments).result(timeout=600)


def in_fork(function, *arguments):
    with fork() as call:
        return call(function, *arguments)


def _with_grpo(function, folder, output_dir, settings):
    with start_grpo(grpo_config(folder, output_dir, *SMALL, *settings)) as grpo:
        assert grpo.sampler.backend == "vllm"
        return function(grpo)


def on_vllm(function, folder, output_dir, *settings):
    """Starts GRPO on vLLM in a fork. Returns `function(grpo)`, and what was printed."""
    return in_fork(_with_grpo, function, folder, output_dir, settings)
