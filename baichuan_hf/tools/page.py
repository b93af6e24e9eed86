"""The chat page, on Gradio."""

import secrets
from collections.abc import AsyncIterator
from typing import Any

import gradio
from fastapi import FastAPI

from .schemas import ApiError, ChatRequest
from .service import Service


def add_page(app: FastAPI, service: Service, key: str | None) -> None:
    async def respond(message: str, history: list[dict[str, Any]]) -> AsyncIterator[str]:
        try:
            request = ChatRequest.model_validate(
                {"messages": [*history, {"role": "user", "content": message}]}
            )
            answer = await service.start(request)
        except ApiError as error:
            raise gradio.Error(str(error), print_exception=False) from None
        text = ""
        try:
            async for _, new, _ in answer:
                yield (text := text + new)
        finally:
            answer.cancel()

    def lets_in(_: str, password: str) -> bool:
        return secrets.compare_digest(password.encode(), (key or "").encode())

    transcript = gradio.Chatbot(sanitize_html=True, show_label=False, buttons=["copy"], scale=1)
    page = gradio.ChatInterface(
        respond,
        chatbot=transcript,
        title=service.name,
        analytics_enabled=False,
        concurrency_limit=None,
    )
    gradio.mount_gradio_app(
        app,
        page,
        path="/",
        auth=lets_in if key else None,
        auth_message="Give any name, and the API key as the password.",
        max_file_size=1,
        footer_links=[],
        ssr_mode=False,
        theme=gradio.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
    )
