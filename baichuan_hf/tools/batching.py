"""Continuous batching: jobs join and leave between steps, and share each pass over the weights.

Transformers' own cannot replay steps or speculate, and its paged attentions would drop ALiBi.
"""

import collections
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from ..cache import BaichuanCache
from ..decoding import MAX_DRAFT_TOKENS, prefill, speculate
from ..replay import start_steps
from ..speculation import Drafter
from .jobs import Job

PROMPT_CHUNK = 128  # between chunks, the running jobs get a step


class QueueFull(Exception):
    pass


class Member:
    """A job that has begun. Its keys and values are the end of row `row` of `cache`."""

    def __init__(self, job: Job, config: Any) -> None:
        self.job, self.choices = job, job.choices()
        self.cache, self.row = BaichuanCache(config=config), 0
        self.cache.expect(len(job.prompt))

    @property
    def length(self) -> int:
        return self.choices.ids.shape[1] - 1  # the last token has not been fed yet


@contextmanager
def failing(*jobs: Job) -> Iterator[None]:
    """An error ends the jobs that it touches, and no others."""
    try:
        yield
    except Exception:
        logging.exception("A generation failed")
        for job in jobs:
            job.end("error")


class Batcher:
    def __init__(self, model: Any, max_batch: int, max_queue: int) -> None:
        self.model, self.max_batch, self.max_queue = model, max_batch, max_queue
        self.waiting: collections.deque[Job] = collections.deque()
        self.starting: Member | None = None
        self.running: list[Member] = []
        self.step: Any = None
        self.drafter: Drafter | None = None
        self.changed, self.is_closed = threading.Condition(), False
        self.thread = threading.Thread(target=self.work, daemon=True)
        self.thread.start()

    def submit(self, jobs: list[Job]) -> None:
        with self.changed:
            if sum(not job.is_cancelled for job in self.waiting) + len(jobs) > self.max_queue:
                raise QueueFull
            self.waiting.extend(jobs)
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify()
        self.thread.join()

    @torch.no_grad()
    def work(self) -> None:
        while self.wait_for_work():
            staying = [member for member in self.running if not member.job.is_over]
            members = staying + self.admit(has_room=len(staying) < self.max_batch)
            with failing(*(member.job for member in members)):
                if members != self.running:
                    self.regroup(members)
                if members:
                    self.advance()

    def wait_for_work(self) -> bool:
        with self.changed:
            self.changed.wait_for(
                lambda: self.is_closed or self.waiting or self.starting or self.running
            )
            begun = [member.job for member in (*self.running, self.starting) if member]
            for job in (*self.waiting, *begun):
                if job.is_cancelled or self.is_closed:
                    job.end("cancelled")
            self.waiting = collections.deque(job for job in self.waiting if not job.is_over)
            return not self.is_closed

    def admit(self, has_room: bool) -> list[Member]:
        """Reads one chunk of the oldest waiting prompt. Returns its job if that is ready to run."""
        if self.starting is None and has_room and self.waiting:
            with self.changed:
                job = self.waiting.popleft()
            with failing(job):
                self.starting = Member(job, self.model.config)
        if (member := self.starting) is None:
            return []
        with failing(member.job):
            if not member.job.is_over:
                stop = member.cache.get_seq_length() + PROMPT_CHUNK
                ids = member.choices.ids[:, :stop].to(self.model.device)
                positions = torch.arange(ids.shape[1], device=ids.device)[None]
                logits = prefill(self.model, ids, None, positions, member.cache)
                if stop < len(member.job.prompt):
                    return []
                member.choices.add(logits[:, -1].cpu())
        self.starting = None
        return [] if member.job.is_over else [member]

    def regroup(self, members: list[Member]) -> None:
        """Copies the members' keys and values into one new cache, padded on the left."""
        if self.step is not None:
            self.step.finish()
        self.running, self.step, self.drafter = members, None, None
        if not members:
            return
        lengths = torch.tensor([member.length for member in members])
        longest, cache = int(lengths.max()), BaichuanCache(config=self.model.config)
        cache.expect(longest + PROMPT_CHUNK)
        for layer in range(len(cache)):
            owned = [[x[m.row, :, -m.length :] for x in m.cache[layer]] for m in members]
            padded = [[F.pad(x, (0, 0, longest - x.shape[1], 0)) for x in pair] for pair in owned]
            cache.update(*map(torch.stack, zip(*padded, strict=True)), layer)
            for member in members:  # frees the old copy as the new one grows
                member.cache.layers[layer] = cache.layers[layer]
        for row, member in enumerate(members):
            member.cache, member.row = cache, row

        mask = torch.arange(longest) >= longest - lengths[:, None]
        width = MAX_DRAFT_TOKENS + 1 if len(members) == 1 else 1
        self.step = start_steps(self.model, cache, mask, lengths[:, None], width)
        if self.step.width > 1:
            self.drafter = Drafter(members[0].choices.ids[0].tolist())

    def advance(self) -> None:
        if self.drafter is not None:
            return speculate(self.step, self.running[0].choices, self.drafter, MAX_DRAFT_TOKENS)
        logits = self.step(torch.cat([member.choices.ids[:, -1:] for member in self.running]))
        self.step.keep(1)
        for member in self.running:
            with failing(member.job):
                member.choices.add(logits[member.row])
