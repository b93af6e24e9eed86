"""A model as one GGUF file, for llama.cpp."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..model.config import BaichuanConfig
from ..model.quantized import Blocks, Quantized, scale_and_zero
from .config import qkv_rows
from .gguf_tokenizer import add_tokenizer
from .rounding import BLOCK
from .source import Source
from .to_llama import folded

# llama.cpp's Baichuan takes its positions from the layer count: ALiBi at 40, rotary at 32, and
# otherwise none at all. So rotary models go in as Llama, which is the same computation.
ALIBI_LAYERS = 40
FLOAT_KINDS = {torch.float32: Kind.F32, torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}
PLAIN_ROPE_FIELDS = {
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
}


def write_gguf(
    source: Source,
    tokenizer: PreTrainedTokenizerBase,
    settings: GenerationConfig,
    path: Path,
    progress: Callable[[list[str]], Iterable[str]],
) -> None:
    config, is_alibi = source.config, source.config.position_embedding_type == "alibi"
    if source.is_classifier:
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
    add_tokenizer(writer, tokenizer, settings, config.vocab_size)
    add_sampling(writer, settings, config.context_length)
    if (factors := add_rope_scaling(writer, config)) is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)

    modules = source.module_names()
    if is_alibi and config.tie_word_embeddings:  # llama.cpp's Baichuan cannot tie its head
        modules.append("lm_head")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = {name: kind_of(source.skeleton.get_submodule(name), config.dtype) for name in modules}
    for name in modules:
        count, *width = source.skeleton.get_submodule(name).weight.shape
        for part, rows in parts_of(name, count, config):
            shape = gguf.quant_shape_to_byte_shape((len(rows), *width), kinds[name])
            target = f"{names.get_name(part)}.weight"
            writer.add_tensor_info(target, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if factors is not None:
        writer.write_tensor_data(factors)
    for name in progress(modules):
        encoded = as_bytes(folded(source, name), kinds[name])
        for _, rows in parts_of(name, len(encoded), config):
            writer.write_tensor_data(encoded[rows].numpy())
    writer.close()


def add_sizes(writer: gguf.GGUFWriter, config: BaichuanConfig) -> None:
    if config.position_embedding_type == "alibi" and "head_dim" in vars(config):
        raise ValueError("llama.cpp's Baichuan cannot have a head_dim of its own.")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def add_rope_scaling(writer: gguf.GGUFWriter, config: BaichuanConfig) -> np.ndarray | None:
    """For llama3 scaling, returns what llama.cpp must divide each frequency by."""
    rope, kind = config.rope, config.rope["rope_type"]
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        return (unscaled / ROPE_INIT_FUNCTIONS[kind](config)[0]).numpy()
    if kind == "dynamic" or rope.keys() - PLAIN_ROPE_FIELDS - {"partial_rotary_factor"}:
        raise ValueError(f"GGUF cannot express rope_scaling={rope!r}.")
    if kind != "default":
        trained = rope.get("original_max_position_embeddings", config.model_max_length)
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"] or config.model_max_length / trained)
        writer.add_rope_scaling_orig_ctx_len(trained)
    return None


def add_sampling(writer: gguf.GGUFWriter, settings: GenerationConfig, context: int) -> None:
    """What the settings leave out is written too, as llama.cpp's defaults are not Transformers'."""
    writer.add_sampling_temp((settings.temperature or 1.0) if settings.do_sample else 0.0)
    writer.add_sampling_top_k(50 if settings.top_k is None else settings.top_k)
    writer.add_sampling_top_p(settings.top_p or 1.0)
    writer.add_sampling_min_p(settings.min_p or 0.0)
    writer.add_sampling_penalty_repeat(settings.repetition_penalty or 1.0)
    writer.add_sampling_penalty_last_n(context)
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")


def parts_of(name: str, count: int, config: BaichuanConfig) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a module becomes, with the rows that each takes, in order."""
    if not name.endswith("W_pack"):
        yield name, torch.arange(count)
        return
    for part, span in qkv_rows(config).items():
        rows = torch.arange(span.start, span.stop)
        if part != "v_proj" and config.position_embedding_type == "rotary":
            rows = rows.view(-1, 2, config.head_dim // 2).mT.flatten()  # it rotates neighbours
        yield name.replace("W_pack", part), rows


def kind_of(module: nn.Module, dtype: torch.dtype) -> Kind:
    if not isinstance(module, Quantized):
        return FLOAT_KINDS[dtype] if module.get_parameter("weight").ndim == 2 else Kind.F32
    if module.in_features % BLOCK:  # GGUF has no short blocks
        return Kind.F32
    return {8: Kind.Q8_0, 4: Kind.Q4_1, "nf4": FLOAT_KINDS[dtype]}[module.stored.bits]


def as_bytes(weight: Tensor | Blocks, kind: Kind) -> Tensor:
    """GGUF's bytes, a row of them for each row of the weight."""
    if not isinstance(weight, Blocks) or kind in FLOAT_KINDS.values():
        dtype = next(dtype for dtype, known in FLOAT_KINDS.items() if known == kind)
        weight = weight() if isinstance(weight, Blocks) else weight
        return weight.to(dtype).reshape(len(weight), -1).view(torch.uint8)
    headers, codes = weight.separate()
    headers = headers[..., None]
    if kind == Kind.Q4_1:
        scale, zero = scale_and_zero(headers)
        headers = torch.cat((scale, -scale * zero), dim=-1).half()
    blocks = torch.cat((headers.contiguous().view(torch.uint8), codes), dim=-1)
    return blocks.flatten(1)[: weight.shape[0]]
