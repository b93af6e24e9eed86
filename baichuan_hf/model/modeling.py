"""Baichuan and Baichuan2, 7B and 13B: a pre-norm decoder with no biases.

The families differ in two ways. The 7B models rotate queries and keys by their position, where the
13B models subtract a penalty for distance from the scores (ALiBi). And the second generation scales
each row of its head to unit length.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import can_return_tuple
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .attention import (
    AttentionMetadata,
    attention,
    build_metadata,
    eager_attention,
    encode_positions,
)
from .cache import CACHE_NAME, BaichuanCache, take_cache, update_cache
from .chat import ChatMixin, check_ids
from .config import BaichuanConfig
from .files import ModelSavingMixin
from .head import EffectiveHead, NormHead, cross_entropy_and_top
from .ops import gated_silu, rms_norm, rotate
from .quantized import register_quantizer

OWN_BACKENDS = ("sdpa", "eager")


class BaichuanRMSNorm(nn.Module):
    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps)


class BaichuanMLP(nn.Module):
    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated_silu(self.gate_proj(x), self.up_proj(x)))


class BaichuanAttention(nn.Module):
    is_causal = True

    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        queries = config.num_attention_heads * self.head_dim
        keys = config.num_key_value_heads * self.head_dim
        # One matrix holds the rows of Q, then K, then V.
        self.W_pack = nn.Linear(config.hidden_size, queries + 2 * keys, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)

    def forward(
        self,
        hidden_states: Tensor,
        metadata: AttentionMetadata,
        past: Cache | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        heads = self.W_pack(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        shared = heads.shape[1] // (self.num_key_value_groups + 2)
        query, key, value = heads.split([shared * self.num_key_value_groups, shared, shared], dim=1)
        if metadata.rotation is not None:
            query, key = rotate(query, *metadata.rotation), rotate(key, *metadata.rotation)
        if past is not None:
            key, value = update_cache(past, key, value, self.layer_idx, kwargs)

        backend, weights = self.config._attn_implementation, None
        if metadata.attend is not None:
            output = metadata.attend(self.layer_idx, query, key, value)
        elif backend not in OWN_BACKENDS:
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(backend, None)
            kwargs["scaling"] = self.head_dim**-0.5
            output, weights = attend(self, query, key, value, metadata.mask, **kwargs)
        elif backend == "eager" or kwargs.get("output_attentions"):
            output, weights = eager_attention(query, key, value, metadata)
        else:
            output = attention(query, key, value, metadata)
        return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1)), weights


class BaichuanDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        super().__init__()
        self.self_attn = BaichuanAttention(config, layer_idx)
        self.mlp = BaichuanMLP(config)
        self.input_layernorm = BaichuanRMSNorm(config)
        self.post_attention_layernorm = BaichuanRMSNorm(config)

    def forward(self, hidden: Tensor, metadata: AttentionMetadata, **kwargs: object) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), metadata, **kwargs)[0]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class BaichuanPreTrainedModel(ModelSavingMixin, PreTrainedModel):
    config: BaichuanConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["BaichuanDecoderLayer"]
    _skip_keys_device_placement = ["past", "past_key_values", "cache"]
    _keys_to_ignore_on_load_unexpected = [r"rotary_emb\.inv_freq"]
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": BaichuanDecoderLayer, "attentions": BaichuanAttention}

    def __init__(self, config: BaichuanConfig) -> None:
        config.check()
        check_backend(config, config._attn_implementation)
        super().__init__(config)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> PreTrainedModel:
        register_quantizer()  # another folder's copy of this code may have registered its own
        return super().from_pretrained(*args, **kwargs)

    def get_correct_attn_implementation(self, name: str | None, *args: bool, **kw: bool) -> str:
        check_backend(self.config, name)
        return super().get_correct_attn_implementation(name, *args, **kw)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NormHead):
            init.normal_(module.weight, std=self.config.initializer_range)
        elif not hasattr(module, "blocks"):  # a quantized weight is only ever loaded
            super()._init_weights(module)


def check_backend(config: BaichuanConfig, name: str | None) -> None:
    if config.position_embedding_type == "alibi" and name not in (None, *OWN_BACKENDS):
        raise ValueError(
            f'Specified `attn_implementation="{name}"` is not supported, as it would drop this'
            " model's ALiBi positions. Use sdpa or eager."
        )


class BaichuanModel(BaichuanPreTrainedModel):
    """The decoder, which gives a hidden state for each token."""

    layer_class = BaichuanDecoderLayer
    cache_class = BaichuanCache

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(
            self.layer_class(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = BaichuanRMSNorm(config)
        self.gradient_checkpointing = False
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | AttentionMetadata | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: object,
    ) -> BaseModelOutputWithPast:
        """Runs the layers.

        Args:
            input_ids: `[batch, tokens]`. Pass either these or `inputs_embeds`.
            attention_mask: `[batch, cached + new tokens]` with 0 at padding, or a 4D mask.
            position_ids: `[batch, tokens]`. Where they start again, a packed example begins.
            past_key_values: The keys and values of earlier tokens. `cache` is another name for it.
            use_cache: Whether to start a cache if none is given.
        """
        hidden = inputs_embeds if input_ids is None else self.embed(input_ids)
        if hidden is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")

        past = take_cache(past_key_values, cache, kwargs)
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if past is not None and recomputes:
            raise ValueError("Gradient checkpointing would write to the cache twice.")
        if past is None and use_cache and not recomputes:
            past = self.cache_class(config=self.config)

        if not isinstance(attention_mask, AttentionMetadata):
            attention_mask = self.attention_metadata(hidden, attention_mask, position_ids, past)
        if self.config._attn_implementation not in OWN_BACKENDS:
            kwargs["position_ids"] = position_ids  # flash attention reads packing from them
        kwargs.setdefault("output_attentions", self.config.output_attentions)
        hidden = self.run_layers(hidden, attention_mask, past=past, **kwargs)
        return BaseModelOutputWithPast(hidden, past)

    def embed(self, ids: Tensor) -> Tensor:
        try:
            return self.embed_tokens(ids)
        except IndexError:
            check_ids([int(ids.max())], self.config.vocab_size)
            raise

    def run_layers(self, hidden: Tensor, metadata: AttentionMetadata, **kwargs: object) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, metadata=metadata, **kwargs)
        return self.norm(hidden)

    def attention_metadata(
        self, hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None, past: Cache | None
    ) -> AttentionMetadata:
        """Works out, once for all layers, where the tokens are and what they may see."""
        backend, tokens = self.config._attn_implementation, hidden.shape[1]
        check_backend(self.config, backend)
        # Continuous batching's paged cache has no length: its mask says which keys are whose.
        past = past if hasattr(past, "get_seq_length") else None
        # Adding zero copies the counter of a static cache, which the first layer will advance.
        offset = 0 if past is None else past.get_seq_length() + 0
        if position_ids is None:
            position_ids = torch.arange(tokens, device=hidden.device)[None] + offset

        metadata = encode_positions(self.config, position_ids)
        if backend in OWN_BACKENDS:
            key_count = tokens if past is None else past.get_mask_sizes(tokens, 0)[0]
            return build_metadata(metadata, mask, position_ids, offset, key_count)
        # Transformers looks for packed examples only where there is no cache.
        past = past if past is not None and (past.is_compileable or offset) else None
        mask = create_causal_mask(self.config, hidden, mask, past, position_ids)
        return metadata._replace(mask=mask)


class BaichuanForCausalLM(ChatMixin, BaichuanPreTrainedModel, GenerationMixin):
    """The decoder with a head that scores every token of the vocabulary."""

    decoder_class = BaichuanModel
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        self.model = self.decoder_class(config)
        sizes = (config.hidden_size, config.vocab_size)
        self.lm_head = NormHead(*sizes) if config.normalize_head else nn.Linear(*sizes, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | AttentionMetadata | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: object,
    ) -> CausalLMOutputWithPast:
        """Takes the arguments of `BaichuanModel.forward`, and two more.

        Args:
            labels: Unshifted, with -100 where no loss is wanted, as for any causal model.
            logits_to_keep: How many of the last positions get logits (0 is all), or their indices.
        """
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds)
        decoded = self.model(
            *inputs, use_cache=use_cache, cache=cache, **kwargs | {"return_dict": True}
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        hidden = decoded.last_hidden_state[:, kept]
        if labels is None:
            loss, logits = None, self.compute_logits(hidden)
        else:
            loss, logits = self.compute_loss(hidden, labels, kwargs)
        return CausalLMOutputWithPast(
            loss, logits, decoded.get(CACHE_NAME), decoded.hidden_states, decoded.attentions
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def compute_loss(self, hidden: Tensor, labels: Tensor, options: dict) -> tuple[Tensor, Tensor]:
        """Cross-entropy plus `z_loss_weight` times the squared top logit, and the logits."""
        if hasattr(self, "_loss_function"):  # the user's own
            logits, size = self.compute_logits(hidden), self.config.vocab_size
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=size, **options)
            return loss, logits
        ignored = options.get("ignore_index", -100)
        if (targets := options.get("shift_labels")) is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        if targets.shape != hidden.shape[:-1]:
            raise ValueError(f"labels are {list(labels.shape)}, for {list(hidden.shape[:-1])} ids.")
        logits, losses, top = self.loss_terms(hidden, targets.flatten(), ignored)
        total = losses.sum()
        if self.config.z_loss_weight:
            total = total + self.config.z_loss_weight * top.square().sum()
        if (count := options.get("num_items_in_batch")) is None:
            count = (targets != ignored).sum()
        return total / torch.as_tensor(count).to(total.device).clamp_min(1), logits

    def loss_terms(self, hidden: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, ...]:
        """The logits, and the cross-entropy and top logit of each labelled position."""
        logits = self.compute_logits(hidden)
        targets = targets.to(logits.device)
        return logits, *cross_entropy_and_top(logits.flatten(0, -2), targets, ignored)

    def create_masks_for_generate(self, attention_mask: Tensor | None, **kw: Cache) -> object:
        """Keeps a static cache's mask 2D, which ALiBi needs, but gives it a fixed length."""
        if attention_mask is None:
            return None
        spare = kw[CACHE_NAME].get_max_length() - attention_mask.shape[-1]
        return F.pad(attention_mask, (0, max(spare, 0)))

    def get_output_embeddings(self) -> nn.Module:
        return getattr(self.lm_head, "effective", self.lm_head)

    def set_output_embeddings(self, head: nn.Linear | NormHead | EffectiveHead) -> None:
        self.lm_head = head.head if isinstance(head, EffectiveHead) else head
        if self.config.normalize_head and isinstance(head, nn.Linear):
            self.lm_head = NormHead(head.in_features, head.out_features, "meta")
            self.lm_head.weight = head.get_parameter("weight")

    def resize_token_embeddings(self, *args: object, **kwargs: object) -> nn.Embedding:
        """Gives the stock code a plain head, whose result `set_output_embeddings` wraps again."""
        if hasattr(self.get_input_embeddings(), "blocks"):
            raise ValueError("Resize the vocabulary before quantizing.")
        if isinstance(head := self.lm_head, NormHead):
            self.lm_head = nn.Linear(head.in_features, head.out_features, False, "meta")
            self.lm_head.weight = head.weight
        try:
            return super().resize_token_embeddings(*args, **kwargs)
        finally:
            self.set_output_embeddings(self.lm_head)


class BaichuanForSequenceClassification(BaichuanPreTrainedModel):
    """The decoder with a head that scores each sequence by its last token, padding aside."""

    decoder_class = BaichuanModel

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.decoder_class(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: object,
    ) -> SequenceClassifierOutputWithPast:
        """Takes the arguments of `BaichuanModel.forward`, and `labels`, one for each sequence."""
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds)
        decoded = self.model(
            *inputs, use_cache=use_cache, cache=cache, **kwargs | {"return_dict": True}
        )
        scores = self.score(decoded.last_hidden_state)

        batch, tokens, _ = scores.shape
        places = torch.arange(tokens, device=scores.device).expand(batch, -1)
        if attention_mask is not None and attention_mask.ndim == 2:
            places = places * attention_mask[:, -tokens:].to(places)
        elif input_ids is not None and self.config.pad_token_id is not None:
            places = places * (input_ids != self.config.pad_token_id).to(places)
        logits = scores[torch.arange(batch, device=scores.device), places.argmax(-1)]

        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss, logits, decoded.get(CACHE_NAME), decoded.hidden_states, decoded.attentions
        )
