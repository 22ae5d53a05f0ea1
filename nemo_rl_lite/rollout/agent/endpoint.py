"""Serves the chat-completions endpoint. A key belongs to one episode, and works only while that runs."""

import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from nemo_rl_lite.rollout.agent.protocol import MODEL, ApiError, as_stream
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say

MAX_REQUEST_BYTES = 4 << 20  # about a million tokens of text
_RETRY_HEADER = "x-stainless-retry-count"  # which OpenAI's clients send

# Takes a request's body, and whether it is a retry. Returns the completion, and whether to stream it.
Complete = Callable[[bytes, bool], Awaitable[tuple[dict[str, Any], bool]]]


@web.middleware
async def _errors_in_openais_shape(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:  # an unknown path or method, or a body that is too large
        error = ApiError(refusal.status, refusal.text or refusal.reason)
    except ApiError as refusal:
        error = refusal
    return web.json_response(error.body, status=error.status, headers={"x-should-retry": "false"})


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, Complete] = {}
        application = web.Application(middlewares=[_errors_in_openais_shape], client_max_size=MAX_REQUEST_BYTES)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)

    async def start(self, host: str, key: str) -> None:
        """Listens on a free port. `key` is the setting that names the host."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port=0, backlog=socket.SOMAXCONN).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{key}: cannot listen on {host!r}: {error}") from None
        address, port, *_ = self._runner.addresses[0]
        if address in ("0.0.0.0", "::"):
            address = socket.gethostname()
        self.base_url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        say(f"Agent: each episode gets a key for {self.base_url}")

    async def stop(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, complete: Complete) -> Iterator[str]:
        """Yields a new key, whose requests go to `complete`."""
        key = secrets.token_urlsafe(24)
        self._episodes[key] = complete
        try:
            yield key
        finally:
            del self._episodes[key]

    def _authorize(self, request: web.Request) -> Complete:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._episodes:
            raise ApiError(401, "Incorrect API key provided, or its episode has ended", "invalid_api_key")
        return self._episodes[key]

    async def _models(self, request: web.Request) -> web.Response:
        self._authorize(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "nemo-rl-lite"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        self._authorize(request)
        if (request.content_length or 0) > MAX_REQUEST_BYTES:  # without reading it
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
        body = await request.read()
        complete = self._authorize(request)  # again, since its episode may have ended meanwhile
        completion, streams = await complete(body, request.headers.get(_RETRY_HEADER, "0") != "0")
        if streams:
            return web.Response(text=as_stream(completion), content_type="text/event-stream")
        return web.json_response(completion)
