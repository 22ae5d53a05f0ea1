"""Joins a Ray cluster, or starts one inside this run that stays on loopback."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from nemo_rl_lite.cluster.group import environment
from nemo_rl_lite.errors import InputError, summarize

_EMBEDDED_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@contextmanager
def ray_session(address: str | None) -> Iterator[str]:
    """Yields words for which Ray this is. One that the caller has initialized is used and left running."""
    address = address or os.environ.get("RAY_ADDRESS")
    embedded = address in (None, "", "local")
    with environment(_EMBEDDED_ENV if embedded else {}):
        import ray  # it reads the environment on import

        if ray.is_initialized():
            yield "the Ray that this process had started"
            return
        try:
            if embedded:
                # Ray's API server asks cloud metadata addresses who it is, even with the dashboard and usage
                # statistics off, and no setting stops that. We use nothing that it serves.
                with (
                    mock.patch("ray._private.node.Node.start_api_server"),
                    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                ):
                    ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
            else:
                try:
                    ray.init(address, logging_level=logging.ERROR)
                except (ConnectionError, ValueError, RuntimeError) as error:
                    raise InputError(f"cluster.address: cannot join Ray at {address!r}: {summarize(error)}") from None
            yield "an embedded Ray" if embedded else f"the Ray cluster at {address}"
        finally:
            ray.shutdown(wait_for_processes=True)
