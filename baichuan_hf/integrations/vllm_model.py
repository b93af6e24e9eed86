"""vLLM's Llama, with what is Baichuan's: `W_pack`, ALiBi and the normalised head."""

import functools
from collections.abc import Iterable

from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from ..model.attention import alibi_slopes
from ..weights.to_llama import with_unit_rows

# Others, FlashInfer among them, accept the slopes and never use them.
BACKENDS_WITH_ALIBI = (
    "FLASH_ATTN",
    "TRITON_ATTN",
    "ROCM_ATTN",
    "ROCM_AITER_FA",
    "ROCM_AITER_UNIFIED_ATTN",
    "CPU_ATTN",
)
# `W_pack` holds Q, K and V in the order of vLLM's own packed matrix.
PACKED_NAME = WeightsMapper(orig_to_new_substr={".W_pack": ".qkv_proj"})


class AlibiAttention(LlamaAttention):
    attn: Attention

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        if (backend := self.attn.attn_backend.get_name()) not in BACKENDS_WITH_ALIBI:
            raise ValueError(
                f"vLLM's {backend} attention is not known to apply this model's ALiBi positions."
                " Start it with --attention-backend TRITON_ATTN or FLASH_ATTN."
            )
        slopes = alibi_slopes(self.total_num_heads, "cpu").split(self.num_heads)
        # Llama's attention takes no slopes, so this one takes its place and its name.
        name = self.attn.layer_name
        del get_current_vllm_config().compilation_config.static_forward_context[name]
        self.attn = Attention(
            self.num_heads,
            self.head_dim,
            self.scaling,
            self.num_kv_heads,
            alibi_slopes=slopes[get_tensor_model_parallel_rank()].tolist(),
            cache_config=options["cache_config"],
            quant_config=options["quant_config"],
            prefix=name,
        )

    def _init_rotary_emb(self, *args: object, **kwargs: object) -> None:
        self.rotary_emb = lambda positions, query, key: (query, key)


class BaichuanForCausalLM(LlamaForCausalLM):
    hf_to_vllm_mapper = LlamaForCausalLM.hf_to_vllm_mapper | PACKED_NAME
    packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping | {"qkv_proj": ["qkv_proj"]}
    # Without the head here, vLLM refuses LoRA on it, which it would add after the normalisation.
    embedding_modules = {"embed_tokens": "input_embeddings"}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        is_alibi = vllm_config.model_config.hf_config.position_embedding_type == "alibi"
        attention = AlibiAttention if is_alibi else LlamaAttention
        layer = functools.partial(LlamaDecoderLayer, attn_layer_type=attention)
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=layer)
        self.dtype = vllm_config.model_config.dtype

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def folded(name: str, weight: Tensor) -> tuple[str, Tensor]:
            is_normalized = name == "lm_head.weight" and self.config.normalize_head
            return name, with_unit_rows(weight, self.dtype) if is_normalized else weight

        return super().load_weights(folded(*pair) for pair in PACKED_NAME.apply(weights))
