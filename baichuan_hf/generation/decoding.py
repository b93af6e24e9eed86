"""The loop behind `generate()` and `chat`: the stock loop's results, from faster steps."""

from collections.abc import Callable, Generator

import torch
import wrapt
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..internals.transformers_api import SampleCall, has_stock_loop_hooks
from ..model.cache import CACHE_NAME
from ..model.modeling import BaichuanForCausalLM
from .batch import BatchMemory
from .cache import GROWTH_STEP, BaichuanCache, GrowingLayer
from .sampler import TokenSampler
from .snapshot import is_self_contained
from .speculation import Drafter, draft_limit
from .steps import Step

MOST_ROWS = 256
# `tokenizer` is for stop strings, but `generate` hands it on.
USUAL_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"}


def is_usual(model: BaichuanForCausalLM, call: SampleCall) -> bool:
    """Whether the call asks for nothing that only the stock loop does."""
    inputs, (_, length) = call.inputs, call.ids.shape
    cache, positions = inputs.get(CACHE_NAME), inputs.get("position_ids")
    mask = inputs.get("attention_mask", torch.ones_like(call.ids)).bool()
    return (
        inputs.keys() <= USUAL_INPUTS | {CACHE_NAME}
        and inputs.get("use_cache", False)
        and not (call.is_synced or call.settings.is_assistant)
        and not (call.settings.prefill_chunk_size and model.config.stable_length < length)
        and type(cache) is BaichuanCache
        and 0 < len(cache) == model.config.num_hidden_layers
        and all(type(layer) is GrowingLayer for layer in cache.layers)
        and cache.get_seq_length() < length
        and (not cache.get_seq_length() or len(cache[0][0]) == len(call.ids))
        and positions is not None
        and positions.shape[-1] == length
        and mask.shape == call.ids.shape
        and bool(mask[:, -1].all())
        and not ((positions.diff() <= 0) & mask[:, 1:] & mask[:, :-1]).any()  # packed examples
        and has_stock_loop_hooks(model)
        and is_self_contained(model)
    )


def has_only_stock_callbacks(call: SampleCall) -> bool:
    callbacks = (*call.processors, *call.criteria, *([call.streamer] if call.streamer else []))
    return all(
        type(each).__module__.startswith("transformers.")
        and not any(map(callable, vars(each).values()))
        for each in callbacks
    )


def memory_for(model: BaichuanForCausalLM, call: SampleCall, width: int) -> tuple[BatchMemory, int]:
    """The call's memory, and the most rows of a pass, if a step has up to `width` tokens a row."""
    (batch, length), settings, cache = call.ids.shape, call.settings, call.inputs[CACHE_NAME]
    cache.expect(min(settings.max_length, length + GROWTH_STEP) + width)
    mask = call.inputs.get("attention_mask", torch.ones_like(call.ids))
    memory = BatchMemory(model, cache, mask, settings.prefill_chunk_size)
    chunk = min(length - memory.length, settings.prefill_chunk_size or length)
    return memory, min(batch * max(chunk, width), MOST_ROWS)


class SteppedModel(wrapt.ObjectProxy):
    """The model as Transformers' beam search sees it. Calling it takes a step of the engine."""

    def __init__(self, model: BaichuanForCausalLM, call: SampleCall) -> None:
        super().__init__(model)
        self._self_call = call  # wrapt keeps such names for the proxy
        self._self_step: Step | None = None

    def __call__(
        self, input_ids: Tensor, position_ids: Tensor, **inputs: object
    ) -> CausalLMOutputWithPast:
        if self._self_step is None:  # the prompt has been read by now
            self._self_memory, most_rows = memory_for(self.__wrapped__, self._self_call, width=1)
            self._self_step = Step(self.__wrapped__, self._self_memory, most_rows)
        step, memory = self._self_step, self._self_memory
        positions = position_ids.expand_as(input_ids).tolist()
        logits = step(memory.feeds(input_ids.tolist(), positions, outputs=1))
        memory.keep(1, step.was_replayed)
        return CausalLMOutputWithPast(None, logits[:, None], memory.cache)


class Decoding:
    """One `generate()` call. Iterating over it yields the next token of each row, as it comes."""

    def __init__(
        self,
        model: BaichuanForCausalLM,
        call: SampleCall,
        step_class: Callable[[BaichuanForCausalLM, BatchMemory, int], Step] = Step,
    ) -> None:
        self.call, self.sampler, self.cache = call, TokenSampler(call), call.inputs[CACHE_NAME]
        self.most_guesses = draft_limit(call.settings) if len(call.ids) == 1 else 0
        self.memory, most_rows = memory_for(model, call, self.most_guesses + 1)
        self.step = step_class(model, self.memory, most_rows)

    @torch.no_grad()
    def __iter__(self) -> Generator[Tensor, None, None]:
        sampler, memory, step = self.sampler, self.memory, self.step
        ids = self.call.ids[:, memory.length :]
        positions = self.call.inputs["position_ids"][:, memory.length :].expand_as(ids).tolist()
        logits = step(memory.feeds(ids.tolist(), positions, outputs=1))
        memory.keep(ids.shape[1], step.was_replayed)
        yield sampler.add(logits)

        lags = [memory.length - row[-1] - 1 for row in positions]
        speculates = self.most_guesses and not sampler.is_over
        drafter = Drafter(sampler.ids[0].tolist()) if speculates else None
        while not sampler.is_over:
            room = min(self.most_guesses, self.call.settings.max_length - sampler.ids.shape[1] - 1)
            memory.reserve(memory.length + 1 + max(room, 0))
            draft = drafter.draft(room if step.can_speculate() else 0) if drafter else []
            tokens = [[token, *draft] for token in sampler.ids[:, -1].tolist()]
            places = [[memory.length - lag + i for i in range(1 + len(draft))] for lag in lags]
            logits = step(memory.feeds(tokens, places, outputs=1 + len(draft)))
            for row in drafter.verified(logits, sampler, step.is_current) if drafter else [logits]:
                memory.keep(1, step.was_replayed)
                yield sampler.add(row)
        step.finish()

    def result(self) -> Tensor | GenerateDecoderOnlyOutput:
        """Runs to the end, and returns what `generate()` does."""
        self.step.is_alone = has_only_stock_callbacks(self.call)
        for _ in self:
            pass
        sampler = self.sampler
        if sampler.streamer is not None:
            sampler.streamer.end()
        if not self.call.settings.return_dict_in_generate:
            return sampler.ids
        return GenerateDecoderOnlyOutput(
            sampler.ids, sampler.scores, sampler.logits, None, None, self.cache
        )
