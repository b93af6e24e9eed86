"""What a record means: a conversation, a plain text, or two answers of which one is preferred."""

import json
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ..model.chat import Message, check_messages
from .records import name_of

ROLE_NAMES = {"human": "user", "gpt": "assistant"}
TURN_KEYS = ("conversations", "messages", "conversation")
QUESTION_KEYS = ("instruction", "query", "prompt", "question", "human")
ANSWER_KEYS = ("output", "response", "completion", "answer", "assistant")
KNOWN_KEYS = {*TURN_KEYS, *QUESTION_KEYS, *ANSWER_KEYS, "input", "text", "chosen", "rejected"}
LIKELY_ANSWERS = {*ANSWER_KEYS, *TURN_KEYS, "chosen", "rejected", "target", "targets", "reply"}


class Preference(NamedTuple):
    prompt: list[Message]
    chosen: Message
    rejected: Message


Example: TypeAlias = list[Message] | str | Preference


class Fields:
    """A record's values, by their keys in lower case. It notes which of them are read."""

    def __init__(self, record: object) -> None:
        if not isinstance(record, dict):
            raise ValueError(f"expected an object, found {json.dumps(record, default=str)[:40]}.")
        self.values = {name_of(key): value for key, value in record.items()}
        if len(self.values) < len(record):
            raise ValueError("two of its keys differ only in letter case or spaces.")
        self.read: set[str] = set()
        self.parts: list[Fields] = []

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first_of(self, keys: tuple[str, ...]) -> str | None:
        """A table gives every row every column, so a key with a value comes before an empty one."""
        present = [key for key in keys if key in self]
        return min(present, key=lambda key: is_empty(self.values[key]), default=None)

    def text(self, key: str, default: str | None = None) -> str:
        self.read.add(key)
        if (value := self.values.get(key)) is None and default is None:
            raise ValueError(f'"{key}" is missing.')
        return default or "" if value is None else as_text(value, key)

    def structure(self, key: str) -> object:
        """In a table's cell, a list is written as JSON."""
        self.read.add(key)
        if isinstance(value := self.values.get(key), str) and value.lstrip().startswith("["):
            return json.loads(value)
        return [] if is_empty(value) else value

    def objects(self, key: str) -> list["Fields"]:
        if not isinstance(value := self.structure(key), (list, dict)):
            raise ValueError(f'"{key}" is not a list.')
        self.parts += (parts := [*map(Fields, value if isinstance(value, list) else [value])])
        return parts

    def walk(self) -> Iterator[tuple[str, object, bool]]:
        """Each key, those of its turns too, with its value and whether it was read."""
        for fields in (self, *self.parts):
            yield from ((key, value, key in fields.read) for key, value in fields.values.items())


def is_empty(value: object) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def as_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise ValueError(f'"{key}" is not text.')
    return getattr(value, "text", str(value))


def message(role: str, text: str) -> Message:
    return {"role": ROLE_NAMES.get(role, role), "content": text}


def turns_in(fields: Fields, key: str, role: str = "user") -> list[Message]:
    """The value of `key`, which is a list of turns, or else a text that has the `role`."""
    if key not in TURN_KEYS and not isinstance(fields.values[key], (list, dict)):
        return [message(role, fields.text(key))]
    turns = []
    for turn in fields.objects(key):
        if speaker := turn.first_of(("from", "role")):
            text = turn.text("value" if speaker == "from" else "content")
            turns.append(message(turn.text(speaker).strip().lower(), text))
        else:
            turns += [*prompt_in(turn), *answer_in(turn)]
    return turns


def history_in(fields: Fields) -> list[Message]:
    pairs, turns = fields.structure("history"), []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError('"history" is not a list of [question, answer] pairs.')
    for question, answer in pairs:
        turns.append(message("user", as_text(question, "history")))
        turns.append(message("assistant", as_text(answer, "history")))
    return turns


def prompt_in(fields: Fields) -> list[Message]:
    """The record's turns, apart from an answer that has a key of its own."""
    lists = [key for key in TURN_KEYS if not is_empty(fields.values.get(key))]
    if len(lists) > 1:
        raise ValueError(f'it has both "{lists[0]}" and "{lists[1]}".')
    if lists:
        turns = turns_in(fields, lists[0])
    elif key := fields.first_of(QUESTION_KEYS) or fields.first_of(("input",)):
        turns = turns_in(fields, key)
        if key != "input" and turns and (more := fields.text("input", "")):
            turns[-1] = message("user", "\n".join(filter(None, (turns[-1]["content"], more))))
        turns = history_in(fields) + turns
    else:
        raise ValueError(f"it has none of {quoted((*TURN_KEYS, *QUESTION_KEYS[:4], 'text'))}.")
    system = fields.text("system", "")
    return [message("system", system)] * bool(system) + turns


def answer_in(fields: Fields) -> list[Message]:
    if (key := fields.first_of(ANSWER_KEYS)) is None:
        raise ValueError(f"it has none of {quoted(ANSWER_KEYS[:4])}, which hold an answer.")
    return turns_in(fields, key, "assistant")


def quoted(keys: tuple[str, ...]) -> str:
    return ", ".join(f'"{key}"' for key in keys)


def check_conversation(messages: list[Message]) -> None:
    check_messages(messages)
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise ValueError("turns must alternate, from the user's to the assistant's at the end.")
    if any(m["role"] == "assistant" and not m["content"].strip() for m in messages):
        raise ValueError("an answer is empty.")


def preference_in(fields: Fields) -> Preference:
    has_prompt = fields.first_of((*TURN_KEYS, *QUESTION_KEYS, "input"))
    prompt = prompt_in(fields) if has_prompt else []
    pair = [turns_in(fields, key, "assistant") for key in ("chosen", "rejected")]
    # The two may be whole conversations, which then repeat the prompt.
    chosen, rejected = (turns if turns[1:] else prompt + turns for turns in pair)
    if prompt and prompt[0]["role"] == "system" and chosen[0]["role"] != "system":
        chosen, rejected = [prompt[0], *chosen], [prompt[0], *rejected]
    if chosen[:-1] != rejected[:-1]:
        raise ValueError('"chosen" and "rejected" may differ only in their last turn.')
    check_conversation(chosen)
    check_conversation(rejected)
    return Preference(chosen[:-1], chosen[-1], rejected[-1])


def example_in(fields: Fields) -> tuple[Example, bool]:
    """The example, and whether a last question with no answer was left out of it."""
    given = {key for key, value in fields.values.items() if not is_empty(value)}
    example: Example
    is_cut = False
    if "chosen" in fields and "rejected" in fields and given & {"chosen", "rejected"}:
        example = preference_in(fields)
    elif "text" in fields and not given & {*TURN_KEYS, *QUESTION_KEYS, "input"}:
        if not (example := fields.text("text")).strip():
            raise ValueError('"text" is empty.')
        check_messages([message("user", example)])
    else:
        example = prompt_in(fields)
        is_open = example[-1:] and example[-1]["role"] == "user"
        if not given & {*TURN_KEYS} or (is_open and given & {*ANSWER_KEYS}):
            example += answer_in(fields)
        elif is_open and any(turn["role"] == "assistant" for turn in example):
            example, is_cut = example[:-1], True
        check_conversation(example)

    for key, value, was_read in fields.walk():
        is_left_out = key in LIKELY_ANSWERS and not (was_read or is_empty(value))
        if is_left_out and not any(str(value).strip() in text for text in texts_of(example)):
            raise ValueError(f'"{key}" looks like an answer, but would not be trained on.')
    return example, is_cut


def texts_of(example: Example) -> list[str]:
    if isinstance(example, str):
        return [example]
    turns = [example.chosen, example.rejected] if isinstance(example, Preference) else example
    return [turn["content"] for turn in turns if turn["role"] == "assistant"]
