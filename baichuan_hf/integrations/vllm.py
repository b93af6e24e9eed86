"""The entry point that vLLM calls at its start. The model's code is imported only if it is used."""

from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from ..weights.loading import has_own_quantization

ARCHITECTURES = ("BaichuanForCausalLM", "BaiChuanForCausalLM")


class ConfigChecks(VerifyAndUpdateConfig):
    """Refuses what vLLM would fail on or compute wrongly, before it starts any worker."""

    @staticmethod
    def verify_and_update_model_config(model: ModelConfig) -> None:
        config = model.hf_config
        if has_own_quantization(config, model.model, model.revision):
            raise ValueError(
                f"vLLM cannot read the quantized weights of {model.model}. Give it the unquantized"
                " model, with its own --quantization if need be, or use `baichuan-hf serve`."
            )
        if config.rope["rope_type"] == "dynamic":
            raise ValueError(
                "vLLM's dynamic rope_scaling does not follow the sequence's length, so its logits"
                " would differ. Use YaRN, or `baichuan-hf serve`."
            )
        if config.normalize_head and config.tie_word_embeddings:
            raise ValueError(
                "vLLM cannot run a head that is both tied and normalised. Untie it with"
                " `baichuan-hf convert MODEL OUT`."
            )
        if config.position_embedding_type == "alibi":
            model.disable_cascade_attn = True  # it has no ALiBi

    @staticmethod
    def verify_and_update_config(settings: VllmConfig) -> None:
        parallel = settings.parallel_config
        splits = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size)
        if splits > 1 and settings.model_config.hf_config.position_embedding_type == "alibi":
            raise ValueError(
                "Context parallelism would change ALiBi's distances. Use tensor or pipeline"
                " parallelism."
            )


def register() -> None:
    """Importing the package has registered the config and the tokenizer already."""
    for name in ARCHITECTURES:
        ModelRegistry.register_model(name, f"{__package__}.vllm_model:BaichuanForCausalLM")
        MODELS_CONFIG_MAP[name] = ConfigChecks
