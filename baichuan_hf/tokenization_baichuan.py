"""Baichuan's SentencePiece model on the tokenizers library, and its chat format."""

import contextlib
import functools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from .bulk import encode_in_bulk
from .files import check_downloaded, read_json, save_code, staged
from .prompts import BREAK, SPACE, control_tokens, escaped

RESERVED = re.compile(r"<reserved_\d+>")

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


def read_sentencepiece(path: str) -> Any:
    try:  # needed only where there is no tokenizer.json
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise ImportError("Reading tokenizer.model needs sentencepiece and protobuf.") from None
    proto = vars(sentencepiece_model_pb2)["ModelProto"]  # a generated class
    try:
        with open(path, "rb") as file:
            model = proto.FromString(file.read())
    except DecodeError:
        model = proto()
    if not model.HasField("normalizer_spec"):  # the last part of the file
        raise ValueError(f"{path} is truncated, or is not a SentencePiece model.")
    spec = model.normalizer_spec
    is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
    if not is_bpe or spec.precompiled_charsmap or spec.remove_extra_whitespaces:
        raise ValueError(f"{path} is not Baichuan's kind of tokenizer: BPE with no normalisation.")
    return model


def build_backend(model: Any) -> Tokenizer:
    kinds = model.SentencePiece
    pieces = [(piece.piece, piece.type, piece.score) for piece in model.pieces]
    scores = {text: score for text, kind, score in pieces if kind == kinds.NORMAL}
    # SentencePiece joins whichever neighbours make the piece of highest score.
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    vocab = {text: index for index, (text, _, _) in enumerate(pieces)}
    unknown = pieces[model.trainer_spec.unk_id][0]
    backend = Tokenizer(BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    # User-defined pieces match before any merge. One character needs no help: nothing joins it.
    fixed = [text for text, kind, _ in pieces if kind == kinds.USER_DEFINED and len(text) > 1]
    ordinary = [text for text in fixed if not RESERVED.fullmatch(text)]
    normalize: list[Any] = [normalizers.Replace(BREAK, ""), normalizers.Replace(" ", SPACE)]
    decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix:
        # Added tokens are normalised too, and must not get the space that a text gets.
        bare = Regex(rf"\A{SPACE}(?=(?:{'|'.join(map(re.escape, ordinary))})\z)")
        normalize = [normalizers.Prepend(SPACE), normalizers.Replace(bare, ""), *normalize]
        decode.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(normalize), decoders.Sequence(decode)

    controls = [text for text, kind, _ in pieces if kind in (kinds.CONTROL, kinds.UNKNOWN)]
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in controls])
    backend.add_tokens([AddedToken(text, normalized=text in ordinary) for text in fixed])
    return backend


class BaichuanTokenizer(TokenizersBackend):
    """Gives SentencePiece's ids, with offsets, batching and added tokens."""

    vocab_files_names = {
        "vocab_file": "tokenizer.model",
        "tokenizer_file": "tokenizer.json",
        "generation_file": "generation_config.json",
    }
    model_input_names = ["input_ids", "attention_mask"]
    removes_breaks = True
    _auto_map = {"AutoTokenizer": ["tokenization_baichuan.BaichuanTokenizer", None]}

    def __init__(
        self,
        vocab_file: str | None = None,
        tokenizer_file: str | None = None,
        **kwargs: Any,
    ) -> None:
        if tokenizer_file is not None:
            self._tokenizer = Tokenizer.from_file(tokenizer_file)
        elif vocab_file is not None:
            self._tokenizer = build_backend(read_sentencepiece(vocab_file))
        elif kwargs.get("tokenizer_object") is not None:
            self._tokenizer = kwargs["tokenizer_object"]
        else:
            raise ValueError(
                f"Found no tokenizer.model in {kwargs.get('name_or_path', 'the call')}."
            )
        normalizer = self._tokenizer.normalizer
        if normalizer is None or normalizer.normalize_str(BREAK).strip(SPACE):
            if vocab_file is None:
                raise ValueError(f"{tokenizer_file} was made by another tool: add tokenizer.model.")
            self._tokenizer = build_backend(read_sentencepiece(vocab_file))
        self._adds_space = self._tokenizer.normalizer.normalize_str("a") != "a"

        generation = read_json(file) if (file := kwargs.pop("generation_file", None)) else {}
        self.user_marker_id = generation.get("user_token_id", 195)
        markers = (self.user_marker_id, generation.get("assistant_token_id", 196))
        user, assistant = (repr(self._tokenizer.id_to_token(marker)) for marker in markers)
        template = CHAT_TEMPLATE.replace("'USER'", user).replace("'ASSISTANT'", assistant)
        defaults = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        kwargs = defaults | {"pad_token": "<unk>"} | kwargs
        kwargs["chat_template"] = kwargs.get("chat_template") or template
        kwargs.pop("auto_map", None)  # it names the publisher's code; saving writes ours
        super().__init__(vocab_file=vocab_file, **kwargs)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> Any:
        """Skips the stock conversion, which is inexact for this model.

        Files are checked here because `from_pretrained` hides what `__init__` says about them.
        """
        for name in cls.vocab_files_names:
            if kwargs.get(name) is not None:
                (read_json if name == "generation_file" else check_downloaded)(kwargs[name])
        return kwargs

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        """Control tokens match before normalisation, where escaped text differs from them.

        So do all new tokens where normalising would put a space before them.
        """
        known = {token.content for token in self.added_tokens_decoder.values() if token.special}
        tokens = []
        for token in new_tokens:
            token = AddedToken(token) if isinstance(token, str) else token
            is_new = self._tokenizer.token_to_id(token.content) is None
            if special_tokens or token.special or (is_new and self._adds_space):
                token = AddedToken(**token.__getstate__() | {"normalized": False})
            # The published files mark `</s>` as a single word, which "text</s>" would then miss.
            if not (token.content in known and token.single_word):
                tokens.append(token)
        self.__dict__.pop("_controls", None)
        return super()._add_tokens(tokens, special_tokens)

    @functools.cached_property
    def _controls(self) -> list[str]:
        return control_tokens(self)

    def _distinct(self, text: Any) -> Any:
        """Keeps a text that is exactly one user-defined piece from passing for the piece itself."""
        if isinstance(text, (list, tuple)):
            return type(text)(map(self._distinct, text))
        is_short = isinstance(text, str) and 1 < len(text) < 64
        is_bare = is_short and self._tokenizer.normalizer.normalize_str(text) == text
        return text + BREAK if is_bare else text

    def _encode_plus(self, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._adds_space:
            text, text_pair = self._distinct(text), self._distinct(text_pair)
        stock = super()._encode_plus
        is_plain = text_pair is None and not args
        in_bulk = encode_in_bulk(self, text, stock, **kwargs) if is_plain else None
        return in_bulk or stock(text, text_pair, *args, **kwargs)

    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        """Also escapes the control tokens that a user added, and under a user's own template."""
        if isinstance(conversation, (list, tuple)) and conversation:
            is_batch = isinstance(conversation[0], (list, tuple))
            chats = [self._escaped(chat) for chat in (conversation if is_batch else [conversation])]
            conversation = chats if is_batch else chats[0]
        return super().apply_chat_template(conversation, *args, **kwargs)

    def _escaped(self, messages: Any) -> list[Any]:
        if not all(isinstance(message, dict) for message in messages):
            return messages
        safe = escaped(messages, self._controls)
        if self._adds_space:
            safe = [{**m, "content": self._distinct(m.get("content"))} for m in safe]
        return safe

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Also writes this code. An interrupted save leaves the folder's old files whole."""
        with staged(save_directory, in_place=kwargs.get("push_to_hub", False)) as folder:
            save_code(Path(__file__).name, folder, save_directory)
            saved = super().save_pretrained(folder, *args, **kwargs)
        return tuple(str(Path(save_directory, Path(file).relative_to(folder))) for file in saved)

    def _save_pretrained(self, save_directory: Any, file_names: Any, **kwargs: Any) -> Any:
        """Keeps tokenizer.model too, for the tools that read only that."""
        saved = super()._save_pretrained(save_directory, file_names, **kwargs)
        source = getattr(self, "vocab_file", None)
        target = saved[-1].removesuffix("json") + "model"
        if source is None or not os.path.isfile(source):
            return saved
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(source, target)
        return (*saved, target)
