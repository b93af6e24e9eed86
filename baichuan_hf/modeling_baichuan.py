"""Baichuan and Baichuan2, 7B and 13B: a pre-norm decoder with no biases.

The families differ in two ways. The 7B models rotate queries and keys by their position, where the
13B models subtract a penalty for distance from the scores (ALiBi). And the second generation scales
each row of its head to unit length.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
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

from .attention import Scope, attention, describe, eager_attention
from .cache import BaichuanCache
from .checkpoint import CheckpointMixin
from .compat import CACHE_NAME, take_cache, update_cache
from .configuration_baichuan import BaichuanConfig
from .fast_path import fast_path
from .generation_baichuan import BaichuanGenerationMixin
from .head import NormHead, NormHeadMixin
from .loss import loss_and_logits
from .ops import gated_silu, rms_norm, rotate
from .parallel import own_share
from .quantization import quantize_model

OWN_BACKENDS = ("sdpa", "eager")


def rotary_angles(config: BaichuanConfig, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Pair i of a head's d numbers turns by position / theta^(2i/d)."""
    pairs = torch.arange(0, config.head_dim, 2, device=position_ids.device, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (pairs / config.head_dim)
    angles = position_ids[:, None, :, None] * frequencies
    return angles.cos(), angles.sin()


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two of heads; the rest fall in its gaps."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, power + 1, device=device, dtype=torch.float32)
    return 2 ** (-8 / power * torch.cat((steps, steps[: heads - power] - 0.5)))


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
        # One matrix holds the rows of Q, then K, then V.
        packed_heads = config.num_attention_heads + 2 * config.num_key_value_heads
        self.W_pack = nn.Linear(config.hidden_size, packed_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self, hidden_states: Tensor, scope: Scope, past: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        heads = self.W_pack(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        shared = heads.shape[1] // (self.num_key_value_groups + 2)
        query, key, value = heads.split([shared * self.num_key_value_groups, shared, shared], dim=1)

        if scope.rotation is not None:
            query, key = rotate(query, *scope.rotation), rotate(key, *scope.rotation)
        else:
            scope = scope._replace(slopes=own_share(scope.slopes, self.W_pack))
        if past is not None:
            key, value = update_cache(past, key, value, self.layer_idx, kwargs)

        backend = self.config._attn_implementation
        if backend not in OWN_BACKENDS:
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(backend, None)
            scaling = self.head_dim**-0.5
            output, weights = attend(self, query, key, value, scope.mask, scaling=scaling, **kwargs)
        elif backend == "eager" or kwargs.get("output_attentions"):
            output, weights = eager_attention(query, key, value, scope)
        else:
            output, weights = attention(query, key, value, scope), None
        return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1)), weights


class BaichuanDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        super().__init__()
        self.self_attn = BaichuanAttention(config, layer_idx)
        self.mlp = BaichuanMLP(config)
        self.input_layernorm = BaichuanRMSNorm(config)
        self.post_attention_layernorm = BaichuanRMSNorm(config)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        with fast_path(hidden_states, outputs=hidden_states.shape[-1]):
            attended, _ = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
            hidden_states = hidden_states + attended
            return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class BaichuanPreTrainedModel(CheckpointMixin, PreTrainedModel):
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

    def quantize(self, bits: int) -> Self:
        """Rounds the weights to 8 or 4 bits, in place."""
        quantize_model(self, bits)
        return self

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NormHead):
            init.normal_(module.weight, std=self.config.initializer_range)
        elif not hasattr(module, "blocks"):  # a quantized weight is only ever loaded
            super()._init_weights(module)

    def _check_and_adjust_attn_implementation(self, name: str | None, *args: Any, **kw: Any) -> str:
        check_backend(self.config, name)
        return super()._check_and_adjust_attn_implementation(name, *args, **kw)


def check_backend(config: BaichuanConfig, name: str | None) -> None:
    if config.position_embedding_type == "alibi" and name not in (None, *OWN_BACKENDS):
        raise ValueError(
            f'Specified `attn_implementation="{name}"` is not supported, as it would drop this'
            " model's ALiBi positions. Use sdpa or eager."
        )


class BaichuanModel(BaichuanPreTrainedModel):
    """The decoder: a hidden state for each token. `cache` is another name for `past_key_values`."""

    def __init__(self, config: BaichuanConfig) -> None:
        config.check()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(
            BaichuanDecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = BaichuanRMSNorm(config)
        self.gradient_checkpointing = False
        self.post_init()
        if config.num_key_value_heads != config.num_attention_heads:  # `W_pack` has no equal thirds
            self._tp_plan: dict = {k: v for k, v in self._tp_plan.items() if "self_attn" not in k}

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
        hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        past = take_cache(past_key_values, cache, kwargs)
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if past is not None and recomputes:
            raise ValueError("Gradient checkpointing would write to the cache twice.")
        if past is None and use_cache and not recomputes:
            past = BaichuanCache(config=self.config)

        scope = self.scope(hidden_states, attention_mask, position_ids, past)
        if self.config._attn_implementation not in OWN_BACKENDS:
            kwargs["position_ids"] = position_ids  # flash attention reads packing from them
        kwargs.setdefault("output_attentions", self.config.output_attentions)
        return BaseModelOutputWithPast(self.run_layers(hidden_states, scope, past, **kwargs), past)

    def run_layers(self, hidden: Tensor, scope: Scope, past: Cache | None, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, scope=scope, past=past, **kwargs)
        return self.norm(hidden)

    def scope(
        self, hidden: Tensor, mask: Tensor | None, position_ids: Tensor | None, past: Cache | None
    ) -> Scope:
        """Works out, once for all layers, where the tokens are and what they may see."""
        backend, tokens = self.config._attn_implementation, hidden.shape[1]
        check_backend(self.config, backend)
        # Continuous batching's paged cache has no length: its mask says which keys are whose.
        past = past if hasattr(past, "get_seq_length") else None
        # Adding zero copies the counter of a static cache, which the first layer will advance.
        offset = 0 if past is None else past.get_seq_length() + 0
        if position_ids is None:
            position_ids = torch.arange(tokens, device=hidden.device)[None] + offset

        scope = self.encode_positions(position_ids)
        if backend in OWN_BACKENDS:
            key_count = tokens if past is None else past.get_mask_sizes(tokens, 0)[0]
            return describe(scope, mask, position_ids, offset, key_count)
        # Transformers looks for packed examples only where there is no cache.
        past = past if past is not None and (past.is_compileable or offset) else None
        mask = create_causal_mask(self.config, hidden, mask, past, position_ids)
        return scope._replace(mask=mask)

    def encode_positions(self, position_ids: Tensor) -> Scope:
        if self.config.position_embedding_type == "alibi":
            return Scope(slopes=alibi_slopes(self.config.num_attention_heads, position_ids.device))
        return Scope(rotation=rotary_angles(self.config, position_ids))


class BaichuanForCausalLM(NormHeadMixin, BaichuanPreTrainedModel, BaichuanGenerationMixin):
    """The decoder with a head that scores every token of the vocabulary."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        self.model = BaichuanModel(config)
        sizes = (config.hidden_size, config.vocab_size)
        self.lm_head = NormHead(*sizes) if config.normalize_head else nn.Linear(*sizes, bias=False)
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
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`labels` are unshifted, with -100 where no loss is wanted, as for any causal model."""
        decoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=cache,
            **kwargs | {"return_dict": True},
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        hidden_states = decoded.last_hidden_state[:, kept]
        with fast_path(hidden_states):
            if labels is None:
                loss, logits = None, self.lm_head(hidden_states)
            else:
                loss, logits = loss_and_logits(self, hidden_states, labels, **kwargs)
        return CausalLMOutputWithPast(
            loss, logits, decoded.get(CACHE_NAME), decoded.hidden_states, decoded.attentions
        )


class BaichuanForSequenceClassification(BaichuanPreTrainedModel):
    """The decoder with a head that scores each sequence by its last token, padding aside."""

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = BaichuanModel(config)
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
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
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
