"""Imports all that a GRPO run on vLLM needs, in the process that `forked.py` forks from."""

import gc
import importlib
import os

from nemo_rl_lite.generation.vllm import options
from nemo_rl_lite.utils.compat import vllm as vllm_compat
from nemo_rl_lite.utils.environment import SINGLE_NODE_ENV

os.environ.update(options._ENV | options._CPU_ENV | SINGLE_NODE_ENV)
vllm_compat.silence_import_warnings()
for name in (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "nemo_rl_lite.generation.vllm.worker",
    "nemo_rl_lite.algorithms.grpo.algorithm",
    "nemo_rl_lite.cli.compose",
    "tests.support.forked",
    "peft",
):
    importlib.import_module(name)
gc.freeze()
