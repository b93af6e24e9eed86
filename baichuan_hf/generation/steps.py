"""One pass over the weights, for any mix of prompts and single tokens."""

import contextlib
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

from torch import Tensor

from ..kernels.dispatch import can_use_cpu_kernels, most_kernel_rows
from ..model.modeling import BaichuanForCausalLM
from .feeds import Buffers, Feed
from .replay import Replay
from .snapshot import Snapshot, is_self_contained

CHECK_SECONDS = 0.05


class Memory(Protocol):
    """Where the keys and values of a step's sequences are kept."""

    def buffers(self) -> Buffers | None:
        """Each layer's keys and values, which the feeds' slots index. None if they cannot."""

    def forward(self, model: BaichuanForCausalLM, feeds: Sequence[Feed]) -> Tensor:
        """A step through the model's own `forward`."""


class Step:
    """Replays kernels where that gives what `forward` would, and otherwise calls `forward`.

    The choice is made again whenever the model has changed since the last step.
    """

    is_alone = False
    """Set where no user's code runs between steps. Only another thread can then change the model,
    so it is checked every CHECK_SECONDS and not at each token."""
    next_check = 0.0

    def __init__(self, model: BaichuanForCausalLM, memory: Memory, most_rows: int) -> None:
        self.model, self.memory, self.most_rows = model, memory, most_rows
        self.snapshot: Snapshot | None = None
        self.replay: Replay | None = None
        self.is_checked, self.was_replayed, self.row_limit = False, False, 0.0
        if can_use_cpu_kernels(next(model.parameters())):
            is_quantized = any(hasattr(module, "blocks") for module in model.modules())
            self.row_limit = most_kernel_rows(None if is_quantized else model.dtype)

    def __call__(self, feeds: Sequence[Feed]) -> Tensor:
        """The logits that the feeds ask for, in their order. They are valid until the next step."""
        self.was_replayed = self.is_checked or self.prepare(sum(len(f.tokens) for f in feeds))
        self.is_checked = False
        if self.was_replayed and self.replay is not None:
            return self.replay(feeds)
        return self.memory.forward(self.model, feeds)

    def can_speculate(self) -> bool:
        """Only a replay gives a token the same logits whichever tokens share its step."""
        self.is_checked = self.prepare(rows=1)
        return self.is_checked and self.model.config.rope["rope_type"] != "dynamic"

    def finish(self) -> None:
        """Called after the last step."""

    def is_current(self) -> bool:
        """Whether the model is still as it was in the last step."""
        if self.snapshot is None:
            return False
        buffers = self.memory.buffers()
        if self.is_alone and perf_counter() < self.next_check:
            return self.snapshot.has_cache(buffers)
        is_same = self.snapshot.has_cache(buffers) and self.snapshot.holds()
        self.next_check = perf_counter() + CHECK_SECONDS if is_same else 0
        return is_same

    def prepare(self, rows: int) -> bool:
        """Records the model again if it has changed. Says whether that many rows are replayed."""
        model = self.model
        if rows > self.row_limit:
            return False
        if not self.is_current():
            self.replay, buffers = None, self.memory.buffers()
            self.snapshot = Snapshot(model, buffers)
            if buffers and can_use_cpu_kernels(buffers[0][0]) and is_self_contained(model):
                with contextlib.suppress(NotImplementedError):
                    self.replay = Replay(model, buffers, self.most_rows)
        return self.replay is not None
