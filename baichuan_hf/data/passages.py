"""What `evaluate` scores: token ids, the places to predict at, and the tokens that are right."""

from collections.abc import Iterable
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..model.chat import Prompter, check_ids
from .exams import LETTERS, Exam
from .labels import IGNORED, Row, encode_text
from .records import open_text, undecodable

MAX_TEXT_BYTES = 32 << 20


class Passage(NamedTuple):
    ids: np.ndarray
    places: np.ndarray
    """The indices, in rising order, of the tokens after which something is predicted."""
    targets: np.ndarray
    """`[places, choices]`: the tokens whose probabilities are wanted there."""


def labelled(rows: Iterable[Row]) -> list[Passage]:
    """For preferences, the chosen answer counts."""
    passages = []
    for row in rows:
        if "prompt_ids" in row:
            prompt, answer = row["prompt_ids"], row["chosen_ids"]
            row = {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
        ids, labels = (np.array(row[name], np.int32) for name in ("input_ids", "labels"))
        places = np.flatnonzero(labels[1:] != IGNORED).astype(np.int32)
        passages.append(Passage(ids, places, labels[places + 1, None]))
    return passages


def windows(
    path: Path, encoding: str | None, prompter: Prompter, length: int, vocab_size: int
) -> list[Passage]:
    """Windows that do not overlap. The first token of each is not predicted."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB.")
    with open_text(path, encoding) as file:
        try:
            ids = encode_text(file.read().removeprefix("\ufeff"), prompter)
        except UnicodeError:
            raise undecodable(path, file.encoding) from None
    check_ids(ids, vocab_size)
    parts = (ids[start : start + length] for start in range(0, len(ids), length))
    if not (passages := labelled({"input_ids": x, "labels": x} for x in parts if len(x) > 1)):
        raise ValueError(f"{path} has no two tokens in a window, so nothing can be predicted.")
    return passages


class Questions:
    """An exam's passages. A letter's score is the log-probability of all its tokens."""

    def __init__(
        self, exam: Exam, shots: int, prompter: Prompter, length: int, vocab_size: int
    ) -> None:
        self.passages: list[Passage] = []
        self.letters: list[list[tuple[slice, int]]] = []
        """For each question and letter: its rows and its column among all the passages' targets."""
        self.rows = self.shortened = 0
        for name, subject in exam.subjects.items():
            is_chinese = subject.is_chinese
            for question in subject.questions:
                for count in range(shots, -1, -1):  # as the publisher does, drop examples to fit
                    text, endings = subject.prompt(question, count, is_chinese)
                    wholes = [encode_text(text + ending, prompter) for ending in endings]
                    if max(map(len, wholes)) <= length:
                        break
                else:
                    raise ValueError(f"A question of {name} is longer than {length} tokens.")
                check_ids([max(map(max, wholes))], vocab_size)
                self.shortened += count < shots
                self.add(encode_text(text, prompter), wholes)

    def add(self, prompt: list[int], wholes: list[list[int]]) -> None:
        if len({tuple(whole[:-1]) for whole in wholes}) == 1:  # one pass tells all four apart
            rows = self.predict(wholes[0][:-1], [[whole[-1] for whole in wholes]])
            self.letters.append([(rows, column) for column in range(len(LETTERS))])
            return
        start = min(len(commonprefix([prompt, whole[:-1]])) for whole in wholes)  # type: ignore[type-var]
        targets = [[[token] * len(LETTERS) for token in whole[start:]] for whole in wholes]
        self.letters.append(
            [(self.predict(w[:-1], t), 0) for w, t in zip(wholes, targets, strict=True)]
        )

    def predict(self, ids: list[int], targets: list[list[int]]) -> slice:
        places = np.arange(len(ids) - len(targets), len(ids))
        self.passages.append(Passage(np.array(ids, np.int32), places, np.array(targets, np.int32)))
        self.rows += len(targets)
        return slice(self.rows - len(targets), self.rows)

    def choices(self, logprobs: np.ndarray) -> np.ndarray:
        """Each question's likeliest letter."""
        return np.array([[logprobs[at].sum() for at in own] for own in self.letters]).argmax(-1)
