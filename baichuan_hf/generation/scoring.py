"""Log-probabilities of given tokens, and how far one model's predictions are from another's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.passages import Passage
from ..model.modeling import BaichuanForCausalLM
from .jobs import Scoring
from .replay import float32_output
from .scheduler import Scheduler

ROWS_PER_HEAD = 128
MAX_BATCH = 16


class Head(NamedTuple):
    """A model's head, which outlives the rest of the model."""

    module: nn.Module
    dtype: torch.dtype
    device: torch.device

    def logprobs(self, hidden: Tensor) -> Tensor:
        return float32_output(self.module, hidden.to(self.device), self.dtype).log_softmax(-1)


def take_head(model: BaichuanForCausalLM) -> Head:
    """Afterwards the model gives hidden states, which are far smaller, in place of logits."""
    device = next(model.lm_head.parameters()).device
    head = Head(model.lm_head, model.dtype, model.device if device.type == "meta" else device)
    model.set_submodule("lm_head", nn.Identity())
    return head


def hidden_states(
    model: BaichuanForCausalLM, passages: Sequence[Passage], advance: Callable[[int], object]
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yields runs of predictions: their indices among all the passages' places, and their states.

    Passages that start alike, as an exam's do, share the work on that start.
    """
    ready: list[tuple[np.ndarray, Tensor]] = []

    def collect(places: np.ndarray, first: int, hidden: Tensor, stop: int) -> None:
        own = np.arange(*places.searchsorted((stop - len(hidden), stop)))
        ready.append((first + own, hidden[places[own] - (stop - len(hidden))].float().cpu()))
        advance(len(own))

    def jobs() -> Iterator[Scoring]:
        first = 0
        for ids, places, _ in passages:
            use = functools.partial(collect, places, first)
            yield Scoring(ids[: places[-1] + 1].tolist(), int(places[0]), use)
            first += len(places)

    def drained() -> Iterator[tuple[np.ndarray, Tensor]]:
        indices, states = zip(*ready, strict=True)
        ready.clear()
        for own, hidden in zip(
            torch.from_numpy(np.concatenate(indices)).split(ROWS_PER_HEAD),
            torch.cat(states).split(ROWS_PER_HEAD),
            strict=True,
        ):
            if len(own):
                yield own.numpy(), hidden

    longest = max(passage.places[-1] + 1 for passage in passages)
    for _ in Scheduler(model, MAX_BATCH, longest=int(longest)).run(jobs()):
        if sum(len(indices) for indices, _ in ready) >= ROWS_PER_HEAD:
            yield from drained()
    if ready:
        yield from drained()


class Scores:
    """For each prediction: the log-probabilities of its `targets`, and the comparison, if any."""

    def __init__(self, targets: np.ndarray) -> None:
        self.targets = targets
        self.logprobs, self.other_logprobs = np.zeros((2, *targets.shape), np.float32)
        self.kl, self.agrees = np.zeros(len(targets), np.float32), np.zeros(len(targets), bool)

    def add(self, indices: np.ndarray, logprobs: Tensor, other: Tensor | None) -> None:
        targets = torch.from_numpy(self.targets[indices]).long().to(logprobs.device)
        self.logprobs[indices] = logprobs.gather(1, targets).cpu()
        if other is not None:
            other = other.to(logprobs.device)
            self.other_logprobs[indices] = other.gather(1, targets).cpu()
            self.agrees[indices] = (logprobs.argmax(-1) == other.argmax(-1)).cpu()
            self.kl[indices] = (other.exp() * (other - logprobs)).sum(-1).cpu()
