"""Continuous batching: jobs join and leave between steps, and share each pass over the weights.

Transformers' own cannot replay steps or speculate, and its paged attentions would drop ALiBi.
"""

import collections
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..model.modeling import BaichuanForCausalLM
from .feeds import Feed
from .jobs import Completion, Job
from .pages import PAGE_TOKENS, PagedMemory, PagePool, bytes_per_token, free_memory, page_name
from .speculation import Drafter
from .steps import Step

MOST_ROWS = 256


class Member:
    """A job that has begun, with the pages that hold its first `fed` tokens."""

    def __init__(self, job: Job, stable_length: float) -> None:
        self.job, self.fed, self.prompt_length = job, 0, len(job.tokens)
        self.pages: list[int] = []
        self.slots = np.empty(0, np.int64)
        self.names = [b""]  # after this first entry, the name of each whole page
        self.drafter: Drafter | None = None
        # With dynamic rotary scaling, a longer sequence's keys are of no use to any other.
        self.shared_length = stable_length if len(job.tokens) <= stable_length else 0

    @property
    def pages_to_come(self) -> int:
        return -(-self.job.most_tokens // PAGE_TOKENS) - len(self.pages)

    def name_of(self, index: int) -> bytes:
        while len(self.names) <= index + 1:
            start = (len(self.names) - 1) * PAGE_TOKENS
            tokens = self.job.tokens[start : start + PAGE_TOKENS]
            self.names.append(page_name(self.names[-1], tokens))
        return self.names[index + 1]

    def wanted_page(self) -> bytes | None:
        """The name of its next page, if another sequence's copy of that would do."""
        is_wanted = self.fed + PAGE_TOKENS <= min(self.job.first_output, self.shared_length)
        return self.name_of(self.fed // PAGE_TOKENS) if is_wanted else None


class Scheduler:
    """Runs up to `max_batch` jobs at a time, whose keys and values fit `cache_bytes` together.

    A job starts only once there is room for its longest outcome, so none fails for lack of it.
    """

    def __init__(
        self,
        model: BaichuanForCausalLM,
        max_batch: int,
        cache_bytes: int | None = None,
        longest: int = 0,
    ) -> None:
        """`longest` bounds the jobs' lengths, if they are shorter than the model's context."""
        page_bytes = PAGE_TOKENS * bytes_per_token(model)
        context = longest or model.config.context_length
        least = -(-context // PAGE_TOKENS)
        if cache_bytes is None:
            count = max(least, min(least * max_batch, free_memory(model) // 2 // page_bytes))
        elif (count := cache_bytes // page_bytes) < least:
            raise ValueError(
                f"A context of {context} tokens needs {least * page_bytes} bytes of cache memory."
                " Raise --cache-memory, or lower --context."
            )
        self.model, self.max_batch, self.page_bytes = model, max_batch, page_bytes
        self.pool, self.memory = PagePool(count), PagedMemory(model, count)
        self.model_step = Step(model, self.memory, MOST_ROWS)
        self.model_step.is_alone = True
        self.waiting: collections.deque[Job] = collections.deque()
        self.running: list[Member] = []

    def run(self, jobs: Iterable[Job]) -> Iterator[None]:
        """Takes jobs as there is room for them. Yields after each step."""
        for job in jobs:
            self.waiting.append(job)
            while len(self.waiting) > self.max_batch:
                yield self.step()
        while self.waiting or self.running:
            yield self.step()

    @torch.no_grad()
    def step(self) -> None:
        """One pass: a token for each job that is answering, and as much of the prompts as fits."""
        self.retire()
        self.admit()
        if not (plan := self.plan()):
            return
        try:
            logits = self.model_step([feed for _, feed in plan])
        except Exception as error:
            for member, _ in plan:
                member.job.fail(error)
            return
        parts = logits.split([feed.outputs for _, feed in plan])
        for (member, feed), own in zip(plan, parts, strict=True):
            try:
                self.deliver(member, feed, own)
            except Exception as error:
                member.job.fail(error)
        self.retire()

    def retire(self) -> None:
        for member in [member for member in self.running if member.job.is_over]:
            self.running.remove(member)
            self.pool.release(member.pages)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            if not self.waiting[0].is_over:
                member = Member(self.waiting[0], self.model.config.stable_length)
                self.reuse_pages(member)
                if sum(m.pages_to_come for m in (*self.running, member)) > self.pool.available:
                    return self.pool.release(member.pages)
                self.running.append(member)
            self.waiting.popleft()

    def reuse_pages(self, member: Member) -> None:
        while member.fed % PAGE_TOKENS == 0 and (name := member.wanted_page()):
            if (page := self.pool.share(name)) is None:
                break
            self.add_page(member, page)
            member.fed += PAGE_TOKENS

    def add_page(self, member: Member, page: int) -> None:
        member.pages.append(page)
        member.slots = np.concatenate((member.slots, self.memory.slots(page)))

    def plan(self) -> list[tuple[Member, Feed]]:
        answering = [m for m in self.running if m.fed >= m.prompt_length]
        plan = [(m, self.feed(m, [m.job.tokens[-1], *self.draft(m)])) for m in answering]
        # Long passes are more efficient, but hold up the answers.
        room, begun = MOST_ROWS // 2 if answering else MOST_ROWS, set()
        for member in self.running:
            if member.fed >= member.prompt_length:
                continue
            self.reuse_pages(member)
            name = member.wanted_page()
            if room and (name is None or name not in begun):  # else it will reuse that page
                tokens = member.job.tokens[member.fed : member.fed + room]
                plan.append((member, self.feed(member, tokens)))
                room -= len(tokens)
            begun.add(name)
        return plan

    def draft(self, member: Member) -> list[int]:
        """A job that runs alone leaves the processor idle enough to check guesses."""
        job = member.job
        if not (isinstance(job, Completion) and job.most_guesses and len(self.running) == 1):
            member.drafter = None
            return []
        member.drafter = member.drafter or Drafter(job.tokens)
        room = min(job.most_guesses, job.most_tokens - len(job.tokens) - 1)
        return member.drafter.draft(room if self.model_step.can_speculate() else 0)

    def feed(self, member: Member, tokens: list[int]) -> Feed:
        stop = member.fed + len(tokens)
        while len(member.slots) < stop:
            self.add_page(member, self.pool.take())
        outputs = max(0, stop - max(member.fed, member.job.first_output))
        length = max(stop, member.prompt_length)
        return Feed(tokens, range(member.fed, stop), member.slots[:stop], outputs, length)

    def deliver(self, member: Member, feed: Feed, logits: Tensor) -> None:
        job, before = member.job, member.fed
        if member.drafter and isinstance(job, Completion):
            for row in member.drafter.verified(logits, job.sampler, self.model_step.is_current):
                member.fed += 1
                job.take(row, member.fed)
        else:
            member.fed += len(feed.tokens)
            job.computed += len(feed.tokens) * (before < member.prompt_length)
            if len(logits):
                job.take(logits, member.fed)
        shareable = int(min(member.fed, member.shared_length))
        for index in range(before // PAGE_TOKENS, shareable // PAGE_TOKENS):
            self.pool.publish(member.pages[index], member.name_of(index))
