"""The configuration, extended to read Llama checkpoints and to split over several devices."""

import os

from transformers import LlamaConfig

from ..internals.transformers_api import ConfigOverrides
from ..model import config as plain


class BaichuanConfig(ConfigOverrides, plain.BaichuanConfig):
    __doc__ = plain.BaichuanConfig.__doc__

    base_model_tp_plan = {
        "layers.*.self_attn.W_pack": "packed_qkv",
        "layers.*.self_attn.o_proj": "rowwise",
        "layers.*.mlp.gate_proj": "colwise",
        "layers.*.mlp.up_proj": "colwise",
        "layers.*.mlp.down_proj": "rowwise",
    }

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: object
    ) -> tuple[dict, dict]:
        fields, unused = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if not fields:
            raise OSError(f"{pretrained_model_name_or_path} has no config.json.")
        model_type = fields.get("model_type", cls.model_type)
        if model_type not in (cls.model_type, "llama"):
            raise ValueError(
                f"{model_type!r} is another architecture. This package runs Baichuan and Baichuan2"
                " (7B and 13B), and Llama checkpoints."
            )
        return (fields_from_llama(fields) if model_type == "llama" else fields), unused


class BaiChuanConfig(BaichuanConfig):
    """As Baichuan-7B's code spells it. The defaults describe that model."""

    vocab_size: int = 64_000


def fields_from_llama(llama: dict) -> dict:
    """Translates a Llama config. Features that Baichuan lacks stay in, for `check` to name."""
    if llama.get("quantization_config"):
        raise ValueError(
            "This Llama has a quantization_config, so its Q, K and V cannot be packed into one"
            " matrix. Start from the unquantized weights."
        )
    is_classifier = "SequenceClassification" in str(llama.get("architectures"))
    return LlamaConfig(**llama).to_diff_dict() | {
        "model_type": BaichuanConfig.model_type,
        "architectures": [
            "BaichuanFor" + ("SequenceClassification" if is_classifier else "CausalLM")
        ],
        "position_embedding_type": "rotary",
        "normalize_head": False,
    }


def qkv_rows(config: plain.BaichuanConfig) -> dict[str, slice]:
    """Which rows of `W_pack` each of Llama's matrices is."""
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    return {
        "q_proj": slice(0, queries),
        "k_proj": slice(queries, queries + keys),
        "v_proj": slice(queries + keys, queries + 2 * keys),
    }


def set_context(config: plain.BaichuanConfig, length: int) -> str | None:
    """Sets the context, and turns on YaRN if rotary positions need it. Returns a note if it did."""
    rope, before = config.rope, config.context_length
    is_rotary, note = config.position_embedding_type == "rotary", None
    if is_rotary and length > before and rope["rope_type"] != "dynamic":
        if rope["rope_type"] not in ("default", "yarn"):
            raise ValueError(
                f"This model's {rope['rope_type']} rope_scaling reaches {before} tokens, and cannot"
                f" be stretched further to {length}."
            )
        trained = rope.get("original_max_position_embeddings", before)
        factor = max(length / trained, rope.get("factor") or 1)
        yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
        config.rope_parameters = rope | yarn
        note = (
            f"The model was trained on {trained} tokens, so YaRN is on, with factor {factor:.3g}."
        )
    config.context_length = length
    return note
