"""One configuration for the four published families, and for Llama checkpoints that fit it."""

import os
from typing import Any

from transformers import PreTrainedConfig

from .files import read_json

SECOND_GENERATION_VOCAB_SIZE = 125_696
POSITIONS_BY_PUBLISHED_WIDTH = {(4096, 32): "rotary", (5120, 40): "alibi"}
AUTO_MAP = {
    "AutoConfig": "configuration_baichuan.BaichuanConfig",
    "AutoModel": "modeling_baichuan.BaichuanModel",
    "AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM",
    "AutoModelForSequenceClassification": "modeling_baichuan.BaichuanForSequenceClassification",
}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")


class BaichuanConfig(PreTrainedConfig):
    """The defaults describe Baichuan2-7B. Fields that Llama has too mean what they mean there.

    Args:
        position_embedding_type: `"rotary"` (the 7B models) or `"alibi"` (the 13B models).
        normalize_head: Whether the head's rows are scaled to unit length (Baichuan2).
        max_position_embeddings: The context that `chat` fills, also called `model_max_length`.
            The model itself has no length limit.
        z_loss_weight: The weight of the mean squared top logit in the loss.

    Published configs have neither of the first two fields. They are inferred once, and saved.
    """

    model_type = "baichuan"
    attribute_map = {"model_max_length": "max_position_embeddings"}
    keys_to_ignore_at_inference = ["past_key_values", "cache"]
    base_model_tp_plan = {
        "layers.*.self_attn.W_pack": "packed_qkv",
        "layers.*.self_attn.o_proj": "rowwise",
        "layers.*.mlp.gate_proj": "colwise",
        "layers.*.mlp.up_proj": "colwise",
        "layers.*.mlp.down_proj": "rowwise",
    }

    vocab_size: int = SECOND_GENERATION_VOCAB_SIZE
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    position_embedding_type: str | None = None
    normalize_head: bool | None = None
    max_position_embeddings: int | None = None
    rope_theta: float = 10_000.0
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    z_loss_weight: float = 0.0
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: Any) -> None:
        if self.position_embedding_type is None:
            # The `-4bits` releases claim bitsandbytes' format, but use one of their own.
            claim = kwargs.get("quantization_config")
            if (
                isinstance(claim, dict)
                and claim.get("load_in_4bit")
                and "_load_in_4bit" not in claim
            ):
                del kwargs["quantization_config"]
            # Tools add `max_position_embeddings` to 13B configs, so the width decides first.
            is_13b = "model_max_length" in kwargs and self.max_position_embeddings is None
            self.position_embedding_type = POSITIONS_BY_PUBLISHED_WIDTH.get(
                (self.hidden_size, self.num_attention_heads), "alibi" if is_13b else "rotary"
            )
        if self.normalize_head is None:
            is_first_7b = "BaiChuan" in str(self.architectures)
            self.normalize_head = (
                self.vocab_size >= SECOND_GENERATION_VOCAB_SIZE and not is_first_7b
            )
        self.max_position_embeddings = self.max_position_embeddings or 4096
        kwargs.pop("gradient_checkpointing", None)  # published as `[false]`, which reads as true
        super().__post_init__(**kwargs | {"auto_map": dict(AUTO_MAP)})
        self.check()

    @property
    def num_key_value_heads(self) -> int:
        """Follows the head count until it is set, so that a config can be shrunk field by field."""
        return self.__dict__.get("num_key_value_heads") or self.num_attention_heads

    @num_key_value_heads.setter
    def num_key_value_heads(self, count: int | None) -> None:
        self.__dict__["num_key_value_heads"] = count

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @head_dim.setter
    def head_dim(self, size: int | None) -> None:
        if size not in (None, self.head_dim):
            raise ValueError(
                f"head_dim={size} is not supported: it must be hidden_size / num_attention_heads"
                f" = {self.head_dim}."
            )

    def check(self) -> None:
        """Raises if the fields describe a model that this package cannot compute."""
        for name in (*SIZES, "num_key_value_heads"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} must be a positive whole number, not {size!r}.")
        for whole, part in (
            ("hidden_size", "num_attention_heads"),
            ("num_attention_heads", "num_key_value_heads"),
        ):
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(
                    f"{whole} ({getattr(self, whole)}) must divide by"
                    f" {part} ({getattr(self, part)})."
                )
        if self.position_embedding_type not in ("rotary", "alibi"):
            raise ValueError(
                'position_embedding_type must be "rotary" or "alibi",'
                f" not {self.position_embedding_type!r}."
            )
        if self.position_embedding_type == "rotary" and self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even head size, not {self.head_dim}.")
        if self.hidden_act != "silu":
            raise ValueError(f'hidden_act={self.hidden_act!r} is not supported, only "silu".')
        for feature in ("rope_scaling", "attention_bias", "mlp_bias", "attention_dropout"):
            if value := getattr(self, feature, None):
                raise ValueError(f"{feature}={value!r} is not supported by Baichuan.")
        if any("M1" in name for name in self.architectures or ()):
            raise ValueError(another_architecture(self.architectures))

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if not fields:
            raise OSError(f"{pretrained_model_name_or_path} has no config.json.")
        model_type = fields.get("model_type", cls.model_type)
        if model_type not in (cls.model_type, "llama"):
            raise ValueError(another_architecture(model_type))
        return (fields_from_llama(fields) if model_type == "llama" else fields), kwargs

    @classmethod
    def _dict_from_json_file(cls, json_file: str | os.PathLike) -> dict[str, Any]:
        return cls._decode_special_floats(read_json(json_file))


def another_architecture(name: object) -> str:
    return (
        f"{name!r} is another architecture. This package runs Baichuan and Baichuan2"
        " (7B and 13B), and Llama checkpoints."
    )


def fields_from_llama(llama: dict[str, Any]) -> dict[str, Any]:
    """Translates a Llama config. Features that Baichuan lacks stay in, for `check` to name."""
    from transformers import LlamaConfig

    fields = LlamaConfig(**llama).to_diff_dict()
    rope = fields.pop("rope_parameters")
    theta = rope.pop("rope_theta")
    if rope != {"rope_type": "default"}:
        raise ValueError(f"rope_scaling={rope!r} is not supported by Baichuan.")
    return fields | {
        "model_type": BaichuanConfig.model_type,
        "architectures": ["BaichuanForCausalLM"],
        "position_embedding_type": "rotary",
        "normalize_head": False,
        "rope_theta": theta,
    }
