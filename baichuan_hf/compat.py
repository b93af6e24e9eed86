"""The one place that knows how Transformers versions differ."""

import dataclasses
from typing import Any

from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast

# What `generate` and the output classes call the cache: "past_key_values", later "cache".
CACHE_NAME = dataclasses.fields(BaseModelOutputWithPast)[1].name


def take_cache(past_key_values: Cache | None, cache: Any, kwargs: dict[str, Any]) -> Cache | None:
    """The cache under either name. Where `cache` means a paged cache, it goes into `kwargs`."""
    if cache is None:
        return past_key_values
    if past_key_values is not None:
        raise ValueError("Pass `cache` or `past_key_values`, not both.")
    if CACHE_NAME == "cache" or isinstance(cache, Cache):
        return cache
    kwargs["cache"] = cache
    return None


def update_cache(cache: Cache, key: Any, value: Any, layer: int, kwargs: dict[str, Any]) -> Any:
    """Where `cache` is the name, a paged cache reads its page indices from the call's `kwargs`."""
    extra = {"kwargs": kwargs} if CACHE_NAME == "cache" else {}
    return cache.update(key, value, layer, **extra)
