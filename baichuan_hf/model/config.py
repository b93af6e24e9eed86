"""One configuration for the four published families."""

import math

from transformers import PreTrainedConfig

from .files import AUTO_MAP, SavesItsOwnCode

SECOND_GENERATION_VOCAB_SIZE = 125_696
POSITIONS_BY_PUBLISHED_WIDTH = {(4096, 32): "rotary", (5120, 40): "alibi"}
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")


class BaichuanConfig(SavesItsOwnCode, PreTrainedConfig):
    """The defaults describe Baichuan2-7B. Fields that Llama has too mean what they mean there.

    Args:
        position_embedding_type: `"rotary"` (the 7B models) or `"alibi"` (the 13B models).
        normalize_head: Whether the head's rows are scaled to unit length (Baichuan2).
        max_position_embeddings: The context that `chat` fills, also called `model_max_length`.
            The model itself has no length limit.
        rope_parameters: The base and scaling of rotary positions, also called `rope_scaling`.
        z_loss_weight: The weight of the mean squared top logit in the loss. The default is 0.

    Published configs have neither of the first two fields. They are inferred once, and saved.
    """

    model_type = "baichuan"
    attribute_map = {"model_max_length": "max_position_embeddings"}
    keys_to_ignore_at_inference = ["past_key_values", "cache"]

    vocab_size: int = SECOND_GENERATION_VOCAB_SIZE
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    position_embedding_type: str | None = None
    normalize_head: bool | None = None
    max_position_embeddings: int | None = None
    rope_parameters: dict | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    z_loss_weight: float | None = None
    tie_word_embeddings: bool = False
    use_cache: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: object) -> None:
        if self.position_embedding_type is None:
            # Tools add `max_position_embeddings` to 13B configs, so the width decides first.
            is_13b = "model_max_length" in kwargs and self.max_position_embeddings is None
            self.position_embedding_type = POSITIONS_BY_PUBLISHED_WIDTH.get(
                (self.hidden_size, self.num_attention_heads), "alibi" if is_13b else "rotary"
            )
        if self.normalize_head is None:
            # Only Baichuan2's code writes `z_loss_weight`, which outlives a pruned vocabulary.
            self.normalize_head = "BaiChuan" not in str(self.architectures) and (
                self.vocab_size >= SECOND_GENERATION_VOCAB_SIZE or self.z_loss_weight is not None
            )
        self.z_loss_weight = self.z_loss_weight or 0.0
        length = kwargs.pop("model_max_length", None) or self.max_position_embeddings
        self.model_max_length: int = length or 4096  # type: ignore[assignment]
        self.__dict__.setdefault("rope_theta", kwargs.pop("rope_theta", 10_000.0))
        kwargs.pop("gradient_checkpointing", None)  # published as `[false]`, which reads as true
        super().__post_init__(**kwargs | {"auto_map": dict(AUTO_MAP)})
        self.check()

    def __setattr__(self, name: str, value: object) -> None:
        """Keeps the rotary base the same in its two places, whichever of them is set."""
        super().__setattr__(name, value)
        if name == "rope_theta" and self.rope_parameters:
            self.rope_parameters["rope_theta"] = value
        elif name == "rope_parameters" and isinstance(value, dict) and value.get("rope_theta"):
            self.__dict__["rope_theta"] = value["rope_theta"]

    @property
    def num_key_value_heads(self) -> int:
        """Follows the head count until it is set, so that a config can be shrunk field by field."""
        return self.__dict__.get("num_key_value_heads") or self.num_attention_heads

    @num_key_value_heads.setter
    def num_key_value_heads(self, count: int | None) -> None:
        self.__dict__["num_key_value_heads"] = count

    @property
    def head_dim(self) -> int:
        """Follows the hidden size and the head count until it is set to something else."""
        return self.__dict__.get("head_dim") or self.hidden_size // self.num_attention_heads

    @head_dim.setter
    def head_dim(self, size: int | None) -> None:
        self.__dict__.pop("head_dim", None)
        if size and size * self.num_attention_heads != self.hidden_size:
            self.__dict__["head_dim"] = size

    @property
    def rope(self) -> dict:
        """`rope_parameters`, with every default filled in."""
        self.standardize_rope_params()
        return self.rope_parameters or {}

    @property
    def stable_length(self) -> float:
        """Up to this length, a token's keys do not depend on how long the sequence is."""
        is_dynamic = self.rope["rope_type"] == "dynamic"
        return self.model_max_length if is_dynamic else math.inf

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may take together."""
        stretch = self.rope["factor"] if self.stable_length < math.inf else 1
        return self.__dict__.get("context_length") or int(self.model_max_length * stretch)

    @context_length.setter
    def context_length(self, length: int) -> None:
        # Dynamic scaling starts at `max_position_embeddings`, which therefore must not move.
        name = "context_length" if self.stable_length < math.inf else "max_position_embeddings"
        self.__dict__[name] = length

    def check(self) -> None:
        """Raises a `ValueError` if the fields describe a model that cannot be computed."""
        for name in (*SIZES, "num_key_value_heads"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} must be a positive whole number, not {size!r}.")
        pairs = [("num_attention_heads", "num_key_value_heads")]
        pairs += [] if "head_dim" in self.__dict__ else [("hidden_size", "num_attention_heads")]
        for whole, part in pairs:
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(
                    f"{whole} ({getattr(self, whole)}) must divide by"
                    f" {part} ({getattr(self, part)})."
                )
        if self.hidden_act != "silu":
            raise ValueError(f'hidden_act={self.hidden_act!r} is not supported, only "silu".')
        for feature in ("attention_bias", "mlp_bias", "attention_dropout"):
            if value := getattr(self, feature, None):
                raise ValueError(f"{feature}={value!r} is not supported by Baichuan.")
        if any("M1" in name for name in self.architectures or ()):
            raise ValueError(f"{self.architectures} is another architecture than Baichuan2's.")
        self.check_positions()

    def check_positions(self) -> None:
        kind, rope = self.position_embedding_type, self.rope
        if kind not in ("rotary", "alibi"):
            raise ValueError(f'position_embedding_type must be "rotary" or "alibi", not {kind!r}.')
        if kind == "rotary" and self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even head size, not {self.head_dim}.")
        if kind == "alibi" and rope["rope_type"] != "default":
            raise ValueError(f"rope_scaling={rope!r} is for rotary models, and this one has ALiBi.")
        if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError(
                f"rope_scaling={rope!r} is not supported. The types are {', '.join(ROPE_TYPES)},"
                " each over the whole head."
            )
        try:
            self.validate_rope()
        except KeyError as error:
            raise ValueError(error.args[0]) from None
