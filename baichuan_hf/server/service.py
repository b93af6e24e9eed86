"""From a request to jobs, and from the worker's thread back to the event loop."""

import asyncio
import functools
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..generation.grammar import SchemaProcessor, Vocabulary
from ..generation.jobs import Completion, Update, Wishes, one_sequence
from ..generation.scheduler import Scheduler
from ..generation.token_bytes import token_bytes
from ..model.chat import Prompter, answer_budget, check_ids, end_ids
from .schemas import (
    MAX_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    Request,
    TokenizeRequest,
    plain_messages,
)
from .worker import Worker, shutting_down

Result = TypeVar("Result")
GREEDY_BELOW = 1e-4
logger = logging.getLogger("baichuan_hf.server")


class Answer:
    """The jobs of one request, `n` for each prompt. Iterating gives (job's index, its update)."""

    def __init__(self, n: int) -> None:
        self.jobs: list[Completion] = []
        self.events: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()
        self.n, self.loop = n, asyncio.get_running_loop()
        self.first_text_at: float | None = None

    def report(self, index: int, update: Update) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, (index, update))

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        unfinished = len(self.jobs)
        while unfinished:
            if isinstance(event := await self.events.get(), ApiError):
                raise event
            index, update = event
            if update.reason == "error":
                logger.error("A generation failed", exc_info=self.jobs[index].error)
                raise ApiError(500, "The generation failed. See the server's log.")
            self.first_text_at = self.first_text_at or time.monotonic()
            unfinished -= update.reason is not None
            yield event

    def cancel(self, error: ApiError) -> None:
        for job in self.jobs:
            job.is_over = True
        self.events.put_nowait(error)

    def usage(self) -> dict:
        firsts, made = self.jobs[:: self.n], sum(job.made for job in self.jobs)
        read = sum(job.prompt_length for job in firsts)
        cached = sum(job.prompt_length - job.computed for job in firsts if job.made or job.computed)
        totals = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return totals | {"prompt_tokens_details": {"cached_tokens": cached}}


class Service:
    def __init__(
        self, name: str, scheduler: Scheduler, tokenizer: PreTrainedTokenizerBase, max_queue: int
    ) -> None:
        self.name, self.model, self.tokenizer = name, scheduler.model, tokenizer
        self.context = self.model.config.context_length
        self.vocab_size = self.model.config.vocab_size
        self.defaults = one_sequence(self.model, GenerationConfig())
        self.prompter = Prompter(tokenizer, self.defaults)
        self.worker = Worker(scheduler, max_queue)
        self.answers: weakref.WeakSet[Answer] = weakref.WeakSet()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.vocab_size, end_ids(self.defaults))

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """Control tokens have their spelling here."""
        spellings = map(self.tokenizer.backend_tokenizer.id_to_token, range(self.vocab_size))
        pairs = zip(token_bytes(self.tokenizer, self.vocab_size), spellings, strict=True)
        return [text or (spelling or "").encode() for text, spelling in pairs]

    async def close(self) -> None:
        self.worker.is_closed = True
        for answer in self.answers:
            answer.cancel(shutting_down())
        await asyncio.to_thread(self.worker.close)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has only the model {self.name!r}."
            raise ApiError(404, message, "model_not_found", "model")

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        self.check_model(request.model)
        if request.messages is None:
            return await checked(self.prompter.encode, request.prompt, True)
        return await checked(self.prompter.prompt, plain_messages(request.messages))

    async def start(self, request: ChatRequest | CompletionRequest) -> Answer:
        self.check_model(request.model)
        answer = Answer(request.n)
        await checked(self.add_jobs, request, answer)
        self.worker.submit([*answer.jobs])
        self.answers.add(answer)
        return answer

    def prompts(self, request: ChatRequest | CompletionRequest, budget: int) -> list[list[int]]:
        if isinstance(request, CompletionRequest):
            if len(request.prompts) * request.n > MAX_CHOICES:
                raise ValueError(f"A request may ask for {MAX_CHOICES} completions at most.")
            return [
                self.prompter.encode(p, True) if isinstance(p, str) else p for p in request.prompts
            ]
        messages = plain_messages(request.messages)
        if request.truncation == "auto":
            return [self.prompter.fitted(messages, self.context, budget)]
        return [self.prompter.prompt(messages)]

    def add_jobs(self, request: ChatRequest | CompletionRequest, answer: Answer) -> None:
        budget = (
            answer_budget(self.defaults, self.context) if request.budget is None else request.budget
        )
        if max(request.logit_bias, default=0) >= self.vocab_size:
            raise ValueError(f"logit_bias takes ids below {self.vocab_size}.")
        for prompt in self.prompts(request, budget):
            if min(prompt, default=-1) < 0:
                raise ValueError("A prompt needs at least one token, and no negative id.")
            check_ids(prompt, self.vocab_size)
            if len(prompt) + bool(budget) > self.context:
                message = (
                    f"The prompt has {len(prompt)} tokens, and the context holds {self.context}."
                )
                raise ApiError(400, message, "context_length_exceeded")
            settings = self.settings(request)
            settings.max_new_tokens = min(budget, self.context - len(prompt))
            for choice in range(request.n):
                wishes = self.wishes(request, len(prompt), choice)
                report = functools.partial(answer.report, len(answer.jobs))
                answer.jobs.append(
                    Completion(self.model, self.tokenizer, prompt, settings, wishes, report)
                )

    def settings(self, request: Request) -> GenerationConfig:
        """What the request leaves out is as in the model's own `generate()`."""
        asked = request.model_dump(include={"temperature", "top_p", "top_k", "min_p"})
        samples = self.defaults.do_sample
        if request.temperature is not None:
            samples = request.temperature >= GREEDY_BELOW
        settings = (
            GenerationConfig(do_sample=True, **asked)
            if samples
            else GenerationConfig(do_sample=False)
        )
        settings.repetition_penalty = request.repetition_penalty
        return one_sequence(self.model, settings)

    def wishes(self, request: ChatRequest | CompletionRequest, length: int, choice: int) -> Wishes:
        seed = None if request.seed is None else request.seed + choice
        wishes = Wishes(stops=request.stop, seed=seed, top_logprobs=request.alternatives)
        if isinstance(request, CompletionRequest):
            wishes.scores_prompt = request.echo and request.alternatives is not None
            wishes.continues_text = True
        if request.logit_bias or request.presence_penalty or request.frequency_penalty:
            wishes.processors.append(OpenAiBiases(request, length, self.vocab_size))
        if (schema := request.response_format.definition) is not None:
            wishes.processors.append(SchemaProcessor(self.vocabulary, schema))
        if request.alternatives is not None:
            self.token_bytes  # noqa: B018  (computed here, off the event loop)
        return wishes


class OpenAiBiases:
    """`logit_bias`, and the two penalties on tokens that the answer has used already."""

    def __init__(self, request: Request, prompt_length: int, vocab_size: int) -> None:
        self.request = request
        self.prompt_length = prompt_length
        self.bias = torch.zeros(vocab_size)
        self.bias[list(request.logit_bias)] = torch.tensor(list(request.logit_bias.values()))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        used, counts = ids[0, self.prompt_length :].unique(return_counts=True)
        scores = scores + self.bias.to(scores.device)
        scores[0, used] -= counts * self.request.frequency_penalty + self.request.presence_penalty
        return scores


async def checked(work: Callable[..., Result], *args: object) -> Result:
    """Runs `work` off the event loop, and blames the request for what it refuses."""
    try:
        return await asyncio.to_thread(work, *args)
    except (ValueError, TypeError, TemplateError) as error:
        raise ApiError(400, str(error)) from None
