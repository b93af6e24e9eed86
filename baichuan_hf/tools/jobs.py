"""One requested completion: its sampling, its text, and why it ended."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..chat import GrowingText
from ..decoding import Choices
from ..sampling import draw, shortlisted


@dataclasses.dataclass
class Sampling:
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None

    @classmethod
    def of(cls, config: GenerationConfig, **asked: Any) -> "Sampling":
        """What the request leaves out is as in the model's own `generate()`."""
        defaults = {
            "temperature": (config.temperature or 1) if config.do_sample else 0,
            "top_k": 50 if config.top_k is None else config.top_k,
            "top_p": config.top_p or 1,
            "repetition_penalty": config.repetition_penalty or 1,
        }
        return cls(**defaults | {name: value for name, value in asked.items() if value is not None})

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-4

    def processors(self, prompt_length: int) -> LogitsProcessorList:
        def discourage_repeats(ids: Tensor, scores: Tensor) -> Tensor:
            counts = torch.bincount(ids[0, prompt_length:], minlength=scores.shape[-1])
            return scores - counts * self.frequency_penalty - (counts > 0) * self.presence_penalty

        steps: list[Any] = []
        if self.repetition_penalty != 1:
            steps.append(RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.frequency_penalty or self.presence_penalty:
            steps.append(discourage_repeats)
        if not self.is_greedy:
            steps.append(TemperatureLogitsWarper(float(self.temperature)))
            steps += [TopKLogitsWarper(self.top_k)] if self.top_k else []
            steps += [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        return shortlisted(LogitsProcessorList(steps))


class Job:
    """Calls `report(job, text, None)` as text comes, and `report(job, text, reason)` once, last."""

    def __init__(
        self,
        prompt: list[int],
        budget: int,
        sampling: Sampling,
        text: GrowingText,
        end_ids: list[int],
        stops: list[str],
        report: Callable[["Job", str, str | None], None],
    ) -> None:
        self.prompt, self.budget, self.report = prompt, budget, report
        self.text, self.end_ids, self.stops = text, end_ids, stops
        self.made, self.unsent = 0, ""
        self.is_cancelled = self.is_over = False
        self.sampling = sampling

    def choices(self) -> Choices:
        config = GenerationConfig(do_sample=not self.sampling.is_greedy)
        steering = (self.sampling.processors(len(self.prompt)), StoppingCriteriaList([self.take]))
        choices = Choices(torch.tensor([self.prompt]), *steering, config, streamer=None)
        if config.do_sample and self.sampling.seed is not None:
            generator = torch.Generator().manual_seed(self.sampling.seed % 2**63)
            choices.choose = functools.partial(draw, generator=generator)
        return choices

    def take(self, ids: Tensor, scores: Any) -> bool:
        """A stopping criterion: sees each new token, and says whether that was the last."""
        token = int(ids[0, -1])
        self.made += 1
        text = self.unsent + ("" if token in self.end_ids else self.text.add(token))
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.end("stop", text[: min(found)])
        elif token in self.end_ids or self.made == self.budget:
            self.end("stop" if token in self.end_ids else "length", text)
        else:  # hold back what may yet become a stop string
            starts = (
                i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self.stops)
            )
            cut = next(starts, len(text))
            self.unsent = text[cut:]
            if cut:
                self.report(self, text[:cut], None)
        return self.is_over

    def end(self, reason: str, text: str = "") -> None:
        if not self.is_over:
            self.is_over = True
            self.report(self, text, reason)
