"""Times batch tokenizing beside SentencePiece: python -m scripts.benchmark_tokenizer FOLDER

FOLDER holds Baichuan2's tokenizer.model. Both tokenizers use every core.
"""

import json
import os
import random
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from sentencepiece import SentencePieceProcessor

from baichuan_hf import BaichuanTokenizer
from modeling_tests.helpers import EXPECTED

from .measuring import print_header, print_machine, print_row, seconds

BATCH = 1000


def documents(lines: list[str], size: int = 4_000_000) -> list[str]:
    rng, result = random.Random(0), []
    while (size := size - len(result[-1].encode()) if result else size) > 0:
        result.append("\n".join(rng.choices(lines, k=8)))
    return result


def main(folder: str) -> None:
    ours = BaichuanTokenizer.from_pretrained(folder)
    theirs = SentencePieceProcessor(
        str(Path(folder, "tokenizer.model")), num_threads=os.cpu_count()
    )
    rows = (EXPECTED / "tokenizer.jsonl").read_bytes().splitlines()
    corpora = {
        "English": [part for text in topics.values() for part in text.split("\n\n")],
        "mixed, mostly Chinese": [json.loads(row)["text"] for row in rows[30:]],
    }
    print_machine()
    print_header("MB/s", "ours", "SentencePiece")
    for name, lines in corpora.items():
        texts = documents(lines)
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        encoders = (lambda batch: ours(batch, verbose=False).input_ids, theirs.encode)
        assert encoders[0](batches[0]) == encoders[1](batches[0])
        runs = [[seconds(lambda e=e, b=batches: [*map(e, b)]) for e in encoders] for _ in range(3)]
        size = sum(len(text.encode()) for text in texts) / 1e6
        print_row(name, *(size / statistics.median(times) for times in zip(*runs, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1])
