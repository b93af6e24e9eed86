"""Makes Transformers and PEFT choose this package over the code that a published folder carries."""

from typing import Any

import wrapt
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.models.auto.tokenization_auto import REGISTERED_TOKENIZER_CLASSES

from .configuration_baichuan import BaichuanConfig
from .modeling_baichuan import BaichuanForCausalLM, BaichuanForSequenceClassification, BaichuanModel
from .tokenization_baichuan import BaichuanTokenizer

BaiChuanTokenizer = BaichuanTokenizer


class TokenizerKey(PreTrainedConfig):
    """A tokenizer wins over a folder's own only if it is registered under another config."""


def register() -> None:
    AutoConfig.register(BaichuanConfig.model_type, BaichuanConfig, exist_ok=True)
    for auto, model in (
        (AutoModel, BaichuanModel),
        (AutoModelForCausalLM, BaichuanForCausalLM),
        (AutoModelForSequenceClassification, BaichuanForSequenceClassification),
    ):
        auto.register(BaichuanConfig, model, exist_ok=True)
    AutoTokenizer.register(TokenizerKey, BaichuanTokenizer, exist_ok=True)
    REGISTERED_TOKENIZER_CLASSES["BaiChuanTokenizer"] = BaichuanTokenizer
    # PEFT is slow to import, so this waits until someone else does.
    wrapt.register_post_import_hook(set_default_lora_targets, "peft")


def set_default_lora_targets(peft: Any) -> None:
    """`W_pack` is the publisher's own choice."""
    targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets.setdefault(BaichuanConfig.model_type, ["W_pack"])
