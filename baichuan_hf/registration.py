"""The public names. Importing this makes Transformers and PEFT choose them over a folder's code."""

from types import ModuleType

import wrapt
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)

from .generation.cache import BaichuanCache
from .generation.chat_cache import ChatCache
from .internals.transformers_api import register_tokenizer_name
from .model.quantized import BaichuanQuantizationConfig, register_quantizer
from .model.tokenizer import BaichuanTokenizer
from .modeling_baichuan import (
    BaiChuanForCausalLM,
    BaichuanForCausalLM,
    BaichuanForSequenceClassification,
    BaiChuanModel,
    BaichuanModel,
    BaichuanPreTrainedModel,
)
from .weights.config import BaiChuanConfig, BaichuanConfig

BaiChuanTokenizer = BaichuanTokenizer

__all__ = [
    "BaiChuanConfig",
    "BaiChuanForCausalLM",
    "BaiChuanModel",
    "BaiChuanTokenizer",
    "BaichuanCache",
    "BaichuanConfig",
    "BaichuanForCausalLM",
    "BaichuanForSequenceClassification",
    "BaichuanModel",
    "BaichuanPreTrainedModel",
    "BaichuanQuantizationConfig",
    "BaichuanTokenizer",
    "ChatCache",
]


class TokenizerKey(PreTrainedConfig):
    """A tokenizer wins over a folder's own only if it is registered under another config."""


def set_default_lora_targets(peft: ModuleType) -> None:
    """`W_pack` is the publisher's own choice."""
    targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets.setdefault(BaichuanConfig.model_type, ["W_pack"])


AutoConfig.register(BaichuanConfig.model_type, BaichuanConfig, exist_ok=True)
for auto, model in (
    (AutoModel, BaichuanModel),
    (AutoModel, BaiChuanModel),
    (AutoModelForCausalLM, BaichuanForCausalLM),
    (AutoModelForCausalLM, BaiChuanForCausalLM),
    (AutoModelForSequenceClassification, BaichuanForSequenceClassification),
):
    auto.register(model.config_class, model, exist_ok=True)
AutoTokenizer.register(TokenizerKey, BaichuanTokenizer, exist_ok=True)
register_tokenizer_name("BaiChuanTokenizer", BaichuanTokenizer)
register_quantizer()
# PEFT is slow to import, so this waits until someone else does.
wrapt.register_post_import_hook(set_default_lora_targets, "peft")
