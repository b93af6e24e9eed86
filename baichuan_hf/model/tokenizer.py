"""Baichuan's tokenizer and its chat format."""

import copy
import functools
import os
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import BatchEncoding, TokenizersBackend

from .chat import BREAK, control_tokens, escaped, unnormalized
from .files import TOKENIZER_AUTO_MAP, SavesItsOwnCode, check_downloaded, read_json, saving
from .pieces import SPACE, Pieces, SentencePieceProcessor

# The template escapes control tokens itself, so that its text is safe to tokenize anywhere.
CHAT_TEMPLATE = """\
{%- set user_marker = user_marker | default('USER') -%}
{%- set assistant_marker = assistant_marker | default('ASSISTANT') -%}
{%- for message in messages -%}
  {%- if message.content is not string -%}
    {{- raise_exception('The content of a message must be text.') -}}
  {%- endif -%}
  {%- set text = message.content ESCAPES -%}
  {%- if message.role == 'user' -%}
    {{- user_marker + text -}}
  {%- elif message.role == 'assistant' -%}
    {{- assistant_marker -}}
    {%- generation -%}
      {{- text + (eos_token if loop.last and not add_generation_prompt else '') -}}
    {%- endgeneration -%}
  {%- elif message.role != 'system' -%}
    {{- raise_exception('Unknown role "' ~ message.role ~ '": use system, user or assistant.') -}}
  {%- elif loop.first -%}
    {{- text -}}
  {%- else -%}
    {{- raise_exception('A system message must come first.') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- assistant_marker -}}
{%- endif -%}
""".replace(
    "ESCAPES",
    " ".join(f"| replace('<{x}', '<{BREAK}{x}')" for x in ("reserved_", "s>", "/s>", "unk>")),
)
FILES = r"tokenizer\.(json|model)|(added_tokens|special_tokens_map)\.json"


class BaichuanTokenizer(SavesItsOwnCode, TokenizersBackend):
    """Gives SentencePiece's ids, with offsets, batching and added tokens.

    Args:
        vocab_file: A tokenizer.model.
        tokenizer_file: A tokenizer.json that this class saved, which adds any added tokens.
        needs_sentencepiece: Whether the tokenizers library alone would give other ids. It is
            worked out from `vocab_file`, and saved.
    """

    vocab_files_names = {
        "vocab_file": "tokenizer.model",
        "tokenizer_file": "tokenizer.json",
        "generation_file": "generation_config.json",
    }
    model_input_names = ["input_ids", "attention_mask"]
    removes_breaks = True
    _auto_map = TOKENIZER_AUTO_MAP

    def __init__(
        self,
        vocab_file: str | None = None,
        tokenizer_file: str | None = None,
        needs_sentencepiece: bool = False,
        **kwargs: object,
    ) -> None:
        self.model_bytes = Path(vocab_file).read_bytes() if vocab_file else b""
        given: Tokenizer | None = kwargs.pop("tokenizer_object", None)  # type: ignore[assignment]
        backend = Tokenizer.from_file(tokenizer_file) if tokenizer_file else given
        normalizer = backend.normalizer if backend else None
        if not (normalizer and normalizer.normalize_str(BREAK) in SPACE):
            backend = None  # another tool made it, with merges that are not exact
        if vocab_file and (
            SentencePieceProcessor is not None or needs_sentencepiece or not backend
        ):
            pieces = Pieces(self.model_bytes, vocab_file)
            if not backend or backend.get_vocab(with_added_tokens=False) != pieces.vocab:
                backend = pieces.backend()
            needs_sentencepiece = not pieces.is_matched_by(backend)
        elif not backend or needs_sentencepiece:
            place = kwargs.get("name_or_path", "the call")
            raise ValueError(f"Found no tokenizer.model in {place}.")
        self._tokenizer, self.needs_sentencepiece = backend, needs_sentencepiece
        self._adds_space = backend.normalizer.normalize_str("a") != "a"

        generation = read_json(str(file)) if (file := kwargs.pop("generation_file", None)) else {}
        self.user_marker_id = generation.get("user_token_id", 195)
        markers = (self.user_marker_id, generation.get("assistant_token_id", 196))
        user, assistant = (repr(backend.id_to_token(marker)) for marker in markers)
        self.own_template = CHAT_TEMPLATE.replace("'USER'", user).replace("'ASSISTANT'", assistant)
        defaults = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        kwargs = {**defaults, "pad_token": "<unk>", **kwargs}
        kwargs["chat_template"] = kwargs.get("chat_template") or self.own_template
        kwargs.pop("auto_map", None)  # it names the publisher's code; saving writes ours
        super().__init__(vocab_file=vocab_file, needs_sentencepiece=needs_sentencepiece, **kwargs)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: str) -> dict:
        """Skips the stock conversion, which is inexact for this model.

        Files are checked here because `from_pretrained` hides what `__init__` says about them.
        """
        for name in cls.vocab_files_names:
            if kwargs.get(name) is not None:
                (read_json if name == "generation_file" else check_downloaded)(kwargs[name])
        return kwargs

    def add_tokens(self, new_tokens: object, special_tokens: bool = False) -> int:
        """Control tokens match before normalisation, where escaped text differs from them.

        So do all new tokens where normalising would put a space before them.
        """
        known = {token.content for token in self.added_tokens_decoder.values() if token.special}
        tokens = []
        for token in new_tokens if isinstance(new_tokens, (list, tuple)) else [new_tokens]:
            token = token if isinstance(token, AddedToken) else AddedToken(str(token or ""))
            is_new = self._tokenizer.token_to_id(token.content) is None
            if special_tokens or token.special or (is_new and self._adds_space):
                token = unnormalized(token)
            # The published files mark `</s>` as a single word, which "text</s>" would then miss.
            if not (token.content in known and token.single_word):
                tokens.append(token)
        self.__dict__ = self.__getstate__()
        return super().add_tokens(tokens, special_tokens)

    def __getstate__(self) -> dict:
        """Leaves out what is derived from the added tokens. `_exact` cannot be pickled."""
        return {k: v for k, v in vars(self).items() if k not in ("_controls", "_exact")}

    @functools.cached_property
    def _controls(self) -> list[str]:
        return control_tokens(self)

    @functools.cached_property
    def _exact(self) -> Tokenizer:
        return Pieces(self.model_bytes).exact_backend(like=self._tokenizer)

    def _distinct(self, text: object) -> object:
        """Keeps a text that is exactly one user-defined piece from passing for the piece itself."""
        if isinstance(text, (list, tuple)):
            return type(text)(map(self._distinct, text))
        if self._adds_space and isinstance(text, str) and 1 < len(text) < 64:
            return text + BREAK * (self._tokenizer.normalizer.normalize_str(text) == text)
        return text

    def _encode_plus(self, text: object, text_pair: object = None, **kw: object) -> BatchEncoding:
        encoder = self
        if self.needs_sentencepiece:
            self._exact.post_processor = self._tokenizer.post_processor
            encoder = copy.copy(self)
            encoder._tokenizer = self._exact
        texts = self._distinct(text), self._distinct(text_pair)
        return super(BaichuanTokenizer, encoder)._encode_plus(*texts, **kw)

    def apply_chat_template(self, conversation: object, *args: object, **kwargs: object) -> object:
        """Also escapes the control tokens that a user added, and under a user's own template."""
        if isinstance(conversation, (list, tuple)) and conversation:
            is_batch = isinstance(conversation[0], (list, tuple))
            chats = [self._escaped(chat) for chat in (conversation if is_batch else [conversation])]
            conversation = chats if is_batch else chats[0]
        return super().apply_chat_template(conversation, *args, **kwargs)

    def _escaped(self, messages: list | tuple) -> list | tuple:
        if not all(isinstance(message, dict) for message in messages):
            return messages
        safe = escaped(messages, self._controls)
        return [
            {**m, "content": self._distinct(m["content"])} if "content" in m else m for m in safe
        ]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        legacy_format: bool | None = None,
        filename_prefix: str | None = None,
        push_to_hub: bool = False,
        **kwargs: object,
    ) -> tuple[str, ...]:
        """Also writes tokenizer.model and this code. An interrupted save changes no old file."""
        with saving(save_directory, FILES, kwargs if push_to_hub else None) as folder:
            saved = super().save_pretrained(folder, legacy_format, filename_prefix, **kwargs)
            if self.model_bytes:
                saved += (Path(saved[-1]).with_suffix(".model"),)
                saved[-1].write_bytes(self.model_bytes)
        return tuple(str(Path(save_directory, Path(file).relative_to(folder))) for file in saved)
