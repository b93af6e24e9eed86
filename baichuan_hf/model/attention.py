"""Positions, which keys each query sees, and attention over those keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .config import BaichuanConfig
from .ops import overridable

# Masks and biases are built for this many queries at a time, so memory grows in line with length.
QUERY_BLOCK = 256
MASKED = -1000  # an additive mask this low hides a key


class AttentionMetadata(NamedTuple):
    """What all layers need to know about the tokens of one pass."""

    offset: int | Tensor = 0
    """The first query's index among the keys. A static cache keeps it in a tensor."""
    is_token: Tensor | None = None
    """`[batch, keys]`: false at padding."""
    examples: Tensor | None = None
    """`[batch, keys]`: which of several packed examples a token belongs to."""
    mask: Tensor | None = None
    """A finished 4D mask, which replaces causality, padding and packing."""
    slopes: Tensor | None = None
    """`[heads]`: ALiBi's penalty for each token of distance."""
    rotation: tuple[Tensor, Tensor] | None = None
    """`[batch, 1, queries, head_dim / 2]`: the cosines and sines of the rotary angles."""
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor] | None = None
    """Replaces both cache and attention. It gets the layer's index, queries, keys and values."""


def alibi_slopes(heads: int, device: torch.device | str) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall in its gaps."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, power + 1, device=device, dtype=torch.float32)
    return 2 ** (-8 / power * torch.cat((steps, steps[: heads - power] - 0.5)))


def rotary_angles(
    config: BaichuanConfig, position_ids: Tensor, length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Pair i of a head's d numbers turns by position / theta^(2i/d), unless that is scaled.

    Dynamic scaling depends on the sequence's `length`, which by default the positions tell.
    """
    rope, device = config.rope, position_ids.device
    if rope["rope_type"] == "default":
        pairs = torch.arange(0, config.head_dim, 2, device=device, dtype=torch.float32)
        frequencies, gain = 1.0 / rope["rope_theta"] ** (pairs / config.head_dim), 1
    else:
        seq_len = position_ids.max() + 1 if length is None else torch.tensor(length, device=device)
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
            config, device=device, seq_len=seq_len
        )
    angles = position_ids[:, None, :, None] * frequencies
    return angles.cos() * gain, angles.sin() * gain


def encode_positions(config: BaichuanConfig, position_ids: Tensor) -> AttentionMetadata:
    if config.position_embedding_type == "alibi":
        slopes = alibi_slopes(config.num_attention_heads, position_ids.device)
        return AttentionMetadata(slopes=slopes)
    return AttentionMetadata(rotation=rotary_angles(config, position_ids))


def build_metadata(
    metadata: AttentionMetadata,
    attention_mask: Tensor | None,
    position_ids: Tensor,
    offset: int | Tensor,
    key_count: int,
) -> AttentionMetadata:
    """Reads padding from `attention_mask`, and packing from `position_ids` that start again."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return metadata._replace(offset=offset, mask=attention_mask)
    # A traced graph cannot branch on values, and a GPU should not wait for them at each token.
    queries, is_token, examples = position_ids.shape[-1], None, None
    can_branch = not torch.compiler.is_compiling() and not position_ids.is_meta
    can_branch = can_branch and (queries > 1 or position_ids.is_cpu)

    if attention_mask is not None:
        given = attention_mask.shape[-1]
        if isinstance(offset, int) and given < offset + queries:
            raise ValueError(
                f"attention_mask covers {given} tokens, but there are {offset} in the cache"
                f" and {queries} new ones."
            )
        is_token = F.pad(attention_mask.to(position_ids.device).bool(), (0, key_count - given))
        if can_branch and is_token.all():
            is_token = None

    if queries > 1 and queries == key_count:
        if is_token is not None:
            position_ids = torch.where(is_token, position_ids, -1)
        restarts = (position_ids.diff() <= 0) & (position_ids[:, 1:] >= 0)
        if not can_branch or restarts.any():
            examples = F.pad(restarts.cumsum(-1), (1, 0))
    return metadata._replace(offset=offset, is_token=is_token, examples=examples)


def score_bias(metadata: AttentionMetadata, rows: slice, columns: slice, query: Tensor) -> Tensor:
    """`[batch or 1, heads or 1, rows, columns]`: what is added to those queries' scores."""
    keys = torch.arange(columns.start, columns.stop, device=query.device)
    own = torch.arange(rows.start, rows.stop, device=query.device) + metadata.offset
    if metadata.mask is not None:
        return masked_bias(metadata.mask[:, :, rows, columns], keys, metadata.slopes, query.dtype)
    visible = (keys <= own[:, None])[None]
    if metadata.examples is not None:
        visible = visible & (metadata.examples[:, None, columns] == metadata.examples[:, own, None])
    if metadata.is_token is not None:  # padding sees itself, so that no softmax is empty
        visible = visible & (metadata.is_token[:, None, columns] | (keys == own[:, None]))

    minus_distance = torch.zeros((), device=query.device)
    if metadata.slopes is not None:
        # Distances are small where attention is strong, so they survive rounding to 16 bits.
        if metadata.is_token is None:
            minus_distance = (keys - own[:, None])[None].float()
        else:
            places = metadata.is_token.cumsum(-1)
            minus_distance = (places[:, None, columns] - places[:, own, None]).float()
    slopes = 1 if metadata.slopes is None else metadata.slopes.float()[:, None, None]
    return (torch.where(visible, minus_distance, -torch.inf)[:, None] * slopes).to(query.dtype)


def masked_bias(mask: Tensor, keys: Tensor, slopes: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A 4D mask may put a query anywhere among the keys, so distances run from the last it sees."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(dtype).min)
    if slopes is None:
        return mask.to(dtype)
    last = torch.where(mask > MASKED, keys, 0).amax(-1, keepdim=True)
    return (mask + (keys - last).clamp_max(0) * slopes.float()[:, None, None]).to(dtype)


def first_key(metadata: AttentionMetadata, row: int) -> int:
    """No query from `row` on sees a key before this one, where its packed example starts."""
    if metadata.examples is None or row == 0 or torch.compiler.is_compiling():
        return 0
    return int((metadata.examples < metadata.examples[:, row, None]).sum(-1).min())


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata
) -> tuple[Tensor, Tensor]:
    """Attention as the paper writes it. Also returns the weights."""
    _, heads, queries, head_dim = query.shape
    key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * head_dim**-0.5
    scores = scores + score_bias(metadata, slice(0, queries), slice(0, key.shape[2]), query)
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights


@overridable
def attention(query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata) -> Tensor:
    """The same result, `[batch, queries, heads, head_dim]`, with no queries × keys matrix."""
    queries, key_count = query.shape[2], key.shape[2]
    grouped = query.shape[1] != key.shape[1]
    has_no_spare_keys = isinstance(metadata.offset, int) and metadata.offset + queries == key_count
    extras = (metadata.is_token, metadata.examples, metadata.mask, metadata.slopes)
    if has_no_spare_keys and queries in (1, key_count) and all(x is None for x in extras):
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=bool(queries > 1), enable_gqa=grouped
        ).transpose(1, 2)

    def block(query: Tensor, key: Tensor, value: Tensor, rows: slice) -> Tensor:
        is_causal = has_no_spare_keys and metadata.mask is None
        last = key_count - queries + rows.stop if is_causal else key_count
        seen = slice(first_key(metadata, rows.start), last)
        bias = score_bias(metadata, rows, seen, query)
        return F.scaled_dot_product_attention(
            query[:, :, rows], key[:, :, seen], value[:, :, seen], bias, enable_gqa=grouped
        ).transpose(1, 2)

    if queries <= QUERY_BLOCK:
        return block(query, key, value, slice(0, queries))
    starts = range(0, queries, QUERY_BLOCK)
    blocks = [slice(start, min(start + QUERY_BLOCK, queries)) for start in starts]
    if torch.is_grad_enabled() and query.requires_grad:  # autograd would keep every block's bias
        parts = [checkpoint(block, query, key, value, r, use_reentrant=False) for r in blocks]
    else:
        parts = [block(query, key, value, rows) for rows in blocks]
    return torch.cat(parts, dim=1)
