"""A rotary model as a plain Llama, which any engine serves."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, TokenizersBackend

from ..blocks import QuantizedMatrix
from ..ops import unit_rows
from ..tokenization_baichuan import BaichuanTokenizer
from .source import Source

SHARED_FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    " num_key_value_heads max_position_embeddings rms_norm_eps rope_theta tie_word_embeddings"
    " pad_token_id bos_token_id eos_token_id dtype"
)


def llama_config(source: Source) -> LlamaConfig:
    config = source.config
    if config.position_embedding_type == "alibi":
        raise ValueError(
            "This model has ALiBi positions, and Llama has only rotary ones. Try --to gguf."
        )
    fields = {name: getattr(config, name) for name in SHARED_FIELDS.split()}
    fields["architectures"] = [config.architectures[0].replace("Baichuan", "Llama")]
    llama = LlamaConfig(**fields, **{"id2label": config.id2label} if source.is_scorer else {})
    llama.rope_theta = config.rope_theta  # where older engines look for it
    return llama


def qkv_rows(config: Any) -> dict[str, slice]:
    keys, width = config.hidden_size, config.num_key_value_heads * config.head_dim
    return {
        "q": slice(0, keys),
        "k": slice(keys, keys + width),
        "v": slice(keys + width, keys + 2 * width),
    }


def folded(source: Source, name: str, weight: Any) -> Tensor:
    """The weight, with the head's normalisation folded in. A quantized head has it already."""
    weight = weight[...]
    if name != "lm_head" or not source.config.normalize_head or isinstance(weight, QuantizedMatrix):
        return weight
    return torch.cat([unit_rows(rows.float()).to(weight.dtype) for rows in weight.split(4096)])


def llama_weights(
    source: Source, matrices: Iterable[tuple[str, Any]]
) -> Iterator[tuple[str, Tensor]]:
    for name, stored in matrices:
        weight = folded(source, name, stored)
        if not name.endswith("W_pack"):
            yield name, weight
            continue
        for letter, rows in qkv_rows(source.config).items():
            yield name.replace("W_pack", f"{letter}_proj"), weight[rows].clone()


def stock_tokenizer(tokenizer: Any) -> Any:
    """The same tokenizer under a class that needs no code of ours."""
    if not isinstance(tokenizer, BaichuanTokenizer):
        return tokenizer
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
