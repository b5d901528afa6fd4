"""The routes, and what a request must pass before it costs any work."""

import asyncio
import base64
import ctypes
import hmac
import ipaddress
import json
import socket
import time
import warnings
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pydantic
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tvmcast.runtime.errors import ArgumentError, TvmcastError
from tvmcast.serving import bodies
from tvmcast.serving.bodies import BadRequest
from tvmcast.serving.replies import Json, Reply

MOST_BYTES, MOST_REQUESTS, _SECONDS_FOR_A_BODY = 4 << 20, 256, 60
_Body = TypeVar("_Body", bound=bodies.Body)
_M_MMAP_THRESHOLD = -3
_FIELDS = {"sequence_bias": "logit_bias", "json_schema": "response_format", "tools": "tools"}


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _json(document: Json, status: int = 200) -> Response:
    return Response(json.dumps(document), status, media_type="application/json")


def _error(error: BadRequest) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": None}}


def _refusal(error: TvmcastError, field: str) -> BadRequest:
    """The generator's complaint, under the name that its setting has in a body."""
    name, _, rest = str(error).partition(": ")
    return BadRequest(_FIELDS[name], rest) if name in _FIELDS else BadRequest(field, str(error))


def _invalid(error: pydantic.ValidationError) -> BadRequest:
    # Of the forms that a field may have, the one that matched furthest says most.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    first, *inner = [*problem["loc"]] or [""]
    names = (x for x in map(str, inner) if x.isalnum() or (x.isidentifier() and x[0] != "_"))
    field = ".".join([str(first), *(x for x in names if x not in ("str", "int"))])
    return BadRequest(field[:100] or None, problem["msg"])


class Server:
    """An ASGI application."""

    def __init__(self, model: Any, name: str, api_key: str | None, is_local: bool) -> None:
        self._model, self._name, self._key, self._is_local = model, name, api_key, is_local
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "you"}
        self._threads, self._busy = ThreadPoolExecutor(MOST_REQUESTS), 0
        self._encoding = asyncio.Lock()
        routes = [
            Route("/health", lambda _: _json({"status": "ok"})),
            Route("/v1/models", lambda _: _json({"object": "list", "data": [self._card]})),
            Route("/v1/models/{name:path}", lambda _: _json(self._card)),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
        ]
        handlers: Any = {
            BadRequest: lambda _, error: _json(_error(error), error.status),
            HTTPException: lambda _, x: _json(_error(BadRequest(None, x.detail)), x.status_code),
            ClientDisconnect: lambda *_: Response(status_code=400),
        }
        self._routes = Starlette(routes=routes, exception_handlers=handlers)

    def _obstacle(self, http: Request) -> BadRequest | None:
        if self._key:
            given = http.headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
                return BadRequest(None, "the API key is missing or wrong", 401)
        # A web page can point a name of its own at this machine.
        elif self._is_local and not _is_loopback(http.url.hostname):
            return BadRequest(
                None, "with no API key, the Host must be this machine's loopback", 403
            )
        if self._busy >= MOST_REQUESTS:
            return BadRequest(None, f"{MOST_REQUESTS} requests are under way; try again", 429)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/health" and (obstacle := self._obstacle(Request(scope))):
            return await _json(_error(obstacle), obstacle.status)(scope, receive, send)
        self._busy += 1
        try:
            await self._routes(scope, receive, send)
        finally:
            self._busy -= 1

    async def _in_thread(self, field: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        except TvmcastError as error:
            raise _refusal(error, field) from None

    async def _body(self, http: Request, kind: type[_Body], method: str) -> _Body:
        if not hasattr(self._model, method):
            raise BadRequest("model", f"{self._name} does not serve {http.url.path}", 404)
        # A web page can send a form anywhere, and JSON only where it is allowed to.
        if "origin" in http.headers and "json" not in http.headers.get("content-type", "")[:20]:
            raise BadRequest(None, "the Content-Type must be application/json", 415)
        raw = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for part in http.stream():
                    raw += part
                    if len(raw) > MOST_BYTES:
                        raise BadRequest(None, f"a body has at most {MOST_BYTES:,} bytes", 413)
            return kind.model_validate_json(raw)
        except TimeoutError:
            raise BadRequest(None, "the body took too long to arrive", 408) from None
        except pydantic.ValidationError as error:
            raise _invalid(error) from None

    async def _chat(self, http: Request) -> Response:
        return await self._generate(http, await self._body(http, bodies.Chat, "stream"), "messages")

    async def _completions(self, http: Request) -> Response:
        body = await self._body(http, bodies.Completion, "stream")
        return await self._generate(http, body, "prompt")

    async def _generate(self, http: Request, body: Any, field: str) -> Response:
        reply = await self._in_thread(field, Reply, self._model, self._name, body)

        async def close_at_the_end() -> None:
            # This comes when the client leaves, and otherwise after the response.
            while (await http.receive())["type"] != "http.disconnect":
                pass
            reply.close()

        http.state.watcher = asyncio.create_task(close_at_the_end())
        await self._in_thread(field, reply.wait_for_prompts)
        if body.stream:
            return StreamingResponse(self._events(reply, field), media_type="text/event-stream")
        return _json(await self._in_thread(field, reply.whole))

    async def _events(self, reply: Reply, field: str) -> AsyncIterator[str]:
        chunks = reply.chunks()
        try:
            while chunk := await self._in_thread(field, next, chunks, None):
                yield f"data: {json.dumps(chunk)}\n\n"
        except BadRequest as error:
            yield f"data: {json.dumps(_error(error))}\n\n"
        yield "data: [DONE]\n\n"

    async def _embeddings(self, http: Request) -> Response:
        body = await self._body(http, bodies.Embeddings, "encode")
        texts = [body.input] if isinstance(body.input, str) else body.input
        # One call uses every core, and the memory of many would add up.
        async with self._encoding:
            if await http.is_disconnected():
                raise ClientDisconnect
            return await self._in_thread("input", self._embedded, texts, body)

    def _embedded(self, texts: list[str], body: bodies.Embeddings) -> Response:
        rows = np.asarray(self._model.encode(texts), "<f4")
        if body.dimensions not in (None, rows.shape[1]):
            raise BadRequest("dimensions", f"this model's embeddings have {rows.shape[1]}")
        is_packed, count = body.encoding_format == "base64", sum(self._model._token_counts(texts))
        values = (base64.b64encode(row).decode() if is_packed else row.tolist() for row in rows)
        data = [{"object": "embedding", "index": at, "embedding": x} for at, x in enumerate(values)]
        usage = {"prompt_tokens": int(count), "total_tokens": int(count)}
        return _json({"object": "list", "model": self._name, "data": data, "usage": usage})


def listen(host: str, port: int, is_guarded: bool) -> socket.socket:
    """Opens the port. Beyond loopback, something must keep strangers out."""
    if not (is_guarded or _is_loopback(host)):
        raise ArgumentError(
            f"anyone who reaches {host or 'this machine'} could use the model. Set "
            "TVMCAST_API_KEY, or pass --no-api-key if something else guards it"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def serve(server: Server, listener: socket.socket) -> None:
    # A reply's finish_reason says so.
    warnings.filterwarnings("ignore", "generation ended at the model's limit")
    # Any thread may take a step, and glibc would keep each one's freed states in a heap of its own.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    options: Any = {"lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 10}
    uvicorn.Server(uvicorn.Config(server, log_level="warning", **options)).run([listener])
