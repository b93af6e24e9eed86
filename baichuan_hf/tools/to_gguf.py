"""A model as one GGUF file, for llama.cpp."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from ..blocks import BLOCK, QuantizedMatrix, bits_of, scale_and_zero, separate
from ..tokenization_baichuan import RESERVED, read_sentencepiece
from .source import Source
from .to_llama import folded, qkv_rows

# llama.cpp's Baichuan takes its positions from the layer count: ALiBi at 40, rotary at 32, and
# otherwise none at all. So rotary models go in as Llama, which is the same computation.
ALIBI_LAYERS = 40
FLOAT_KINDS = {torch.float32: Kind.F32, torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def write_gguf(source: Source, path: Path, progress: Callable[[Any], Iterable[Any]]) -> None:
    config, is_alibi = source.config, source.config.position_embedding_type == "alibi"
    if source.is_scorer:
        raise ValueError(
            "Only language models are exported to GGUF, and this one scores sequences."
        )
    if is_alibi and config.num_hidden_layers != ALIBI_LAYERS:
        raise ValueError(
            f"llama.cpp applies ALiBi only to models of {ALIBI_LAYERS} layers, so it would compute"
            f" this one, of {config.num_hidden_layers}, wrongly."
        )
    writer = gguf.GGUFWriter(path, "baichuan" if is_alibi else "llama")
    add_sizes(writer, config)
    add_tokenizer(writer, source)

    matrices, modules = dict(source.matrices()), dict(source.skeleton().named_modules())
    if is_alibi:  # llama.cpp's Baichuan cannot tie its head
        matrices.setdefault("lm_head", matrices["model.embed_tokens"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = {name: kind_of(modules[name], config.dtype) for name in matrices}
    for name, weight in matrices.items():
        for part, rows in parts_of(name, weight.shape[0], config):
            shape = gguf.quant_shape_to_byte_shape((len(rows), *weight.shape[1:]), kinds[name])
            target = f"{names.get_name(part)}.weight"
            writer.add_tensor_info(target, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, stored in progress(matrices.items()):
        encoded = as_bytes(folded(source, name, stored), kinds[name])
        for _, rows in parts_of(name, len(encoded), config):
            writer.write_tensor_data(encoded[rows].numpy())
    writer.close()


def add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def parts_of(name: str, count: int, config: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a module becomes, with the rows that each takes, in order."""
    if not name.endswith("W_pack"):
        yield name, torch.arange(count)
        return
    for letter, span in qkv_rows(config).items():
        rows = torch.arange(span.start, span.stop)
        if letter != "v" and config.position_embedding_type == "rotary":
            rows = rows.view(-1, 2, config.head_dim // 2).mT.flatten()  # it rotates neighbours
        yield name.replace("W_pack", f"{letter}_proj"), rows


def kind_of(module: Any, dtype: torch.dtype) -> Kind:
    if not hasattr(module, "blocks"):
        return FLOAT_KINDS[dtype] if module.weight.ndim == 2 else Kind.F32
    if module.matrix_shape[1] % BLOCK:  # GGUF has no short blocks
        return Kind.F32
    return Kind.Q8_0 if bits_of(module.blocks) == 8 else Kind.Q4_1


def as_bytes(weight: Tensor, kind: Kind) -> Tensor:
    """GGUF's bytes, a row of them for each row of the weight."""
    if kind in FLOAT_KINDS.values():
        dtype = next(dtype for dtype, known in FLOAT_KINDS.items() if known == kind)
        return weight[:].to(dtype).reshape(len(weight), -1).view(torch.uint8)
    assert isinstance(weight, QuantizedMatrix)
    headers, codes = separate(weight.blocks)
    headers = headers[..., None]
    if kind == Kind.Q4_1:
        scale, zero = scale_and_zero(headers)
        headers = torch.cat((scale, -scale * zero), dim=-1).half()
    return torch.cat((headers.contiguous().view(torch.uint8), codes), dim=-1).flatten(1)[
        : len(weight)
    ]


def add_tokenizer(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer, size, types = source.location.tokenizer(), source.config.vocab_size, gguf.TokenType
    if len(tokenizer) > size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {size}.")
    known = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [types.NORMAL] * len(known) + [types.UNUSED] * (size - len(known))
    for index, token in tokenizer.added_tokens_decoder.items():
        is_control = token.special or RESERVED.fullmatch(token.content)
        kinds[index] = types.CONTROL if is_control else types.USER_DEFINED

    file = getattr(tokenizer, "vocab_file", None) or ""
    if file.endswith(".model") and os.path.isfile(file):
        model = read_sentencepiece(file)
        adds_space = model.normalizer_spec.add_dummy_prefix
        for index, piece in enumerate(model.pieces):
            # llama.cpp would add that space after each user-defined character, such as a comma.
            if kinds[index] == types.NORMAL and not (
                adds_space and piece.type == piece.USER_DEFINED
            ):
                kinds[index] = types(piece.type)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(
            [p.score for p in model.pieces] + [0.0] * (size - len(model.pieces))
        )
        writer.add_add_space_prefix(adds_space)
    else:
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        steps = (backend["pre_tokenizer"] or {}).get("pretokenizers", [backend["pre_tokenizer"]])
        if (pre := PRE_TOKENIZERS.get(tuple(step["type"] for step in steps if step))) is None:
            raise ValueError(
                "For GGUF, the tokenizer must be GPT-2's kind or have a tokenizer.model."
            )
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(pair) for pair in backend["model"]["merges"]])

    writer.add_token_list(known + [f"[PAD{index}]" for index in range(len(known), size)])
    writer.add_token_types(kinds)
    for name in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(index)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
