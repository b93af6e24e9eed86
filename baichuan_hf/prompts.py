"""From messages to token ids, such that message text stays text and the prompt fits."""

import bisect
import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

Message = Mapping[str, Any]
ROLES = ("system", "user", "assistant")
SPACE = "▁"

# Two Unicode noncharacters. Put inside a control token's spelling, they stop it from matching; the
# normalizer, which runs after that matching, removes them again.
BREAK = "\ufdd0\ufdd1"


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise ValueError("messages must be a list with at least one message.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise ValueError(f'Message {number} needs a "role" and a "content" that is text.')
        if message.get("role") not in ROLES:
            raise ValueError(
                f"Message {number} has the unknown role {message.get('role')!r}."
                f" The roles are {', '.join(ROLES)}."
            )
        if message["role"] == "system" and number > 1:
            raise ValueError(f"Message {number} is a system message, which must come first.")
        if re.search("[\ud800-\udfff]", message["content"]):
            raise ValueError(f"Message {number} is not valid Unicode: it has a lone surrogate.")


def control_tokens(tokenizer: Any) -> list[str]:
    """Their spellings, or the start that many of them share."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return [*specials, "<reserved_"]


def escaped(messages: Iterable[Message], controls: Sequence[str]) -> list[Message]:
    def escape(text: Any) -> Any:
        for control in controls if isinstance(text, str) else ():
            text = text.replace(control, control[0] + BREAK + control[1:])
        return text

    return [{**m, "content": escape(m["content"])} if "content" in m else m for m in messages]


def removing_breaks(backend: Tokenizer) -> Tokenizer:
    """A copy of any model's tokenizer that understands escaped text, and neither cuts nor pads."""
    backend = copy.deepcopy(backend)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False
    steps = [normalizers.Replace(BREAK, ""), *([backend.normalizer] if backend.normalizer else [])]
    backend.normalizer = normalizers.Sequence(steps)
    specials = [token for token in backend.get_added_tokens_decoder().values() if token.special]
    backend.add_special_tokens(
        [
            AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in specials
        ]
    )
    return backend


class Prompter:
    """Builds prompts with a tokenizer's own template, for chatting and for training alike."""

    def __init__(self, tokenizer: Any, generation_config: Any = None) -> None:
        self.tokenizer, self.controls = tokenizer, control_tokens(tokenizer)
        # The markers are spelled differently in each generation, so their ids decide.
        self.markers = {
            f"{role}_marker": tokenizer.convert_ids_to_tokens(marker)
            for role in ("user", "assistant")
            if (marker := getattr(generation_config, f"{role}_token_id", None)) is not None
        }

    @functools.cached_property
    def guarded(self) -> Tokenizer:
        return removing_breaks(self.tokenizer.backend_tokenizer)

    def text(self, messages: Sequence[Message], **options: Any) -> str:
        safe = escaped(messages, self.controls)
        return self.tokenizer.apply_chat_template(safe, tokenize=False, **options, **self.markers)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of escaped text, never cut or padded."""
        backend = self.tokenizer.backend_tokenizer
        needs_guard = BREAK in text and not getattr(self.tokenizer, "removes_breaks", False)
        if needs_guard or backend.truncation or backend.padding or backend.encode_special_tokens:
            backend = self.guarded
        return backend.encode(text, add_special_tokens=add_special_tokens).ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Asks for an answer or, if the last message is one, for more of it."""
        goes_on = messages[-1]["role"] == "assistant"
        text = self.text(
            messages, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
        return self.encode(text)

    def fitted(
        self, messages: Sequence[Message], context: int, budget: int
    ) -> tuple[list[int], int]:
        """The prompt and the answer's budget: old rounds go first, then the budget shrinks."""
        check_messages(messages)
        first = int(messages[0]["role"] == "system")
        rounds = [i for i, m in enumerate(messages) if i == first or m["role"] == "user"] or [first]

        def since(start: int) -> list[int]:
            return self.prompt([*messages[:first], *messages[start:]])

        ids = since(first)
        if len(ids) + budget > context and len(rounds) > 1:
            index = bisect.bisect(
                rounds[:-1], False, key=lambda i: len(since(i)) + budget <= context
            )
            ids = since(rounds[index])
        if len(ids) >= context:
            raise ValueError(
                f"The system text and the last message take {len(ids)} tokens, which leaves no"
                f" room for an answer in the model's context of {context}."
            )
        return ids, min(budget, context - len(ids))
