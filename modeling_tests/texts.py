"""Awkward texts, and SentencePiece to judge their ids."""

import functools
from pathlib import Path

from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from baichuan_hf.model.chat import BREAK

CONTROLS = ["<reserved_106>", "<reserved_107>", "<reserved_5>", "</s>", "<s>", "<unk>"]
BITS = [
    " ",
    "  ",
    "\n",
    ".",
    "...",
    "，",
    "<b>",
    "</b>",
    "<",
    "ab",
    "aaa",
    "你好",
    "哈哈",
    "<0x41>",
    "▁",
    "12",
]
TEXTS = st.lists(st.sampled_from(BITS) | st.text(max_size=4), max_size=12).map("".join)
TEXTS = TEXTS.filter(lambda text: BREAK not in text)  # the one pair that we drop, tested apart


@functools.cache
def both(folder):
    return AutoTokenizer.from_pretrained(folder), SentencePieceProcessor(
        str(Path(folder, "tokenizer.model"))
    )
