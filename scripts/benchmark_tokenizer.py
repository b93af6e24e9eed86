"""Times batch tokenizing beside SentencePiece: python -m scripts.benchmark_tokenizer FOLDER

FOLDER holds Baichuan2's tokenizer.model. Both tokenizers use every core. The second timing is
of a tokenizer in use; the first includes setting up our kernel's tables.
"""

import collections
import functools
import json
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from sentencepiece import SentencePieceProcessor

from baichuan_hf import BaichuanTokenizer
from modeling_tests.helpers import EXPECTED

from .measuring import print_header, print_machine, print_row, seconds

BATCH = 1000


def documents(lines: list[str], size: int = 100_000_000) -> list[str]:
    rng, result = random.Random(0), []
    while (size := size - len(result[-1].encode()) if result else size) > 0:
        result.append("\n".join(rng.choices(lines, k=8)))
    return result


def reading_time(encode: Callable[..., object], batches: list[list[str]]) -> float:
    return seconds(lambda: collections.deque(map(encode, batches), maxlen=0))


def main(folder: str) -> None:
    theirs = SentencePieceProcessor(
        str(Path(folder, "tokenizer.model")), num_threads=os.cpu_count()
    )
    rows = (EXPECTED / "tokenizer.jsonl").read_bytes().splitlines()
    corpora = {
        "English": [part for text in topics.values() for part in text.split("\n\n")],
        "mixed, mostly Chinese": [json.loads(row)["text"] for row in rows[30:]],
    }
    print_machine()
    print_header("MB/s", "ours, first 100 MB", "ours, again", "SentencePiece")
    for name, lines in corpora.items():
        texts = documents(lines)
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        ours = functools.partial(BaichuanTokenizer.from_pretrained(folder), verbose=False)
        size = sum(len(text.encode()) for text in texts) / 1e6
        print_row(name, *(size / reading_time(f, batches) for f in (ours, ours, theirs.encode)))
        assert all(ours(batch).input_ids == theirs.encode(batch) for batch in batches[::10])


if __name__ == "__main__":
    main(sys.argv[1])
