"""Joins a Ray cluster, or starts an embedded one that stays on loopback."""

import functools
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_rl_lite.utils.compat import ray as ray_compat
from nemo_rl_lite.utils.environment import environment
from nemo_rl_lite.utils.errors import InputError, RunError, summarize

CONNECT_SECONDS = 10
_EMBEDDED_ENV = {
    **ray_compat.LOOPBACK_ENV,
    **ray_compat.NO_IDLE_WORKERS_ENV,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def _log_level() -> Any:
    """Returns a level's name, which `ray.init` accepts although it is annotated with int."""
    return os.environ.get("RAY_LOGGER_LEVEL", "error")


def _create_auth_token() -> None:
    """Creates the token that Ray would otherwise create on first use, with a long notice."""
    if any(name.startswith("RAY_AUTH_") for name in os.environ):
        return
    folder = Path.home() / ".ray"
    owner_only = functools.partial(os.open, mode=0o600)
    with suppress(OSError):  # the token exists, or Ray will say what is wrong
        folder.mkdir(mode=0o700, exist_ok=True)
        with open(folder / "auth_token", "x", opener=owner_only) as file:
            file.write(secrets.token_hex(32))


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Undoes the SIGTERM handler that `ray.init` installs, which aborts a driver that is waiting for a result."""
    handler = signal.getsignal(signal.SIGTERM)  # None if it was installed from C, and cannot be put back
    try:
        yield
    finally:
        # Only the main thread may set a handler, so in any other Ray has installed none.
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _holding_back_signals() -> Iterator[None]:
    """Delivers a Ctrl-C or SIGTERM only after the block. Interrupted as it starts, Ray would leave processes behind."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _start_embedded() -> None:
    import ray

    _create_auth_token()
    with ray_compat.on_loopback(), ray_compat.without_api_server(), ray_compat.in_own_process_groups():
        try:
            ray.init("local", include_dashboard=False, logging_level=_log_level())
        except Exception as error:  # a timeout is a plain Exception
            raise RunError(
                f"Ray did not start: {summarize(error)}. It waits only 30 s, so on a busy machine try again. "
                "logger.verbose=true shows its logs, and cluster.launcher=local needs no Ray"
            ) from None


def _check_reachable(address: str) -> None:
    """Raises if nothing listens at `[SCHEME://]HOST:PORT`. Ray itself would retry for many minutes."""
    location, _, port = address.rpartition(":")
    if not port.isdigit():  # such as "auto"
        return
    host = location.rpartition("/")[2].strip("[]")
    socket.create_connection((host, int(port)), CONNECT_SECONDS).close()


def _join(address: str) -> None:
    import ray

    try:
        _check_reachable(address)
        ray.init(address, logging_level=_log_level())
    except Exception as error:  # a timeout is a plain Exception
        raise InputError(f"cluster.address: cannot join Ray at {address!r}: {summarize(error)}") from None


@contextmanager
def ray_session(address: str | None) -> Iterator[str]:
    """Connects to Ray for the length of the block, and yields a description of which Ray it is.

    A Ray that the caller has initialized is used and left running. Any thread may enter the block, but the same thread
    must leave it: on Linux, an embedded Ray's processes die with the thread that started them.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    is_embedded = address == "local"
    with environment(_EMBEDDED_ENV if is_embedded else {}):
        import ray  # only now, since it reads the environment on import

        if ray.is_initialized():
            yield "the Ray that this process had started"
            return
        try:
            with _keeping_sigterm_handler():
                if is_embedded:
                    with _holding_back_signals():
                        _start_embedded()
                else:
                    _join(address)
            yield "an embedded Ray" if is_embedded else f"the Ray cluster at {address}"
        finally:
            ray.shutdown(wait_for_processes=True)
