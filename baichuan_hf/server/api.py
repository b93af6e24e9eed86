"""The routes: OpenAI's, those for operators, and the one that the chat page needs."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from markdown_it import MarkdownIt
from pydantic import BaseModel, ValidationError

from ..generation.jobs import Update
from .choices import ChatChoice, TextChoice
from .schemas import ApiError, ChatRequest, CompletionRequest, MarkdownRequest, TokenizeRequest
from .service import Answer, Service

Body = TypeVar("Body", bound=BaseModel)
# HTML in an answer stays text, and an image cannot make the browser call another host.
MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    @router.get("/v1/models")
    async def models() -> dict:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict:
        service.check_model(name)
        return card

    @router.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await complete(service, http, await parse(http, ChatRequest))

    @router.post("/v1/completions")
    async def completion(http: Request) -> Response:
        return await complete(service, http, await parse(http, CompletionRequest))

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        ids = await service.tokenize(await parse(http, TokenizeRequest))
        return JSONResponse({"count": len(ids), "max_model_len": service.context, "tokens": ids})

    @router.post("/markdown")
    async def markdown(http: Request) -> dict:
        text = (await parse(http, MarkdownRequest)).text
        return {"html": await asyncio.to_thread(MARKDOWN.render, text)}

    @router.get("/health")
    async def health() -> dict:
        if not service.worker.thread.is_alive():
            raise ApiError(503, "The engine has stopped. See the server's log.")
        return {"status": "ok"}

    return router


async def parse(http: Request, kind: type[Body]) -> Body:
    # Any web page may post other types to this machine without asking.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "Send the request with Content-Type: application/json.")
    try:
        return kind.model_validate_json((await http.body()).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place, is_unknown = ".".join(map(str, first["loc"])), first["type"] == "extra_forbidden"
        problem = "this server has no such field" if is_unknown else first["msg"]
        raise ApiError(400, f"{place or 'The body'}: {problem}.", param=place or None) from None


_watchers: set[asyncio.Task] = set()  # the event loop holds its tasks only weakly


async def cancel_once_gone(http: Request, answer: Answer) -> None:
    """The server also reports a disconnect when the response is over."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    answer.cancel(ApiError(499, "The client has gone."))


async def complete(
    service: Service, http: Request, request: ChatRequest | CompletionRequest
) -> Response:
    answer = http.state.answer = await service.start(request)
    _watchers.add(watcher := asyncio.create_task(cancel_once_gone(http, answer)))
    watcher.add_done_callback(_watchers.discard)

    choices: list[ChatChoice | TextChoice]
    if isinstance(request, ChatRequest):
        prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * request.stream
        choices = [ChatChoice(service, request, job) for job in answer.jobs]
    else:
        prefix, kind = "cmpl", "text_completion"
        choices = [TextChoice(service, request, job) for job in answer.jobs]
    identity = f"{prefix}-{uuid.uuid4().hex}"
    head = {"id": identity, "object": kind, "created": int(time.time()), "model": service.name}

    def shaped(index: int, update: Update) -> dict:
        return {"index": index} | choices[index].shape(update)

    async def chunks() -> AsyncIterator[dict]:
        no_usage = {"usage": None} if request.stream_options.include_usage else {}
        try:
            async for event in answer:
                yield head | {"choices": [shaped(*event)]} | no_usage
            if no_usage:
                yield head | {"choices": [], "usage": answer.usage()}
        except ApiError as error:
            yield error.body

    async def events() -> AsyncIterator[str]:
        async for chunk in chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    if request.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    updates: list[list[Update]] = [[] for _ in choices]
    async for index, update in answer:
        updates[index].append(update)
    whole = [shaped(index, joined(own)) for index, own in enumerate(updates)]
    return JSONResponse(head | {"choices": whole, "usage": answer.usage()})


def joined(updates: list[Update]) -> Update:
    scores = [score for update in updates for score in update.scores]
    return Update("".join(update.text for update in updates), scores, updates[-1].reason)
