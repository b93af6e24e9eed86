"""OpenAI's routes."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from .schemas import ApiError, ChatRequest, CompletionRequest
from .service import Answer, Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    @router.get("/models")
    async def models() -> Any:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Any:
        service.check_model(name)
        return card

    @router.post("/chat/completions")
    async def chat(http: Request) -> Any:
        return await complete(service, http, ChatRequest)

    @router.post("/completions")
    async def completion(http: Request) -> Any:
        return await complete(service, http, CompletionRequest)

    return router


async def parse(http: Request, kind: Any) -> Any:
    # Any web page may post other types to this machine without asking.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "Send the request with Content-Type: application/json.")
    try:
        return kind.model_validate_json((await http.body()).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ApiError(
            400, f"{place or 'The body'}: {first['msg']}.", param=place or None
        ) from None


_watchers: set[asyncio.Task] = set()  # the event loop holds its tasks only weakly


async def cancel_once_gone(http: Request, answer: Answer) -> None:
    """The server also reports a disconnect when the response is over."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    answer.cancel()


async def complete(service: Service, http: Request, kind: Any) -> Any:
    request, is_chat = await parse(http, kind), kind is ChatRequest
    answer = await service.start(request)
    _watchers.add(watcher := asyncio.create_task(cancel_once_gone(http, answer)))
    watcher.add_done_callback(_watchers.discard)

    name = "chat.completion" + ".chunk" * bool(request.stream) if is_chat else "text_completion"
    identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    head = {"id": identity, "object": name, "created": int(time.time()), "model": service.name}

    def choice(index: int, text: str, reason: str | None, is_first: bool = True) -> dict[str, Any]:
        message = ({"role": "assistant"} if is_first else {}) | {"content": text}
        body = {"delta" if request.stream else "message": message} if is_chat else {"text": text}
        return {"index": index, **body, "logprobs": None, "finish_reason": reason}

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        begun = set()
        try:
            async for index, text, reason in answer:
                yield head | {"choices": [choice(index, text, reason, index not in begun)]}
                begun.add(index)
            if request.stream_options and request.stream_options.include_usage:
                yield head | {"choices": [], "usage": answer.usage()}
        except ApiError as error:
            yield error.body

    async def events() -> AsyncIterator[str]:
        async for chunk in chunks():
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    if request.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    texts, reasons = [""] * len(answer.jobs), {}
    async for index, text, reason in answer:
        texts[index], reasons[index] = texts[index] + text, reason
    choices = [choice(index, text, reasons[index]) for index, text in enumerate(texts)]
    return head | {"choices": choices, "usage": answer.usage()}
