"""Our loop for greedy search and sampling: the stock loop's results, from replayed steps."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from .cache import GROWTH_STEP, BaichuanCache
from .replay import start_steps
from .sampling import best, draw
from .speculation import Drafter

PROMPT_CHUNK = 512
MAX_DRAFT_TOKENS = 7


def prefill(
    model: Any,
    input_ids: Tensor,
    mask: Tensor | None,
    positions: Tensor,
    cache: BaichuanCache,
    chunk: int = PROMPT_CHUNK,
) -> Tensor:
    """Feeds the tokens that the cache lacks, a chunk at a time. Returns the last one's logits."""
    starts = range(cache.get_seq_length(), input_ids.shape[1], chunk)
    for start in starts:
        stop = start + chunk
        seen = None if mask is None else mask[:, :stop]
        inputs = (input_ids[:, start:stop], seen, positions[:, start:stop], cache)
        if start != starts[-1]:
            model.model(*inputs)
    return model(*inputs, logits_to_keep=1, return_dict=True).logits


class Choices:
    """Turns logits into the next token, calling the user's objects just as the stock loop does."""

    def __init__(
        self,
        input_ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: Any,
    ) -> None:
        self.ids, self.processors, self.criteria = input_ids, processors, criteria
        self.choose, self.streamer = draw if config.do_sample else best, streamer
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.padding = config._pad_token_tensor if has_eos else None
        self.finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self.is_over = False
        wanted = config.return_dict_in_generate
        self.scores: Any = () if wanted and config.output_scores else None
        self.logits: Any = () if wanted and config.output_logits else None

    def add(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return self.accept(self.choose(scores.float().cpu()).to(self.ids.device))

    def accept(self, tokens: Tensor) -> Tensor:
        if self.padding is not None:
            tokens = torch.where(self.finished, self.padding, tokens)
        self.ids = torch.cat((self.ids, tokens[:, None]), dim=-1)
        self.finished = self.finished | self.criteria(self.ids, self.scores)
        self.is_over = bool(self.finished.all())
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())
        return tokens


def decode(
    model: Any,
    choices: Choices,
    config: GenerationConfig,
    mask: Tensor | None,
    positions: Tensor,
    cache: BaichuanCache,
    run_steps: Callable[..., None],
) -> Tensor | GenerateDecoderOnlyOutput:
    """Reads the prompt, then leaves the tokens after the first to `run_steps`."""
    batch, length = choices.ids.shape
    cache.expect(min(config.max_length, length + GROWTH_STEP) + MAX_DRAFT_TOKENS + 1)
    chunk = config.prefill_chunk_size or PROMPT_CHUNK
    choices.add(prefill(model, choices.ids, mask, positions, cache, chunk)[:, -1])
    if not choices.is_over:
        run_steps(model, choices, config, mask, positions[:, -1:].expand(batch, 1) + 1, cache)
    if choices.streamer is not None:
        choices.streamer.end()
    if not config.return_dict_in_generate:
        return choices.ids
    return GenerateDecoderOnlyOutput(choices.ids, choices.scores, choices.logits, None, None, cache)


def run_replays(
    model: Any,
    choices: Choices,
    config: Any,
    mask: Tensor | None,
    position: Tensor,
    cache: BaichuanCache,
) -> None:
    guesses = getattr(config, "max_draft_tokens", MAX_DRAFT_TOKENS) if len(position) == 1 else 0
    if type(guesses) is not int or guesses < 0:
        raise ValueError(f"max_draft_tokens must be a whole number from 0 up, not {guesses!r}.")
    step = start_steps(model, cache, mask, position, width=guesses + 1)
    drafter = Drafter(choices.ids[0].tolist()) if step.width > 1 else None
    try:
        while not choices.is_over:
            if drafter is None:
                logits = step(choices.ids[:, -1:])
                step.keep(1)
                choices.add(logits[:, 0])
            else:
                room = config.max_length - choices.ids.shape[1] - 1
                speculate(step, choices, drafter, min(guesses, room))
    finally:
        step.finish()


def speculate(step: Any, choices: Choices, drafter: Drafter, limit: int) -> None:
    """One pass over the last token and a draft.

    Every token is chosen as if there were no draft. Where it equals the guess, the next token's
    logits happen to be at hand already.
    """
    draft = drafter.draft(limit)
    started = time.perf_counter()
    logits = step(torch.tensor([[drafter.text[-1], *draft]]))
    drafter.seconds[len(draft)].append(time.perf_counter() - started)
    for index, guess in enumerate([*draft, None]):
        step.keep(1)
        token = int(choices.add(logits[:, index]))
        drafter.observe(token)
        if token != guess or choices.is_over:
            break
    if rejected := draft[index:]:
        drafter.recycle(drafter.text[-9:-1], rejected, best(logits[0, index + 1 :]).tolist())
