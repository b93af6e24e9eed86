"""Where this package steps into `generate()`: its cache, its sampling and its decoding loop."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from .cache import BaichuanCache
from .chat import Reply
from .compat import CACHE_NAME
from .decoding import Choices, decode
from .fast_path import is_open_to
from .prompts import Message
from .replay import MAX_BATCH, can_replay
from .sampling import shortlisted

REPLAYED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", CACHE_NAME}
LOOP_HOOKS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class BaichuanGenerationMixin(GenerationMixin):
    def chat(
        self,
        tokenizer: PreTrainedTokenizerBase,
        messages: list[Message],
        stream: bool = False,
        generation_config: GenerationConfig | None = None,
    ) -> str | Iterator[str]:
        """The answer to `messages`. With `stream`, yields the whole text so far as it grows."""
        reply = Reply(self, tokenizer, messages, generation_config)
        return reply.stream() if stream else reply.whole()

    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: dict, *args: Any, **kw: Any
    ) -> Any:
        is_given = model_kwargs.get(CACHE_NAME) is not None
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kw)
        made = model_kwargs.get(CACHE_NAME)
        if not is_given and type(made) is DynamicCache and not made.offloading:
            model_kwargs[CACHE_NAME] = BaichuanCache(config=self.config)

    def create_masks_for_generate(self, attention_mask: Tensor | None, **kwargs: Any) -> Any:
        """Keeps a static cache's mask 2D, which ALiBi needs, but gives it a fixed length."""
        if attention_mask is None:
            return None
        spare = kwargs[CACHE_NAME].get_max_length() - attention_mask.shape[-1]
        return F.pad(attention_mask, (0, max(spare, 0)))

    def _get_logits_processor(self: Any, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(*args, **kwargs)
        is_open = is_open_to(torch.empty(0, device=kwargs.get("device")))
        return shortlisted(processors) if is_open else processors

    def _sample(
        self: Any,
        input_ids: Any,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        steering = (input_ids, logits_processor, stopping_criteria, generation_config)
        inputs = {name: value for name, value in model_kwargs.items() if value is not None}
        if synced_gpus or generation_config.is_assistant or not self._replays(input_ids, inputs):
            return super()._sample(*steering, synced_gpus, streamer, **model_kwargs)
        mask, positions = inputs.get("attention_mask"), inputs["position_ids"]
        choices = Choices(*steering, streamer)
        return decode(self, choices, generation_config, mask, positions, inputs[CACHE_NAME])

    def _replays(self: Any, input_ids: Tensor, inputs: dict[str, Any]) -> bool:
        """Whether this is the usual call, on a model that nothing else has stepped into."""
        cache, (batch, length) = inputs.get(CACHE_NAME), input_ids.shape
        return (
            inputs.keys() <= REPLAYED_INPUTS
            and inputs.get("use_cache", False)
            and type(cache) is BaichuanCache
            and 0 < len(cache) == self.config.num_hidden_layers
            and cache.get_seq_length() < length
            and batch <= MAX_BATCH
            and "position_ids" in inputs
            and inputs["position_ids"].shape[-1] == length
            and inputs.get("attention_mask", input_ids).shape == input_ids.shape
            and all(
                getattr(getattr(self, name), "__func__", None) is getattr(GenerationMixin, name)
                for name in LOOP_HOOKS
            )
            and can_replay(self)
        )
