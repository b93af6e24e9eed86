"""Chat: from messages to a prompt in which their text stays text, and from tokens to an answer."""

import bisect
import contextlib
import copy
import functools
import queue
import re
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace

import torch
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

Message = Mapping[str, str]
ROLES = ("system", "user", "assistant")
DEFAULT_BUDGET = 2048
# Two Unicode noncharacters. Put inside a control token's spelling, they stop it from matching; the
# normalizer, which runs after that matching, removes them again.
BREAK = "\ufdd0\ufdd1"


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise ValueError("messages must be a list with at least one message.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise ValueError(f'Message {number} needs a "role" and a "content" that is text.')
        if (role := message.get("role")) not in ROLES:
            raise ValueError(f"Message {number} has the unknown role {role!r}, not one of {ROLES}.")
        if role == "system" and number > 1:
            raise ValueError(f"Message {number} is a system message, which must come first.")
        if re.search("[\ud800-\udfff]", message["content"]):
            raise ValueError(f"Message {number} is not valid Unicode: it has a lone surrogate.")


def check_ids(ids: Sequence[int], vocab_size: int) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        raise ValueError(
            f"The tokenizer gives the id {largest}, but the model has only {vocab_size} tokens."
            " Use the tokenizer that it was trained with, or resize its embeddings."
        )


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Their spellings, or the start that many of them share."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return [*specials, "<reserved_"]


def unnormalized(token: AddedToken) -> AddedToken:
    fields: dict = token.__getstate__() | {"normalized": False}
    return AddedToken(**fields)


def escaped(messages: Iterable[Message], controls: Sequence[str]) -> list[Message]:
    def escape(text: str) -> str:
        for control in controls if isinstance(text, str) else ():
            text = text.replace(control, control[0] + BREAK + control[1:])
        return text

    return [{**m, "content": escape(m["content"])} if "content" in m else m for m in messages]


class Prompter:
    """Builds prompts with a tokenizer's own template, for chatting and for training alike."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: GenerationConfig | None = None
    ) -> None:
        self.tokenizer, self.controls = tokenizer, control_tokens(tokenizer)
        # The markers are spelled differently in each generation, so their ids decide.
        self.markers = {
            f"{role}_marker": tokenizer.convert_ids_to_tokens(marker)
            for role in ("user", "assistant")
            if (marker := getattr(settings, f"{role}_token_id", None)) is not None
        }

    @functools.cached_property
    def guarded(self) -> Tokenizer:
        """A copy of a Llama's tokenizer that reads escaped text, and neither cuts nor pads."""
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        for token in backend.get_added_tokens_decoder().values():
            if token.special and token.normalized:
                backend.add_tokens([unnormalized(token)])
        return backend

    def text(self, messages: Sequence[Message], **options: bool) -> str:
        safe = escaped(messages, self.controls)
        return self.tokenizer.apply_chat_template(safe, tokenize=False, **options, **self.markers)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of escaped text. Other threads run while a long one is tokenized."""
        if BREAK in text and not getattr(self.tokenizer, "removes_breaks", False):
            return self.guarded.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        options = {"add_special_tokens": add_special_tokens, "split_special_tokens": False}
        return self.tokenizer.encode(text, verbose=False, **options)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Asks for an answer or, if the last message is one, for more of it."""
        check_messages(messages)
        more = messages[-1]["role"] == "assistant"
        return self.encode(
            self.text(messages, add_generation_prompt=not more, continue_final_message=more)
        )

    def fitted(self, messages: Sequence[Message], context: int, budget: int) -> list[int]:
        """The prompt, without as many of the oldest rounds as it takes to leave `budget` free."""
        ids, first = self.prompt(messages), int(messages[0]["role"] == "system")
        rounds = [i for i, m in enumerate(messages) if i == first or m["role"] == "user"]

        def since(start: int) -> list[int]:
            return self.prompt([*messages[:first], *messages[start:]])

        if len(ids) + budget > context and len(rounds) > 1:
            fit = bisect.bisect(rounds[:-1], False, key=lambda i: len(since(i)) + budget <= context)
            ids = since(rounds[fit])
        if len(ids) >= context:
            raise ValueError(
                f"The system text and the last message take {len(ids)} tokens, which leaves no"
                f" room for an answer in the model's context of {context}."
            )
        return ids


class Detokenizer:
    """Decodes a token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, before: Sequence[int] = ()) -> None:
        self.decode = tokenizer.backend_tokenizer.decode
        self.shown = list(before)  # the tokens just before: they decide on a leading space
        self.held: list[int] = []

    def add(self, token: int) -> str:
        """Returns the new text, if there is any."""
        self.held.append(token)
        before, after = self.decode(self.shown), self.decode(self.shown + self.held)
        if after.endswith("\ufffd") or after == before:
            return ""
        new = after[len(before) :] if after.startswith(before) else self.decode(self.held)
        self.shown, self.held = self.held, []
        return new


def answer_budget(settings: GenerationConfig, context: int) -> int:
    return settings.max_new_tokens or min(DEFAULT_BUDGET, context // 2)


def end_ids(settings: GenerationConfig) -> list[int]:
    ids = settings.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def with_defaults(settings: GenerationConfig | None, model: PreTrainedModel) -> GenerationConfig:
    """A copy that has the model's own settings wherever it had none."""
    settings = copy.deepcopy(settings or GenerationConfig())
    # Transformers warns about the model's sampling settings if greedy search inherits them.
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 50} if settings.do_sample is False else {}
    for name, value in (model.generation_config.to_dict() | neutral).items():
        if getattr(settings, name, None) is None:
            setattr(settings, name, value)
    return settings


class Reply:
    """The prompt and settings of one answer, and its tokens so far."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        messages: Sequence[Message],
        asked: GenerationConfig | None = None,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, with_defaults(asked, model)
        context = model.config.context_length
        budget = answer_budget(self.settings, context)
        self.prompt = Prompter(tokenizer, self.settings).fitted(messages, context, budget)
        check_ids(self.prompt, model.config.vocab_size)
        if asked and asked.max_length and not asked.max_new_tokens:
            context = min(context, asked.max_length)
        self.settings.max_new_tokens = max(1, min(budget, context - len(self.prompt)))
        self.settings.max_length, self.settings.return_dict_in_generate = None, False
        self.tokens: list[int] = []

    def generate(self, **options: object) -> object:
        ids = torch.tensor([self.prompt], device=self.model.device)
        options |= {"attention_mask": torch.ones_like(ids), "tokenizer": self.tokenizer}
        return self.model.generate(ids, generation_config=self.settings, **options)

    def texts(self, stream: bool = True) -> Generator[str, None, None]:
        """Yields the whole text so far as it grows, and at least once."""
        detokenizer, text, ends = Detokenizer(self.tokenizer), "", end_ids(self.settings)
        with contextlib.closing(self.model.reply_tokens(self, stream)) as tokens:
            for token in tokens:
                self.tokens.append(token)
                if token not in ends and (new := detokenizer.add(token)):
                    yield (text := text + new)
        if not text:
            yield text


class ChatMixin:
    def chat(
        self,
        tokenizer: PreTrainedTokenizerBase,
        messages: Sequence[Message],
        stream: bool = False,
        generation_config: GenerationConfig | None = None,
        **settings: object,
    ) -> str | Iterator[str]:
        """Answers the last message, or continues it if it is the assistant's.

        Args:
            tokenizer: The model's tokenizer.
            messages: Each has a `"role"` (system, user or assistant) and a `"content"`.
            stream: Whether to return an iterator that yields the whole text so far as it grows.
            generation_config: Overrides the model's own settings.
            settings: Fields of a `GenerationConfig`, such as `max_new_tokens`.
        """
        asked = copy.deepcopy(generation_config or GenerationConfig())
        for name, value in settings.items():
            if not hasattr(asked, name):
                raise TypeError(f"chat() got {name}, which is not a field of GenerationConfig.")
            setattr(asked, name, value)
        texts = Reply(self, tokenizer, messages, asked).texts(stream)
        return texts if stream else functools.reduce(lambda _, text: text, texts)

    def reply_tokens(self, reply: Reply, stream: bool, **kw: object) -> Generator[int, None, None]:
        """The answer's tokens, as they come if `stream` is set."""
        if not stream or (reply.settings.num_beams or 1) > 1:
            yield from reply.generate(**kw)[0, len(reply.prompt) :].tolist()  # type: ignore[index]
            return
        with contextlib.closing(streamed(functools.partial(reply.generate, **kw))) as puts:
            next(puts)  # the prompt
            for tokens in puts:
                yield from tokens.flatten().tolist()


def streamed(generate: Callable[..., object]) -> Generator[torch.Tensor, None, None]:
    """Yields what `generate` gives its streamer.

    Its thread works only while the caller waits, so it is idle if the program ends in between.
    """
    events: queue.SimpleQueue = queue.SimpleQueue()
    goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def put(tokens: torch.Tensor) -> None:
        events.put(tokens)
        if not goes_on.get():
            raise GeneratorExit

    def work() -> None:
        try:
            generate(streamer=SimpleNamespace(put=put, end=lambda: None))
            events.put(None)
        except BaseException as error:
            events.put(error)

    (worker := threading.Thread(target=work, daemon=True)).start()
    try:
        while (event := events.get()) is not None:
            if isinstance(event, BaseException):
                raise event
            yield event
            goes_on.put(True)
    finally:
        if not sys.is_finalizing():
            goes_on.put(False)
            worker.join()
