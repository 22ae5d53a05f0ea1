"""Wraps every use of Ray's private or undocumented API. Tested with Ray 2.61, by tests/compat/test_ray.py.

Ray reads the environment when it is imported, and `ray_session` sets it first. So only the functions here import Ray.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Keeps Ray on loopback. Despite its name, the variable works on Linux too."""

NO_IDLE_WORKERS_ENV = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
"""Stops Ray from starting a Python process for each core. Our actors have their own environments, so they use none."""


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # raises if Ray has renamed it, where a plain assignment would do nothing
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def on_loopback() -> Iterator[None]:
    """Makes `ray.init` bind to loopback, even if Ray was imported before `LOOPBACK_ENV` was set."""
    from ray._private import ray_constants

    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def without_api_server() -> Iterator[None]:
    """Makes `ray.init` skip the API server, which serves the dashboard and Ray Jobs.

    The server queries cloud metadata addresses even with the dashboard and usage statistics off. No setting stops that.
    """
    from ray._private.node import Node

    with _replaced(Node, "start_api_server", lambda *args, **kwargs: None):
        yield


@contextmanager
def in_own_process_groups() -> Iterator[None]:
    """Makes `ray.init` start Ray's processes outside the driver's process group, for which it has no option.

    A signal to the whole group, as `timeout` sends, must leave the workers alive to save a checkpoint. This applies
    only on Linux, where the kernel still kills those processes when the thread that started them ends.
    """
    from ray._private import services

    popen = functools.partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    with _replaced(services, "ConsolePopen", popen):
        yield


def session_dir() -> Path:
    """Returns the folder of Ray's own files on this node. The runtime context gives only its two parts."""
    import ray

    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def bundle_node_ids(placement_group: Any) -> dict[int, str]:
    """Maps each bundle's index to its node's id. Only a developer API has this, under an undocumented key."""
    from ray.util.placement_group import placement_group_table

    return placement_group_table(placement_group)["bundles_to_node_id"]


def ping(actor_handle: Any) -> Any:
    """Submits a no-op to an actor, and returns its ObjectRef. Ray adds this undocumented method to every actor."""
    return actor_handle.__ray_ready__.remote()


def apply_on(actor_handle: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Submits `function(instance, *args)` to an actor, and returns its ObjectRef.

    Only this developer API runs a function that is not one of the actor's methods.
    """
    return actor_handle.__ray_call__.remote(function, *args)


def cause_of_death(error: Exception) -> str:
    """Returns Ray's reason for an actor's death on one line, or "" if it gives none.

    `ActorDiedError` keeps the reason only in its text, after a headline and the actor's tab-indented details.
    """
    lines = str(error).splitlines()[1:]
    return " ".join(line.strip() for line in lines if not line.startswith("\t"))


def exited_without_notice(error: Exception) -> bool:
    """Tells whether an actor's process just vanished, as after SIGKILL or a crash.

    This matches text, since Ray raises the same `ActorDiedError` after `ray.kill` or a lost node, with no exit type.
    """
    return "Worker unexpectedly exits" in cause_of_death(error)
