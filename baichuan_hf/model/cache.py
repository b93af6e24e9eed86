"""The key-value cache, under both of the names that Transformers' versions give it."""

import dataclasses

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

# What `generate` and the output classes call the cache: "past_key_values", later "cache".
CACHE_NAME = dataclasses.fields(BaseModelOutputWithPast)[1].name


class BaichuanCache(DynamicCache):
    """`cache[layer]` is `(keys, values)`, each `[batch, key-value heads, tokens, head_dim]`."""

    def __getitem__(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer].keys, self.layers[layer].values


def take_cache(past_key_values: Cache | None, cache: Cache | None, kwargs: dict) -> Cache | None:
    """The cache under either name. Where `cache` means a paged cache, it goes into `kwargs`."""
    if cache is None:
        return past_key_values
    if past_key_values is not None:
        raise ValueError("Pass `cache` or `past_key_values`, not both.")
    if CACHE_NAME == "cache" or isinstance(cache, Cache):
        return cache
    kwargs["cache"] = cache
    return None


def update_cache(
    cache: Cache, key: Tensor, value: Tensor, layer: int, kwargs: dict
) -> tuple[Tensor, Tensor]:
    """Where `cache` is the name, a paged cache reads its page indices from the call's `kwargs`."""
    return cache.update(key, value, layer, **{"kwargs": kwargs} if CACHE_NAME == "cache" else {})
