"""Large amounts of text go through a kernel that computes ids alone. Offsets wait until read."""

import functools
import itertools
import json
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import BatchEncoding

from .jit import is_enabled
from .prompts import BREAK, SPACE

WORTH_SETTING_UP = 2_000_000  # characters, over all of a tokenizer's batches
SMALLEST_BATCH = 10_000  # characters
TASK = 50_000  # characters for one thread at a time
PADDING = ("max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask", "verbose")
COVERED = {*PADDING, "add_special_tokens", "padding_strategy", "truncation_strategy"}
REPLACEMENTS = [
    {"type": "Replace", "pattern": {"String": old}, "content": new}
    for old, new in ((BREAK, ""), (" ", SPACE))
]


class Encoder:
    """Follows one tokenizer's backend."""

    def __init__(self) -> None:
        self.characters = 0
        self.settings: Any = None
        self.kernel: Callable[..., Any] | None = None

    def __call__(self, tokenizer: Any, texts: Any) -> list[list[int]] | None:
        """None if the backend must do it."""
        lengths = np.fromiter(map(len, texts), int)
        self.characters += (size := lengths.sum())
        if size < SMALLEST_BATCH or self.characters < WORTH_SETTING_UP:
            return None
        if self.settings != (settings := settings_of(tokenizer)):
            self.kernel, self.settings = kernel_for(tokenizer.backend_tokenizer), settings
        if (kernel := self.kernel) is None:
            return None

        def encode(start: int, stop: int) -> list[list[int]] | None:
            codes = np.frombuffer("".join(texts[start:stop]).encode("utf-32-le"), np.int32)
            if (result := kernel(codes, lengths[start:stop])) is None:
                return None
            ids, stops = result
            return [ids[a:b].tolist() for a, b in itertools.pairwise([0, *stops.tolist()])]

        cuts = np.flatnonzero(np.diff(lengths.cumsum() // TASK)) + 1
        with ThreadPoolExecutor(threads()) as pool:
            parts: list[Any] = list(pool.map(encode, [0, *cuts], [*cuts, len(texts)]))
        return None if None in parts else [row for part in parts for row in part]


def threads() -> int:
    """Few, because only one at a time can build Python's lists of ids."""
    is_serial = os.environ.get("TOKENIZERS_PARALLELISM", "").lower() in ("0", "false", "off")
    return 1 if is_serial else min(4, os.cpu_count() or 1)


def settings_of(tokenizer: Any) -> list[Any]:
    """What a user may change about a tokenizer in use."""
    backend = tokenizer.backend_tokenizer
    return [
        *map(str, (backend.normalizer, backend.pre_tokenizer, backend.post_processor)),
        backend.get_vocab_size(with_added_tokens=False),
        getattr(backend.model, "dropout", None),
        backend.get_added_tokens_decoder(),
    ]


def kernel_for(backend: Tokenizer) -> Callable[..., Any] | None:
    """None without Numba, and for a backend of another make than `build_backend`'s."""
    try:
        from .kernels_text import build_tables, encode
    except ImportError:
        return None
    state = json.loads(backend.to_str())
    model, added = state["model"], state["added_tokens"]
    steps = (state["normalizer"] or {}).get("normalizers", [])
    adds_space = len(steps) == 4 and steps[0] == {"type": "Prepend", "prepend": SPACE}
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if (
        steps[2 * adds_space :] != REPLACEMENTS
        or state["pre_tokenizer"]
        or (model["type"], model.get("byte_fallback")) != ("BPE", True)
        or not all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
        or any(model[option] for option in options)
        or any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added)
    ):
        return None
    spell = {True: backend.normalizer.normalize_str, False: str}
    tokens = [(spell[t["normalized"]](t["content"]), t["normalized"], t["id"]) for t in added]
    return functools.partial(encode, build_tables(model, tokens), adds_space=adds_space)


class LateEncodings(Sequence):
    """The backend's own results, for `word_ids`, `char_to_token` and their like."""

    def __init__(self, compute: Callable[[], list[Any]], count: int) -> None:
        self.compute, self.length = compute, count

    @functools.cached_property
    def data(self) -> list[Any]:
        return self.compute()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __reduce__(self) -> Any:
        return list, (self.data,)


layout_of = operator.attrgetter("truncation_side", "padding_side", "pad_token")
# Kept outside the tokenizers, whose pickled bytes are the key to `datasets`' cache.
_encoders: Any = weakref.WeakKeyDictionary()


def encode_in_bulk(
    tokenizer: Any, texts: Any, stock: Callable[..., BatchEncoding], **options: Any
) -> BatchEncoding | None:
    """What `stock(texts, **options)` returns, or None for a call that this does not cover."""
    return_tensors = options.pop("return_tensors", None)
    if (
        not is_enabled()
        or not isinstance(texts, (list, tuple))
        or set(map(type, texts)) != {str}
        or any(value for name, value in options.items() if name not in COVERED)
        or options.get("truncation_strategy") not in ("do_not_truncate", "longest_first")
        or "token_type_ids" in tokenizer.model_input_names
        or (options.get("add_special_tokens", True) and tokenizer.num_special_tokens_to_add())
    ):
        return None
    texts, encoder = list(texts), _encoders.setdefault(tokenizer, Encoder())
    if (rows := encoder(tokenizer, texts)) is None:
        return None
    limit: Any = options.get("max_length")
    if options["truncation_strategy"] == "longest_first":
        is_left = tokenizer.truncation_side == "left"
        rows = [row[max(0, len(row) - limit) :] if is_left else row[:limit] for row in rows]
    tokenizer._eventual_warn_about_too_long_sequence(
        max(rows, key=len), limit, options.get("verbose", True)
    )
    padding = {name: options[name] for name in PADDING if name in options}
    padded = tokenizer.pad({"input_ids": rows}, options["padding_strategy"], **padding)

    settings = [encoder.settings, layout_of(tokenizer)]

    def encodings() -> list[Any]:
        if [settings_of(tokenizer), layout_of(tokenizer)] != settings:
            raise RuntimeError("The tokenizer has changed since this batch. Tokenize it again.")
        return stock(texts, **options).encodings

    late: Any = LateEncodings(encodings, len(texts))
    return BatchEncoding(padded.data, late, return_tensors, n_sequences=1)
