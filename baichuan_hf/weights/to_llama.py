"""A rotary model as a plain Llama, which any engine serves."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, PreTrainedTokenizerBase, TokenizersBackend

from ..model.ops import unit_rows
from ..model.quantized import Blocks
from ..model.tokenizer import BaichuanTokenizer
from .config import qkv_rows
from .source import Source

SHARED_FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
    " num_key_value_heads max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings"
    " pad_token_id bos_token_id eos_token_id dtype"
)


def write_llama_config(source: Source, folder: Path) -> None:
    config = source.config
    if config.position_embedding_type == "alibi":
        raise ValueError(
            "This model has ALiBi positions, and Llama has only rotary ones. Try --to gguf."
        )
    fields = {name: getattr(config, name) for name in SHARED_FIELDS.split()}
    fields["architectures"] = [config.architectures[0].replace("Baichuan", "Llama")]
    llama = LlamaConfig(**fields, **{"id2label": config.id2label} if source.is_classifier else {})
    # Engines that predate `rope_parameters` look in these two places.
    older = {"rope_theta": config.rope_theta}
    older |= {} if config.rope["rope_type"] == "default" else {"rope_scaling": config.rope}
    (folder / "config.json").write_text(json.dumps(llama.to_diff_dict() | older, indent=2))


def folded(source: Source, name: str) -> Tensor | Blocks:
    """The weight, with the head's normalisation folded in. A quantized head has it already."""
    weight = source.read(name)
    if name != "lm_head" or not source.config.normalize_head or isinstance(weight, Blocks):
        return weight
    return with_unit_rows(weight, weight.dtype)


def with_unit_rows(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Divides in float32, a few rows at a time."""
    return torch.cat([unit_rows(rows.float()).to(dtype) for rows in weight.split(4096)])


def llama_weights(source: Source, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        weight = folded(source, name)
        weight = (weight() if isinstance(weight, Blocks) else weight).to(source.config.dtype)
        if not name.endswith("W_pack"):
            yield f"{name}.weight", weight
            continue
        for part, rows in qkv_rows(source.config).items():
            yield f"{name.replace('W_pack', part)}.weight", weight[rows].clone()


def stock_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """The same tokenizer under a class that needs no code of ours."""
    if not isinstance(tokenizer, BaichuanTokenizer):
        return tokenizer
    if tokenizer.needs_sentencepiece:
        raise ValueError(
            "Only SentencePiece itself gives this tokenizer.model's ids, and a Llama folder would"
            " not use it. Try --to gguf, or serve the model as it is."
        )
    return TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
