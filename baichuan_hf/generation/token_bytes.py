"""The bytes that each token stands for, which may be part of a character."""

import re

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..model.pieces import RESERVED, SPACE


def token_bytes(tokenizer: PreTrainedTokenizerBase, size: int) -> list[bytes]:
    """For ids up to `size`. Control tokens, and ids that the tokenizer lacks, have none."""
    added = tokenizer.added_tokens_decoder
    is_byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def spell(index: int, piece: str | None) -> bytes:
        if piece is None or RESERVED.fullmatch(piece) or (index in added and added[index].special):
            return b""
        if is_byte_level:
            return piece.encode() if index in added else bytes(alphabet[x] for x in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()

    return [spell(index, tokenizer.backend_tokenizer.id_to_token(index)) for index in range(size)]
