"""A SentencePiece model as a tokenizer of the tokenizers library."""

import re
from collections import defaultdict
from collections.abc import Callable

from tokenizers import (
    AddedToken,
    PreTokenizedString,
    Regex,
    Token,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
)
from tokenizers.models import BPE

from .chat import BREAK

try:  # a folder with a tokenizer.json mostly opens without them
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor
    from sentencepiece import sentencepiece_model_pb2 as protos
except ImportError:
    SentencePieceProcessor = None  # type: ignore

SPACE, RESERVED = "▁", re.compile(r"<reserved_\d+>")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # the kinds of pieces


class Pieces:
    """The contents of a tokenizer.model."""

    def __init__(self, data: bytes, path: str = "tokenizer.model") -> None:
        if SentencePieceProcessor is None:
            raise ImportError(f"Reading {path} needs sentencepiece and protobuf.")
        try:
            self.proto = protos.ModelProto.FromString(data)
        except DecodeError:
            self.proto = protos.ModelProto()
        if not self.proto.HasField("normalizer_spec"):  # the last part of the file
            raise ValueError(f"{path} is truncated, or is not a SentencePiece model.")
        self.pieces = [(piece.piece, piece.type, piece.score) for piece in self.proto.pieces]
        self.scores = {text: score for text, kind, score in self.pieces if kind == NORMAL}
        self.vocab = {text: index for index, (text, _, _) in enumerate(self.pieces)}
        # User-defined pieces match before any merge. One character needs no help: nothing joins it.
        self.fixed = [text for text, kind, _ in self.pieces if kind == USER_DEFINED and text[1:]]
        self.ordinary = [text for text in self.fixed if not RESERVED.fullmatch(text)]

    def backend(self) -> Tokenizer:
        """It gives SentencePiece's ids if `is_matched_by` says so, and always decodes them."""
        # SentencePiece joins whichever neighbours make the piece of highest score.
        merges = [
            (text[:cut], text[cut:])
            for text in sorted(self.scores, key=lambda text: -self.scores[text])
            for cut in range(1, len(text))
            if text[:cut] in self.scores and text[cut:] in self.scores
        ]
        unknown = self.pieces[self.proto.trainer_spec.unk_id][0]
        backend = Tokenizer(
            BPE(self.vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        normalize: list = [normalizers.Replace(BREAK, ""), normalizers.Replace(" ", SPACE)]
        decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self.proto.normalizer_spec.add_dummy_prefix:
            # Added tokens are normalised too, and must not get the space that a text gets.
            bare = Regex(rf"\A{SPACE}(?=(?:{'|'.join(map(re.escape, self.ordinary))})\z)")
            normalize = [normalizers.Prepend(SPACE), normalizers.Replace(bare, ""), *normalize]
            decode.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(normalize)
        backend.decoder = decoders.Sequence(decode)
        controls = [text for text, kind, _ in self.pieces if kind in (CONTROL, UNKNOWN)]
        backend.add_special_tokens([AddedToken(text, normalized=False) for text in controls])
        backend.add_tokens([AddedToken(t, normalized=t in self.ordinary) for t in self.fixed])
        return backend

    def is_matched_by(self, backend: Tokenizer) -> bool:
        """Whether a ranked list of merges can express this model.

        Among pieces of equal score, SentencePiece takes the leftmost in the text, which no ranking
        can. The published file ties only pairs, so each way that a pair can meet is simply tried.
        """
        tied: dict[float, list[str]] = defaultdict(list)
        for text, score in self.scores.items():
            tied[score] += [text] if text[1:] else []
        trainer, spec = self.proto.trainer_spec, self.proto.normalizer_spec
        if (
            trainer.model_type != trainer.BPE
            or trainer.treat_whitespace_as_suffix
            or spec.precompiled_charsmap
            or spec.remove_extra_whitespaces
            or any(kind == UNUSED for _, kind, _ in self.pieces)
            or not set("".join(self.scores)) <= self.vocab.keys()
            or any(len(texts) > 2 for texts in tied.values())
        ):
            return False
        texts = [
            (left + right[shared:]).replace(SPACE, " ")
            for pair in tied.values()
            for left, right in (pair, pair[::-1])[: 2 * (len(pair) == 2)]
            for shared in range(len(right))
            if left.endswith(right[:shared])
        ]
        wanted = self.processor().encode(texts) if texts else []
        return [each.ids for each in backend.encode_batch(texts, False, False)] == wanted

    def processor(self) -> SentencePieceProcessor:
        """SentencePiece itself. It never finds a reserved piece, as those are matched before."""
        proto = protos.ModelProto.FromString(self.proto.SerializeToString())
        for text in {*self.fixed} - {*self.ordinary}:
            proto.pieces[self.vocab[text]].type = CONTROL
        return SentencePieceProcessor(model_proto=proto.SerializeToString())

    def exact_backend(self, like: Tokenizer) -> Tokenizer:
        """Matches the added tokens of `like`, and leaves the text between them to SentencePiece."""
        backend = Tokenizer(BPE(self.vocab, []))
        backend.normalizer = normalizers.Replace(BREAK, "")
        added = sorted(like.get_added_tokens_decoder().items())
        backend.add_tokens([token for _, token in added if token.content not in self.ordinary])
        splitter = Splitter(self.processor().encode)
        backend.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(splitter)
        return backend


class Splitter:
    def __init__(self, encode: Callable) -> None:
        self.encode = encode

    def pre_tokenize(self, text: PreTokenizedString) -> None:
        text.tokenize(
            lambda part: [
                Token(piece.id, piece.piece, (piece.begin, piece.end))
                for piece in self.encode(part, out_type="proto").pieces
            ]
        )
