"""Joins a Ray cluster, or starts one inside this run that stays on loopback."""

import functools
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from unittest import mock

from nemo_rl_lite.cluster.group import environment
from nemo_rl_lite.utils.errors import InputError, summarize

CONNECT_SECONDS = 10
_EMBEDDED_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def _log_level() -> str:
    return os.environ.get("RAY_LOGGER_LEVEL", "error")


def _make_token() -> None:
    """The one that Ray would make on first use, with a long notice."""
    if not any(name.startswith("RAY_AUTH_") for name in os.environ):
        with suppress(OSError):  # it exists, or Ray will say what is wrong
            (folder := Path.home() / ".ray").mkdir(mode=0o700, exist_ok=True)
            with open(folder / "auth_token", "x", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(secrets.token_hex(32))


def _start_embedded(ray: ModuleType) -> None:
    _make_token()
    # A signal to the whole process group, as `timeout` sends, must leave the workers to save. They still end with us.
    apart = functools.partial(ray._private.services.ConsolePopen, start_new_session=sys.platform == "linux")
    # Ray's API server asks cloud metadata addresses who it is, even with the dashboard and usage statistics off, and
    # no setting stops that. We use nothing that it serves.
    with (
        mock.patch("ray._private.services.ConsolePopen", apart),
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
    ):
        ray.init("local", include_dashboard=False, logging_level=_log_level())


def _join(ray: ModuleType, address: str) -> None:
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would retry a wrong address for many minutes
            socket.create_connection((host.rpartition("/")[2].strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=_log_level())
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"cluster.address: cannot join Ray at {address!r}: {summarize(error)}") from None


@contextmanager
def ray_session(address: str | None) -> Iterator[str]:
    """Yields words for which Ray this is. One that the caller has initialized is used and left running."""
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with environment(_EMBEDDED_ENV if address == "local" else {}):
        import ray  # it reads the environment on import

        if ray.is_initialized():
            yield "the Ray that this process had started"
            return
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            if address == "local":
                _start_embedded(ray)
            else:
                _join(ray, address)
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler aborts a driver that is waiting for a result
            yield "an embedded Ray" if address == "local" else f"the Ray cluster at {address}"
        finally:
            ray.shutdown(wait_for_processes=True)
