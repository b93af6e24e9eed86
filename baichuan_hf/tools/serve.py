"""`baichuan-hf serve`: the application, and the guards in front of it."""

import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .api import routes
from .models import load_for_inference
from .page import add_page
from .schemas import ApiError
from .service import Service

MAX_BODY_BYTES = 1 << 20
# An image in an answer's Markdown must not make the browser call another host.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'"
LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Guards:
    def __init__(self, app: Any, key: str | None, is_private: bool) -> None:
        self.app, self.key, self.is_private = app, key, is_private

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self.check(request := Request(scope, receive))
            unread = [{"type": "http.request", "body": await limited_body(request)}]
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"content-security-policy", POLICY)]
            await send(message)

        await self.app(scope, receive_again, send_with_policy)

    def check(self, request: Request) -> None:
        # A web page can reach this machine by pointing a name of its own at it.
        if self.is_private and not self.key and request.url.hostname not in LOOPBACK:
            raise ApiError(403, "Without an API key, this server answers only as localhost.")
        if self.key and request.scope["path"].startswith("/v1"):
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.encode("latin-1"), self.key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")


async def limited_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES} bytes.")
    return bytes(body)


def build_app(service: Service, key: str | None = None, host: str = "127.0.0.1") -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.batcher.close()

    async def in_openai_shape(_: Request, error: Any) -> Any:
        is_ours = isinstance(error, ApiError)
        return (error if is_ours else ApiError(error.status_code, error.detail)).response()

    api = FastAPI(
        openapi_url=None,
        exception_handlers=dict.fromkeys((ApiError, HTTPException), in_openai_shape),
    )
    api.include_router(routes(service))
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.mount("/v1", api)
    add_page(app, service, key)
    app.add_middleware(Guards, key=key, is_private=host in LOOPBACK)
    return app


def run(options: Any) -> None:
    key = os.environ.get("BAICHUAN_API_KEY") if options.api_key is None else options.api_key
    if key == "":
        raise ValueError("The API key is empty. Give one, or leave it out to serve without.")
    if not 0 <= options.port < 2**16:
        raise ValueError(f"--port must be between 0 and 65535, not {options.port}.")
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with socket.create_server((options.host, options.port), family=family) as listener:
        model, tokenizer = load_for_inference(options)
        service = Service(options.model, model, tokenizer, options.max_batch, options.max_queue)
        app = build_app(service, key, options.host)
        print(
            f"Serving {options.model} at http://{options.host}:{listener.getsockname()[1]}",
            flush=True,
        )
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3)
        uvicorn.Server(config).run([listener])
