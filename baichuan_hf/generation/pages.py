"""A cache of fixed size that sequences share, a page at a time, and that remembers their starts."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from ..model.attention import AttentionMetadata, attention
from ..model.modeling import BaichuanForCausalLM
from .feeds import Buffers, Feed, flat_positions, output_rows, spans, token_ids

# Only whole pages are reused, so that no client can guess another's prompt a token at a time.
PAGE_TOKENS = 16


def bytes_per_token(model: BaichuanForCausalLM) -> int:
    config = model.config
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return numbers * model.dtype.itemsize


def free_memory(model: BaichuanForCausalLM) -> int:
    """On several GPUs, each is taken to have as little as the fullest."""
    if gpus := {weight.device for weight in model.parameters() if weight.is_cuda}:
        return len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free - model.get_memory_footprint()  # mapped weights count as available


def page_name(before: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for a page's tokens and for all before them."""
    return hashlib.sha256(before + np.array(tokens, np.int64).tobytes()).digest()


class PagePool:
    """Hands out pages. One that nobody uses keeps its name until it is needed for other tokens."""

    def __init__(self, count: int) -> None:
        self.users = [0] * count
        self.blank = list(reversed(range(count)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.pages: dict[bytes, int] = {}
        self.names: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.blank) + len(self.idle)

    def take(self) -> int:
        if self.blank:
            page = self.blank.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self.pages[self.names.pop(page)]
        self.users[page] = 1
        return page

    def share(self, name: bytes) -> int | None:
        if (page := self.pages.get(name)) is not None:
            self.idle.pop(page, None)
            self.users[page] += 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        if self.pages.setdefault(name, page) == page:
            self.names[page] = name

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's end is forgotten before its start
            self.users[page] -= 1
            if not self.users[page] and page in self.names:
                self.idle[page] = None
            elif not self.users[page]:
                self.blank.append(page)


class PagedMemory:
    """The keys and values in the pages. On a CPU, a page takes no memory until it is written."""

    def __init__(self, model: BaichuanForCausalLM, count: int) -> None:
        config = model.config
        self.heads = config.num_key_value_heads
        shape = (2, count, self.heads, PAGE_TOKENS, config.head_dim)
        devices = [next(layer.parameters()).device for layer in model.model.layers]
        devices = [torch.device("cpu") if device.type == "meta" else device for device in devices]
        self.layers: Buffers = [
            torch.empty(shape, dtype=model.dtype, device=device).unbind() for device in devices
        ]

    def slots(self, page: int) -> np.ndarray:
        return np.arange(PAGE_TOKENS) + page * self.heads * PAGE_TOKENS

    def buffers(self) -> Buffers:
        return self.layers

    def forward(self, model: BaichuanForCausalLM, feeds: Sequence[Feed]) -> Tensor:
        device, metadata = model.device, flat_positions(model.config, feeds, model.device)
        heads = np.arange(self.heads)[:, None] * PAGE_TOKENS
        places = [torch.from_numpy(feed.slots + heads).to(device) for feed in feeds]
        new = [own[:, -len(feed.tokens) :] for own, feed in zip(places, feeds, strict=True)]
        written = torch.cat(new, dim=1)

        def attend(layer: int, query: Tensor, *states: Tensor) -> Tensor:
            cache = [buffer.flatten(0, 2) for buffer in self.layers[layer]]
            for rows, state in zip(cache, states, strict=True):
                rows[written.to(rows.device)] = state[0].to(rows)
            slopes, outputs = metadata.slopes, []
            slopes = None if slopes is None else slopes.to(query.device)
            for own, (feed, span) in zip(places, spans(feeds), strict=True):
                key, value = (rows[own.to(rows.device)][None].to(query) for rows in cache)
                seen = AttentionMetadata(len(feed.slots) - len(span), slopes=slopes)
                outputs.append(attention(query[:, :, span.start : span.stop], key, value, seen))
            return torch.cat(outputs, dim=1)

        kept = torch.tensor(output_rows(feeds), dtype=torch.long, device=device)
        inputs = (token_ids(feeds, device), metadata._replace(attend=attend))
        return model(*inputs, use_cache=False, logits_to_keep=kept, return_dict=True).logits[0]
