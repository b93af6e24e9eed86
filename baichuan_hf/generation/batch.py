"""The sequences of one `generate()` call, as the rows of the user's cache."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.cache import CACHE_NAME
from ..model.modeling import BaichuanForCausalLM
from .cache import BaichuanCache
from .feeds import Buffers, Feed, token_ids

PROMPT_CHUNK = 512


class BatchMemory:
    """Padding takes up places in the cache, as it does for `forward`, but is never computed."""

    def __init__(
        self, model: BaichuanForCausalLM, cache: BaichuanCache, mask: Tensor, chunk: int | None
    ) -> None:
        """`mask` covers the cached tokens and the prompt."""
        config, self.cache, self.is_token = model.config, cache, mask.bool().cpu().numpy()
        self.length, self.stop = cache.get_seq_length(), mask.shape[1]
        self.has_padding = not self.is_token.all()
        # Dynamic rotary scaling goes by the length of the whole prompt.
        self.chunk = self.stop if config.stable_length < self.stop else chunk or PROMPT_CHUNK
        shape = (len(mask), config.num_key_value_heads, 0, config.head_dim)
        self.like = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.slots: list[np.ndarray] = []
        self.prompt_length, self.room = self.stop, 0
        self.reserve(self.stop)
        if self.has_padding:  # a masked key must still be finite
            is_padding = mask[:, self.length :] == 0
            for buffer in (buffer for layer in cache.layers for buffer in layer.buffers):
                buffer.transpose(1, 2)[:, self.length : self.stop][is_padding] = 0

    def reserve(self, length: int) -> None:
        """Makes room for that many tokens, and works out each row's slots."""
        if length <= self.room:
            return
        for layer in self.cache.layers:
            layer.reserve(length, like=self.like)
        if (room := self.cache.layers[0].buffers[0].shape[2]) != self.room:
            self.room, row_step = room, room * self.like.shape[1]
            spare = max(0, room - self.is_token.shape[1])
            self.is_token = np.pad(self.is_token, ((0, 0), (0, spare)), constant_values=True)
            self.slots = [np.flatnonzero(x) + row * row_step for row, x in enumerate(self.is_token)]
            self.padding = (~self.is_token).sum(-1).tolist()

    def feeds(self, ids: list[list[int]], positions: list[list[int]], outputs: int) -> list[Feed]:
        """For the tokens that come next in each row."""
        self.stop = self.length + len(ids[0])
        self.reserve(self.stop)
        length, feeds = max(row[-1] for row in positions) + 1, []
        for row, pair in enumerate(zip(ids, positions, strict=True)):
            is_token = self.is_token[row, self.length : self.stop].tolist()
            tokens, places = ([*itertools.compress(x, is_token)] for x in pair)
            slots = self.slots[row][: self.stop - self.padding[row]]
            feeds.append(Feed(tokens, places, slots, outputs, length))
        return feeds

    def keep(self, count: int, were_replayed: bool) -> None:
        """Accepts that many of the fed tokens. A replay writes them without telling the cache."""
        self.length += count
        if were_replayed:
            for layer in self.cache.layers:
                layer.set_length(self.length)

    def buffers(self) -> Buffers | None:
        layers = self.cache.layers
        is_whole = all(
            layer.owns_its_tensors()
            and layer.get_seq_length() == self.length
            and layer.buffers[0].shape[::2] == (len(self.like), self.room)
            for layer in layers
        )
        return [layer.buffers for layer in layers] if is_whole else None

    def forward(self, model: BaichuanForCausalLM, feeds: Sequence[Feed]) -> Tensor:
        device = self.like.device
        mask = torch.from_numpy(self.is_token[:, : self.stop]).to(device)
        is_new = mask[:, self.length :]
        ids, positions = torch.zeros(2, *is_new.shape, dtype=torch.long, device=device)
        ids[is_new] = token_ids(feeds, device)[0]
        positions[is_new] = ids.new_tensor([place for feed in feeds for place in feed.positions])
        for start in range(0, ids.shape[1], self.chunk):
            span, seen = slice(start, start + self.chunk), self.length + start + self.chunk
            logits = model(
                input_ids=ids[:, span],
                attention_mask=mask[:, :seen].long() if self.has_padding else None,
                position_ids=positions[:, span],
                logits_to_keep=feeds[0].outputs,
                return_dict=True,
                **{CACHE_NAME: self.cache},
            ).logits
        return logits.flatten(0, 1)
