"""From code points to ids: the twin of `build_backend`'s tokenizer, with no offsets."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .jit import cached
from .prompts import BREAK, SPACE

try:
    import numpy as np
    from numba import njit
except ImportError:
    raise

Array = Any
kernel = functools.partial(cached, functools.partial(njit, nogil=True))
helper = njit(forceinline=True)

BITS = 21  # enough for an id or a code point, so that two of them make one key
ABSENT, JOINABLE = 1 << 62, 1 << 61  # both rank after every merge
RAW, NORMALIZED = 0, 1  # the roots of the added tokens' two tries
LONGEST_RUN = 1000  # of characters that could merge; their time grows with the square
BREAK_START, BREAK_END, BLANK, WORD_START = map(ord, f"{BREAK} {SPACE}")


class Tables(NamedTuple):
    letters: Array  # the id of each code point, or -1
    bytes: Array  # the id of each byte
    pairs: Array  # two ids → rank and merged id; JOINABLE if they only meet inside longer pieces
    starts: Array  # whether an added token starts with a code point
    branches: Array  # a trie's node and a code point → the next node
    leaves: Array  # the added token that ends at a node, or -1


@helper
def slot_of(table: Array, key: int) -> int:
    slot = (key * 0x1E3779B97F4A7C15 >> 32) & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 0] != ABSENT:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@helper
def find(table: Array, left: int, right: int) -> int:
    return table[slot_of(table, np.int64(left) << BITS | right), 1]


@kernel
def fill(table: Array, entries: Array) -> None:
    for left, right, value in entries:
        key = left << BITS | right
        table[slot_of(table, key)] = key, value


def hash_table(entries: dict[tuple[int, int], int]) -> Array:
    table = np.full((2 << len(entries).bit_length(), 2), ABSENT)
    fill(table, np.array([(*key, value) for key, value in entries.items()], int).reshape(-1, 3))
    return table


def build_tables(model: dict[str, Any], added: Sequence[tuple[str, bool, int]]) -> Tables:
    """`added` has each added token's text, whether it matches after normalising, and its id."""
    vocab = model["vocab"]
    letters = np.full(sys.maxunicode + 1, -1, np.int32)
    for text in (text for text in vocab if len(text) == 1):
        letters[ord(text)] = vocab[text]
    pairs = {(vocab.get(a[-1], 0), vocab.get(b[0], 0)): JOINABLE for a, b in model["merges"]}
    for rank, (a, b) in enumerate(model["merges"]):
        pairs[vocab[a], vocab[b]] = rank << BITS | vocab[a + b]

    starts, leaves = np.zeros(len(letters), bool), [-1, -1]
    branches: dict[tuple[int, int], int] = {}
    for text, is_normalized, token in added:
        starts[ord(text[0])], node = True, NORMALIZED if is_normalized else RAW
        for letter in text:
            node = branches.setdefault((node, ord(letter)), len(leaves))
            leaves += [-1] * (node == len(leaves))
        leaves[node] = token
    of_bytes = np.array([vocab[f"<0x{byte:02X}>"] for byte in range(256)], np.int32)
    return Tables(
        letters, of_bytes, hash_table(pairs), starts, hash_table(branches), np.array(leaves)
    )


@helper
def next_added(tables: Tables, root: int, text: Array) -> tuple[int, int, int]:
    """The start, end and id of the leftmost longest added token, or an empty span at the end."""
    starts, branches, leaves = tables.starts, tables.branches, tables.leaves
    for start in range(len(text)):
        if starts[text[start]]:
            node, end, token = root, start, -1
            for index in range(start, len(text)):
                node = find(branches, node, text[index])
                if node == ABSENT:
                    break
                if leaves[node] >= 0:
                    end, token = index + 1, leaves[node]
            if token >= 0:
                return start, end, token
    return len(text), len(text), -1


@helper
def normalize(text: Array, adds_space: bool) -> Array:
    out, count, index = np.empty(len(text) + 1, text.dtype), int(adds_space and len(text) > 0), 0
    out[0] = WORD_START
    while index < len(text):
        if text[index] == BREAK_START and index + 1 < len(text) and text[index + 1] == BREAK_END:
            index += 2
        else:
            out[count] = WORD_START if text[index] == BLANK else text[index]
            count, index = count + 1, index + 1
    return out[:count]


@helper
def merge(pairs: Array, ids: Array, ranks: Array, first: int, end: int) -> int:
    """Merges `ids[first:end]` in place, best rank first. Returns their new end."""
    while True:
        best, least = 0, JOINABLE
        for i in range(end - first - 1):
            if ranks[i] < least:
                best, least = i, ranks[i]
        if least == JOINABLE:
            return end
        place, end = first + best, end - 1
        for i in range(place + 1, end):
            ids[i], ranks[i - first] = ids[i + 1], ranks[i - first + 1]
        ids[place] = least & (1 << BITS) - 1
        if place > first:
            ranks[best - 1] = find(pairs, ids[place - 1], ids[place])
        if place + 1 < end:
            ranks[best] = find(pairs, ids[place], ids[place + 1])


@helper
def add_pieces(tables: Tables, text: Array, ids: Array, ranks: Array, count: int) -> int:
    """Appends to `ids[:count]`, a run at a time. No piece spans two letters that never join."""
    letters, of_bytes, pairs, first = tables.letters, tables.bytes, tables.pairs, count
    for code in text:
        letter = letters[code]
        rank = find(pairs, ids[count - 1], letter) if count > first and letter >= 0 else ABSENT
        if rank == ABSENT:
            first = count = merge(pairs, ids, ranks, first, count)
        elif count - first == LONGEST_RUN:
            return -1
        else:
            ranks[count - first - 1] = rank
        if letter >= 0:
            ids[count], count = letter, count + 1
        else:  # its bytes in UTF-8
            size = 1 + (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)
            lead = 0xF00 >> size & 0xFF if size > 1 else 0
            for i in range(size):
                bits = code >> 6 * (size - 1 - i)
                ids[count + i] = of_bytes[0x80 | bits & 0x3F if i else lead | bits]
            first = count = count + size
    return merge(pairs, ids, ranks, first, count)


@kernel
def encode(tables: Tables, codes: Array, lengths: Array, adds_space: bool) -> Any:
    """The ids of texts laid end to end, and where each one's stop. None for what it leaves out."""
    ids, stops = np.empty(5 * len(codes), np.int32), np.empty_like(lengths)
    ranks, count = np.empty(LONGEST_RUN + 1, np.int64), 0
    for number, length in enumerate(lengths):
        text, codes = codes[:length], codes[length:]
        while len(text):
            start, end, control = next_added(tables, RAW, text)
            section, text = text[:start], text[end:]
            if adds_space and start and next_added(tables, NORMALIZED, section)[:2] == (0, start):
                return None  # the normalizer has a rule of its own for a piece that stands alone
            section = normalize(section, adds_space)
            while len(section):
                start, end, token = next_added(tables, NORMALIZED, section)
                count = add_pieces(tables, section[:start], ids, ranks, count)
                if count < 0:
                    return None
                if token >= 0:
                    ids[count], count = token, count + 1
                section = section[end:]
            if control >= 0:
                ids[count], count = control, count + 1
        stops[number] = count
    return ids, stops
