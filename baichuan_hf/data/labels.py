"""From examples to token ids, and the labels that training learns and evaluation scores."""

from array import array
from collections.abc import Sequence
from os.path import commonprefix

from torch.utils.data import Dataset

from ..model.chat import Message, Prompter, check_ids, escaped
from .examples import Example, Preference
from .files import ExampleFile, listed

IGNORED = -100
Row = dict[str, list[int]]


def encode_text(text: str, prompter: Prompter) -> list[int]:
    safe = escaped([{"content": text}], prompter.controls)[0]["content"]
    return prompter.encode(safe, add_special_tokens=True)


def tokenize(example: Example, prompter: Prompter, limit: int) -> Row:
    """Labels each answer, and the end-of-text token after it, that starts within `limit` tokens."""
    eos = prompter.tokenizer.eos_token_id
    if isinstance(example, Preference):
        return tokenize_pair(example, prompter)
    if isinstance(example, str):
        ids = encode_text(example, prompter)
        ids += [] if ids[-1] == eos else [eos]
        return {"input_ids": ids, "labels": ids}

    ids = prompter.encode(prompter.text(example))
    labels = [IGNORED] * len(ids)
    for index in range(1, len(example)):
        if example[index]["role"] != "assistant":
            continue
        is_last = index + 1 == len(example)
        start, closed = answered(example[: index + 1], prompter, ids if is_last else None)
        if start >= limit:
            break
        if closed[:-1] != ids[: len(closed) - 1]:
            raise ValueError(
                "The chat template rewrites earlier turns, so they cannot be labelled."
            )
        # Baichuan has no end-of-text between rounds: that label falls on the next user marker.
        labels[start : len(closed)] = closed[start:]
    if ids[0] == getattr(prompter.tokenizer, "user_marker_id", None):
        labels[0] = eos  # as the publisher labels it; the shift drops it
    return {"input_ids": ids, "labels": labels}


def answered(
    messages: list[Message], prompter: Prompter, ids: list[int] | None = None
) -> tuple[int, list[int]]:
    """Where the last answer starts, and the conversation's `ids` up to that answer's end token."""
    ids, eos = ids or prompter.encode(prompter.text(messages)), prompter.tokenizer.eos_token_id
    start = len(commonprefix([prompter.prompt(messages[:-1]), ids]))  # type: ignore[type-var]
    return start, ids[: ids.index(eos, start) + 1] if eos in ids[start:] else ids


def tokenize_pair(example: Preference, prompter: Prompter) -> Row:
    (first, chosen), (second, rejected) = (
        answered([*example.prompt, answer], prompter)
        for answer in (example.chosen, example.rejected)
    )
    start = min(first, second)
    return {
        "prompt_ids": chosen[:start],
        "chosen_ids": chosen[start:],
        "rejected_ids": rejected[start:],
    }


class Rows(Sequence[Row], Dataset[Row]):
    """Tokenized examples, kept end to end at four bytes a number."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.numbers, self.starts = array("i"), array("q", [0])

    def append(self, row: Row) -> None:
        self.names = list(row)
        for values in row.values():
            self.numbers.extend(values)
            self.starts.append(len(self.numbers))

    def __len__(self) -> int:
        return (len(self.starts) - 1) // max(1, len(self.names))

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        first = range(len(self))[index] * len(self.names)
        starts = self.starts[first : first + len(self.names) + 1]
        return {
            name: self.numbers[starts[i] : starts[i + 1]].tolist()
            for i, name in enumerate(self.names)
        }


def cut_to(row: Row, limit: int) -> Row | None:
    """None if nothing would be left to learn."""
    if "prompt_ids" in row:
        room = limit - len(row["prompt_ids"])
        answers = {name: row[name][:room] for name in ("chosen_ids", "rejected_ids")}
        return row | answers if room > 0 else None
    kept = {name: values[:limit] for name, values in row.items()}
    return kept if any(label != IGNORED for label in kept["labels"][1:]) else None


def tokenize_file(
    file: ExampleFile, prompter: Prompter, limit: int, vocab_size: int
) -> tuple[Rows, list[str]]:
    """The rows, and notes on the examples that were too long."""
    rows, cut, dropped = Rows(), [], []
    for number, example in file:
        row = tokenize(example, prompter, limit)
        if (kept := cut_to(row, limit)) is None:
            dropped.append(number)
            continue
        for ids in kept.values():
            check_ids(ids, vocab_size)
        rows.append(kept)
        cut += [number] * (kept != row)
    if not rows:
        raise ValueError(f"No example has an answer within {limit} tokens. Raise --max-length.")
    fates = ((cut, "cut to that length"), (dropped, "left out, as no answer fits"))
    return rows, [
        f"{len(numbers)} of {len(rows) + len(dropped)} examples exceed {limit} tokens and were"
        f" {fate}: {listed(numbers)}."
        for numbers, fate in fates
        if numbers
    ]
