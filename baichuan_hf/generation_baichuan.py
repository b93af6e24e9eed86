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
from .decoding import Choices, decode, run_replays
from .fast_path import is_gpu_path, is_open_to
from .graph import can_trace, run_graph
from .prompts import Message
from .replay import MAX_BATCH, can_replay, is_self_contained
from .sampling import shortlisted

REPLAYED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", CACHE_NAME}
REPLAYED_INPUTS |= {"tokenizer"}  # it is for stop strings, but `generate` hands it on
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
        made: Any = model_kwargs.get(CACHE_NAME)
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
        if not (synced_gpus or generation_config.is_assistant) and self._is_usual(
            input_ids, inputs
        ):
            choices = Choices(*steering, streamer)
            state = (inputs.get("attention_mask"), inputs["position_ids"], inputs[CACHE_NAME])
            if (
                is_gpu_path(input_ids)
                and can_trace(choices)
                and is_self_contained(self, input_ids.device)
            ):
                return decode(self, choices, generation_config, *state, run_graph)
            if can_replay(self, len(input_ids)):
                return decode(self, choices, generation_config, *state, run_replays)
        return super()._sample(*steering, synced_gpus, streamer, **model_kwargs)

    def _is_usual(self: Any, input_ids: Tensor, inputs: dict[str, Any]) -> bool:
        """Whether the call asks for nothing that only the stock loop does."""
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
        )
