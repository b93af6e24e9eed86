"""The GPU path's operations: compiled, and with FlexAttention where sdpa would need a bias."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..model.attention import QUERY_BLOCK, AttentionMetadata, attention
from ..model.ops import gated_silu, rms_norm, rotate


@functools.cache
def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True)


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: AttentionMetadata,
    wrap: Callable = compiled,
) -> Tensor:
    """ALiBi, padding and packing are computed inside the kernel, forward and backward."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    everywhere = torch.ones(batch, keys, dtype=torch.bool, device=query.device)
    is_token = everywhere if metadata.is_token is None else metadata.is_token
    examples = everywhere if metadata.examples is None else metadata.examples.expand(batch, -1)
    places, slopes = is_token.cumsum(-1), metadata.slopes
    own = torch.arange(queries, device=query.device) + metadata.offset
    own_places, own_examples = places[:, own], examples[:, own]

    def is_visible(b: Tensor, _: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_related = is_token[b, k] & (examples[b, k] == own_examples[b, q])
        return (k == own[q]) | (k < own[q]) & is_related

    def add_alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if slopes is None else score + slopes[h] * (places[b, k] - own_places[b, q])

    blocks = wrap(create_block_mask)(is_visible, batch, None, queries, keys, query.device)
    grouped = query.shape[1] != key.shape[1]
    out = wrap(flex_attention)(query, key, value, add_alibi, blocks, enable_gqa=grouped)
    return out.transpose(1, 2)


def gpu_attention(query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata) -> Tensor:
    needs_bias = any(x is not None for x in (metadata.is_token, metadata.examples, metadata.slopes))
    is_long = query.shape[2] > QUERY_BLOCK and metadata.mask is None
    return (flex if needs_bias and is_long else attention)(query, key, value, metadata)


def fused(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only training gains: a decoding step is compiled as a whole."""
    plain = inspect.unwrap(operation)
    return lambda *args: (compiled(plain) if torch.is_grad_enabled() else plain)(*args)


GPU_SWAPS: dict[Callable, Callable] = {attention: gpu_attention} | {
    operation: fused(operation) for operation in (rms_norm, gated_silu, rotate)
}
