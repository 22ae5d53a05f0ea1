"""The environment variables that configure the libraries under a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Workers on one machine need no network, and would otherwise look up its name and listen on it.
SINGLE_NODE_ENV = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

_PASSED_PREFIXES = ("HF_", "NCCL_", "VLLM_")
_EACH_NODES_OWN = ("VLLM_HOST_IP", "NCCL_HOSTID")

# For logger.verbose. Each library is otherwise kept quiet, unless the user has set its variable.
LOG_LEVELS = {"TRANSFORMERS_VERBOSITY": "info", "VLLM_LOGGING_LEVEL": "INFO", "RAY_LOGGER_LEVEL": "info"}


def workers_variables() -> dict[str, str]:
    """Returns the driver's variables that a worker on any node should have."""
    passed = [name for name in os.environ if name.startswith(_PASSED_PREFIXES) or name in LOG_LEVELS]
    return {name: os.environ[name] for name in passed if name not in _EACH_NODES_OWN}


def shows_vllm_logs() -> bool:
    """Whether vLLM was asked for more than its warnings. Importing TRL also sets its variable, to a quiet level."""
    return os.environ.get("VLLM_LOGGING_LEVEL", "").upper() in ("DEBUG", "INFO")


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Temporarily sets those of the variables that the user has not."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
