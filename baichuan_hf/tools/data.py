"""Training data: from a file as people save it, to ids and labels."""

import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

from ..prompts import Message, Prompter, check_messages, escaped

MAX_FILE_BYTES = 4 << 30
IGNORED = -100
ROLE_NAMES = {"human": "user", "gpt": "assistant"}
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files keep each one's byte-order mark

Example = list[Message] | str


def values_in(path: Path) -> Iterator[Any]:
    """JSON and JSON Lines alike are a run of values, each a record or a list of records."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    decoder, end = json.JSONDecoder(), 0
    while start := NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except RecursionError:
            raise ValueError(f"{path}: the JSON is nested too deeply.") from None
        yield from value if isinstance(value, list) else [value]


def fields_of(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {json.dumps(record)[:40]}.")
    fields = {key.strip().lower(): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError("two of its keys differ only in letter case or spaces.")
    return {key: value for key, value in fields.items() if value is not None}


def text_in(fields: dict[str, Any], key: str, default: str | None = None) -> str:
    if not isinstance(text := fields.get(key, default), str):
        raise ValueError(f'"{key}" is missing.' if text is None else f'"{key}" is not text.')
    return text


def turns_in(fields: dict[str, Any]) -> list[tuple[str, str]]:
    lists = [key for key in ("conversations", "messages") if key in fields]
    if len(lists) > 1:
        raise ValueError('it has both "conversations" and "messages".')
    if lists:
        if not isinstance(fields[lists[0]], list):
            raise ValueError(f'"{lists[0]}" is not a list.')
        turns = []
        for turn in map(fields_of, fields[lists[0]]):
            role, text = ("from", "value") if "from" in turn else ("role", "content")
            turns.append((text_in(turn, role).strip().lower(), text_in(turn, text)))
        return turns
    if "instruction" not in fields:
        raise ValueError('it has none of "conversations", "messages", "instruction" and "text".')
    history = fields.get("history", [])
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise ValueError('"history" is not a list of [question, answer] pairs.')
    question = "\n".join(
        filter(None, (text_in(fields, "instruction"), text_in(fields, "input", "")))
    )
    rounds = [*history, (question, text_in(fields, "output"))]
    return [turn for pair in rounds for turn in zip(("user", "assistant"), pair, strict=True)]


def example_from(record: Any) -> Example:
    fields = fields_of(record)
    if "text" in fields and not fields.keys() & {"conversations", "messages", "instruction"}:
        if not text_in(fields, "text").strip():
            raise ValueError('"text" is empty.')
        check_messages([{"role": "user", "content": fields["text"]}])
        return fields["text"]
    turns = turns_in(fields)
    if system := text_in(fields, "system", ""):
        turns.insert(0, ("system", system))
    messages: list[Message] = [{"role": ROLE_NAMES.get(r, r), "content": text} for r, text in turns]
    check_messages(messages)
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise ValueError("turns must alternate, from the user's to the assistant's at the end.")
    return messages


def read_examples(path: Path) -> list[Example]:
    examples = []
    for number, record in enumerate(values_in(path), 1):
        try:
            examples.append(example_from(record))
        except ValueError as error:
            raise ValueError(f"{path}, record {number}: {error}") from None
    if not examples:
        raise ValueError(f"{path} has no records.")
    return examples


def tokenize(example: Example, prompter: Prompter, limit: int) -> dict[str, list[int]]:
    """Labels each answer, and the end-of-text token after it, that starts within `limit` tokens."""
    eos = prompter.tokenizer.eos_token_id
    if isinstance(example, str):
        text = escaped([{"content": example}], prompter.controls)[0]["content"]
        ids = prompter.encode(text, add_special_tokens=True)
        ids += [] if ids[-1] == eos else [eos]
        return {"input_ids": ids, "labels": ids}

    ids = prompter.encode(prompter.text(example))
    labels = [IGNORED] * len(ids)
    for index in range(1, len(example)):
        if example[index]["role"] != "assistant":
            continue
        prompt = prompter.prompt(example[:index])
        if len(prompt) >= limit:
            break
        is_last = index + 1 == len(example)
        closed = ids if is_last else prompter.encode(prompter.text(example[: index + 1]))
        start = len(commonprefix([prompt, closed]))
        stop = closed.index(eos, start) + 1 if eos in closed[start:] else len(closed)
        if closed[: stop - 1] != ids[: stop - 1]:
            raise ValueError(
                "The chat template rewrites earlier turns, so they cannot be labelled."
            )
        # Baichuan has no end-of-text between rounds: that label falls on the next user marker.
        labels[start:stop] = closed[start:stop]
    if ids[0] == getattr(prompter.tokenizer, "user_marker_id", None):
        labels[0] = eos  # as the publisher labels it; the shift drops it
    return {"input_ids": ids, "labels": labels}
