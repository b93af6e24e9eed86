"""Which keys each query sees and how far away they are, and attention over that."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .ops import overridable

# Masks and biases are built for this many queries at a time, so memory grows in line with length.
QUERY_BLOCK = 256
MASKED = -1000  # an additive mask this low hides a key


class Scope(NamedTuple):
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


def describe(
    scope: Scope,
    attention_mask: Tensor | None,
    position_ids: Tensor,
    offset: int | Tensor,
    key_count: int,
) -> Scope:
    """Reads padding from `attention_mask`, and packing from `position_ids` that start again."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return scope._replace(offset=offset, mask=attention_mask)
    # A traced graph cannot branch on values, and a GPU should not wait for them at each token.
    queries, is_token, examples = position_ids.shape[-1], None, None
    may_look = not torch.compiler.is_compiling() and not position_ids.is_meta
    may_look = may_look and (queries > 1 or position_ids.is_cpu)

    if attention_mask is not None:
        given = attention_mask.shape[-1]
        if isinstance(offset, int) and given < offset + queries:
            raise ValueError(
                f"attention_mask covers {given} tokens, but there are {offset} in the cache"
                f" and {queries} new ones."
            )
        is_token = F.pad(attention_mask.to(position_ids.device).bool(), (0, key_count - given))
        if may_look and is_token.all():
            is_token = None

    if queries > 1 and queries == key_count:
        if is_token is not None:
            position_ids = torch.where(is_token, position_ids, -1)
        restarts = (position_ids.diff() <= 0) & (position_ids[:, 1:] >= 0)
        if not may_look or restarts.any():
            examples = F.pad(restarts.cumsum(-1), (1, 0))
    return scope._replace(offset=offset, is_token=is_token, examples=examples)


def score_bias(scope: Scope, rows: slice, columns: slice, query: Tensor) -> Tensor:
    """`[batch or 1, heads or 1, rows, columns]`: what is added to those queries' scores."""
    keys = torch.arange(columns.start, columns.stop, device=query.device)
    own = torch.arange(rows.start, rows.stop, device=query.device) + scope.offset
    if scope.mask is not None:
        return masked_bias(scope.mask[:, :, rows, columns], keys, scope.slopes, query.dtype)
    visible = (keys <= own[:, None])[None]
    if scope.examples is not None:
        visible = visible & (scope.examples[:, None, columns] == scope.examples[:, own, None])
    if scope.is_token is not None:  # padding sees itself, so that no softmax is empty
        visible = visible & (scope.is_token[:, None, columns] | (keys == own[:, None]))

    nearness = torch.zeros((), device=query.device)
    if scope.slopes is not None:
        # Distances are small where attention is strong, so they survive rounding to 16 bits.
        if scope.is_token is None:
            nearness = (keys - own[:, None])[None].float()
        else:
            places = scope.is_token.cumsum(-1)
            nearness = (places[:, None, columns] - places[:, own, None]).float()
    slopes = 1 if scope.slopes is None else scope.slopes.float()[:, None, None]
    return (torch.where(visible, nearness, -torch.inf)[:, None] * slopes).to(query.dtype)


def masked_bias(mask: Tensor, keys: Tensor, slopes: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A 4D mask may put a query anywhere among the keys, so distances run from the last it sees."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(dtype).min)
    if slopes is None:
        return mask.to(dtype)
    last = torch.where(mask > MASKED, keys, 0).amax(-1, keepdim=True)
    return (mask + (keys - last).clamp_max(0) * slopes.float()[:, None, None]).to(dtype)


def first_key(scope: Scope, row: int) -> int:
    """No query from `row` on sees a key before this one, where its packed example starts."""
    if scope.examples is None or row == 0 or torch.compiler.is_compiling():
        return 0
    return int((scope.examples < scope.examples[:, row, None]).sum(-1).min())


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, scope: Scope
) -> tuple[Tensor, Tensor]:
    """Attention as the paper writes it. Also returns the weights."""
    _, heads, queries, head_dim = query.shape
    key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * head_dim**-0.5
    scores = scores + score_bias(scope, slice(0, queries), slice(0, key.shape[2]), query)
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights


@overridable
def attention(query: Tensor, key: Tensor, value: Tensor, scope: Scope) -> Tensor:
    """The same result, `[batch, queries, heads, head_dim]`, with no queries × keys matrix."""
    queries, key_count = query.shape[2], key.shape[2]
    grouped = query.shape[1] != key.shape[1]
    has_no_spare_keys = isinstance(scope.offset, int) and scope.offset + queries == key_count
    extras = (scope.is_token, scope.examples, scope.mask, scope.slopes)
    if has_no_spare_keys and queries in (1, key_count) and all(x is None for x in extras):
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=bool(queries > 1), enable_gqa=grouped
        ).transpose(1, 2)

    def block(query: Tensor, key: Tensor, value: Tensor, rows: slice) -> Tensor:
        is_causal = has_no_spare_keys and scope.mask is None
        last = key_count - queries + rows.stop if is_causal else key_count
        seen = slice(first_key(scope, rows.start), last)
        bias = score_bias(scope, rows, seen, query)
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
