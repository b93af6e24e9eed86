"""The application, and the guards in front of it."""

import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .api import routes
from .monitoring import Metrics, Monitor
from .schemas import ApiError
from .service import Service

MAX_BODY_BYTES = 1 << 20
POLICY = b"default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
LOOPBACK = ("127.0.0.1", "localhost", "::1")
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}


class Guards:
    def __init__(self, app: ASGIApp, key: str | None, is_private: bool) -> None:
        self.app, self.key, self.is_private = app, key, is_private

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self.check(request := Request(scope, receive))
            unread = [{"type": "http.request", "body": await limited_body(request)}]
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"content-security-policy", POLICY)]
            await send(message)

        await self.app(scope, receive_again, send_with_policy)

    def check(self, request: Request) -> None:
        # A web page can reach this machine by pointing a name of its own at it.
        if self.is_private and not self.key and request.url.hostname not in LOOPBACK:
            raise ApiError(403, "Without an API key, this server answers only as localhost.")
        if self.key and request.scope["path"] not in (*PAGE, "/health"):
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


async def in_openai_shape(_: Request, error: ApiError | HTTPException) -> Response:
    is_ours = isinstance(error, ApiError)
    return (error if is_ours else ApiError(error.status_code, error.detail)).response()  # type: ignore[union-attr]


async def page(request: Request) -> Response:
    name, kind = PAGE[request.scope["path"]]
    file = Path(__file__).with_name("page") / name
    return FileResponse(file, media_type=kind, headers={"cache-control": "no-cache"})


def build_app(service: Service, key: str | None, host: str, origins: Sequence[str]) -> FastAPI:
    handlers: dict = dict.fromkeys((ApiError, HTTPException), in_openai_shape)
    app, metrics = FastAPI(openapi_url=None, exception_handlers=handlers), Metrics(service)
    app.include_router(routes(service))
    for path in PAGE:
        app.get(path)(page)
    app.get("/metrics")(
        lambda: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
    )
    app.add_middleware(Guards, key=key, is_private=host in LOOPBACK)
    if origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
    app.add_middleware(Monitor, metrics=metrics)
    return app


class Server(uvicorn.Server):
    """When it is told to stop, each open request ends with an error."""

    def __init__(
        self,
        service: Service,
        key: str | None = None,
        host: str = LOOPBACK[0],
        origins: Sequence[str] = (),
    ) -> None:
        app, self.service = build_app(service, key, host, origins), service
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=3)
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.service.close()
        await super().shutdown(sockets)
