"""From a request to jobs, and from the batcher's thread back to the event loop."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from jinja2 import TemplateError

from ..chat import GrowingText, answer_budget
from ..prompts import Prompter, check_messages
from .batching import Batcher, QueueFull
from .jobs import Job, Sampling
from .schemas import MAX_CHOICES, ApiError, ChatRequest, CompletionRequest, Request


class Answer:
    """The jobs of one request. Iterating gives (choice index, new text, finish reason or None)."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.events: asyncio.Queue[tuple[int, str, str | None]] = asyncio.Queue()
        self.loop, self.prompt_tokens = asyncio.get_running_loop(), 0

    def report(self, job: Job, text: str, reason: str | None) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, (self.jobs.index(job), text, reason))

    async def __aiter__(self) -> AsyncIterator[tuple[int, str, str | None]]:
        unfinished = len(self.jobs)
        while unfinished:
            index, text, reason = await self.events.get()
            if reason in ("error", "cancelled"):
                raise ApiError(500, "The generation failed or was cancelled. See the server's log.")
            unfinished -= reason is not None
            yield index, text, reason

    def cancel(self) -> None:
        for job in self.jobs:
            job.is_cancelled = True

    def usage(self) -> dict[str, int]:
        read, made = self.prompt_tokens, sum(job.made for job in self.jobs)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


class Service:
    def __init__(
        self, name: str, model: Any, tokenizer: Any, max_batch: int, max_queue: int
    ) -> None:
        self.name, self.tokenizer, self.settings = name, tokenizer, model.generation_config
        self.context, self.vocab_size = (
            model.config.max_position_embeddings,
            model.config.vocab_size,
        )
        self.prompter = Prompter(tokenizer, self.settings)
        self.batcher = Batcher(model, max_batch, max_queue)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has only the model {self.name!r}."
            raise ApiError(404, message, "model_not_found", "model")

    def prompts(self, request: ChatRequest | CompletionRequest) -> list[list[int]]:
        if isinstance(request, ChatRequest):
            messages = [message.plain() for message in request.messages]
            check_messages(messages)
            return [self.prompter.prompt(messages)]
        if len(request.prompts()) * (request.n or 1) > MAX_CHOICES:
            raise ValueError(f"A request may ask for {MAX_CHOICES} completions at most.")
        prompts = [
            self.prompter.encode(p, True) if isinstance(p, str) else p for p in request.prompts()
        ]
        if not all(ids and 0 <= min(ids) <= max(ids) < self.vocab_size for ids in prompts):
            raise ValueError(f"A prompt needs at least one token, and ids below {self.vocab_size}.")
        return prompts

    async def start(self, request: ChatRequest | CompletionRequest) -> Answer:
        self.check_model(request.model)
        try:
            prompts = await asyncio.to_thread(self.prompts, request)
        except (ValueError, TypeError, TemplateError) as error:
            raise ApiError(400, str(error)) from None
        answer = Answer()
        for prompt in prompts:
            if len(prompt) >= self.context:
                message = (
                    f"The prompt has {len(prompt)} tokens, and the context holds {self.context}."
                )
                raise ApiError(400, message, "context_length_exceeded")
            answer.prompt_tokens += len(prompt)
            answer.jobs += [self.job(request, prompt, i, answer) for i in range(request.n or 1)]
        try:
            self.batcher.submit(answer.jobs)
        except QueueFull:
            raise ApiError(
                429, "The queue is full. Try again shortly.", "rate_limit_exceeded"
            ) from None
        return answer

    def job(self, request: Request, prompt: list[int], choice: int, answer: Answer) -> Job:
        asked = request.model_dump(include={field.name for field in dataclasses.fields(Sampling)})
        asked["seed"] = None if request.seed is None else request.seed + choice
        budget = request.max_completion_tokens or request.max_tokens
        budget = min(
            budget or answer_budget(self.settings, self.context), self.context - len(prompt)
        )
        text, ends = GrowingText(self.tokenizer), self.settings.eos_token_id
        if isinstance(request, CompletionRequest):  # a continuation keeps its leading space
            text.shown = prompt[-4:]
        ends = ends if isinstance(ends, list) else [ends]
        sampling = Sampling.of(self.settings, **asked)
        return Job(prompt, budget, sampling, text, ends, request.stop, answer.report)
