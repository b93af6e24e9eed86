"""Baichuan and Baichuan2 for Transformers. Importing this registers them with the Auto classes."""

from .cache import BaichuanCache
from .configuration_baichuan import BaichuanConfig
from .modeling_baichuan import (
    BaichuanForCausalLM,
    BaichuanForSequenceClassification,
    BaichuanModel,
    BaichuanPreTrainedModel,
)
from .quantization import BaichuanQuantizationConfig
from .registration import BaiChuanTokenizer, register
from .tokenization_baichuan import BaichuanTokenizer

# Baichuan-7B spells its classes with a capital C.
BaiChuanConfig = BaichuanConfig
BaiChuanModel = BaichuanModel
BaiChuanForCausalLM = BaichuanForCausalLM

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
]

register()
