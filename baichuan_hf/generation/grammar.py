"""Answers that follow a JSON schema, through llguidance."""

import json

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .token_bytes import token_bytes

# One space after commas and colons, as models write it. Free white space could go on for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    """The tokenizer as llguidance reads it. Control tokens never count as text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, end_ids: list[int]) -> None:
        if not end_ids:
            raise ValueError(
                "A JSON answer needs an end token, and this model has no eos_token_id."
            )
        texts = token_bytes(tokenizer, size)
        self.eos_token_id, self.bos_token_id = end_ids[0], None
        self.special_token_ids = [i for i, text in enumerate(texts) if not text or i in end_ids]
        self.tokens = [text or b"<%d>" % index for index, text in enumerate(texts)]
        self.single_bytes = {text[0]: i for i, text in enumerate(texts) if len(text) == 1}
        self.guide = LLTokenizer(TokenizerWrapper(self), eos_token=end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance requires a way to tokenize, but the model chooses its own tokens."""
        return [self.single_bytes[byte] for byte in text]


class SchemaProcessor:
    """A logits processor for one sequence, that allows only what keeps the answer valid."""

    def __init__(self, vocabulary: Vocabulary, schema: dict) -> None:
        # Without `no_forcing`, fixed text such as a key could be tokenized in only one way.
        definition = json.dumps({"x-guidance": LAYOUT} | schema)
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {definition}'
        self.matcher, self.has_begun = LLMatcher(vocabulary.guide, grammar, log_level=0), False
        if any(problems := [self.matcher.get_error(), *self.matcher.get_grammar_warnings()]):
            raise ValueError(f"The JSON schema is not supported: {' '.join(problems).strip()}")

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self.has_begun:
            self.matcher.consume_token(int(ids[0, -1]))
        self.has_begun, bits = True, np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        if self.matcher.is_error():
            raise RuntimeError(f"The JSON schema could not be followed: {self.matcher.get_error()}")
        is_allowed = np.unpackbits(bits, count=scores.shape[-1], bitorder="little").view(bool)
        return torch.where(torch.from_numpy(is_allowed).to(scores.device), scores, -torch.inf)
