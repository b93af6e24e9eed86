"""What a step is given: new tokens of several sequences, which it lays end to end as rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ..model.attention import AttentionMetadata, encode_positions, rotary_angles
from ..model.config import BaichuanConfig

Buffers: TypeAlias = list[tuple[torch.Tensor, ...]]
"""Each layer's keys and values, `[pages, heads, tokens, head_dim]`."""


class Feed(NamedTuple):
    """The newest tokens of one sequence."""

    tokens: Sequence[int]
    positions: Sequence[int]
    slots: np.ndarray
    """Where each of the sequence's tokens keeps its keys and values, these tokens included."""
    outputs: int
    """How many of the last tokens need logits."""
    length: int
    """The length that dynamic rotary scaling goes by."""

    def part(self, start: int, stop: int) -> "Feed":
        later = len(self.tokens) - stop
        outputs = min(max(self.outputs - later, 0), stop - start)
        own = self.tokens[start:stop], self.positions[start:stop]
        return Feed(*own, self.slots[: len(self.slots) - later], outputs, self.length)


def in_passes(feeds: Sequence[Feed], most_rows: int) -> Iterator[list[Feed]]:
    """Cuts the feeds into groups of at most that many rows."""
    group: list[Feed] = []
    room = most_rows
    for feed in feeds:
        start = 0
        while start < len(feed.tokens):
            if not room:
                yield group
                group, room = [], most_rows
            count = min(room, len(feed.tokens) - start)
            group.append(feed.part(start, start + count))
            start, room = start + count, room - count
    yield group


def spans(feeds: Sequence[Feed]) -> Iterator[tuple[Feed, range]]:
    """Each feed with its rows."""
    start = 0
    for feed in feeds:
        yield feed, range(start, start := start + len(feed.tokens))


def output_rows(feeds: Sequence[Feed]) -> list[int]:
    return [row for feed, rows in spans(feeds) for row in rows[len(rows) - feed.outputs :]]


def token_ids(feeds: Sequence[Feed], device: torch.device | str) -> torch.Tensor:
    return torch.tensor([[token for feed in feeds for token in feed.tokens]], device=device)


def flat_positions(
    config: BaichuanConfig, feeds: Sequence[Feed], device: torch.device | str
) -> AttentionMetadata:
    if config.rope["rope_type"] != "dynamic":
        positions = [position for feed in feeds for position in feed.positions]
        return encode_positions(config, torch.tensor([positions], device=device))
    parts = [
        rotary_angles(config, torch.tensor([list(feed.positions)], device=device), feed.length)
        for feed in feeds
    ]
    cos, sin = (torch.cat(tables, dim=2) for tables in zip(*parts, strict=True))
    return AttentionMetadata(rotation=(cos, sin))
