"""From logits to the next token, with the processors that Transformers builds for the settings."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..internals.transformers_api import SampleCall

BLOCK = 64


class Shortlisted(LogitsProcessor):
    """Runs stock warpers, top-k among them, on only the blocks of scores that top-k could keep.

    The k highest scores, and all ties with the last, lie in blocks whose highest score is at least
    that of the k-th best block. So the result is the stock one.
    """

    def __init__(self, warpers: list[LogitsProcessor], top_k: int) -> None:
        self.warpers, self.top_k = warpers, top_k

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        batch, vocabulary = scores.shape
        blocks = F.pad(scores, (0, -vocabulary % BLOCK), value=-torch.inf).view(batch, -1, BLOCK)
        tops = blocks.amax(-1)
        bar = tops.topk(min(self.top_k, tops.shape[1])).values[:, -1:]
        count = int((~(tops < bar)).sum(-1).max())
        chosen = tops.topk(count).indices.sort().values[..., None].expand(-1, -1, BLOCK)
        shortlist = blocks.gather(1, chosen).flatten(1)
        for warper in self.warpers:
            shortlist = warper(input_ids, shortlist)
        blocks.fill_(-torch.inf).scatter_(1, chosen, shortlist.view(batch, -1, BLOCK))
        return blocks.flatten(1)[:, :vocabulary]


def shortlisted(processors: LogitsProcessorList) -> LogitsProcessorList:
    """Groups top-k with the temperature before it and the top-p after it."""
    kinds = [type(processor) for processor in processors]
    if TopKLogitsWarper not in kinds:
        return processors
    index = kinds.index(TopKLogitsWarper)
    start = index - (kinds[index - 1 : index] == [TemperatureLogitsWarper])
    stop = index + 1 + (kinds[index + 1 : index + 2] == [TopPLogitsWarper])
    warpers = processors[start:stop]
    if any(getattr(warper, "filter_value", -torch.inf) != -torch.inf for warper in warpers):
        return processors
    group = Shortlisted(warpers, processors[index].top_k)
    return LogitsProcessorList([*processors[:start], group, *processors[stop:]])


def draw(scores: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """One token for each row. On a CPU, it inverts the cumulative distribution of what is left."""
    if not scores.is_cpu:
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]
    candidates = torch.from_numpy((scores.numpy() != -torch.inf).any(0).nonzero()[0])
    cumulative = scores.index_select(1, candidates).softmax(-1).cumsum(-1)
    total = cumulative[:, -1:]
    if not len(candidates) or total.isnan().any():
        raise RuntimeError(
            "Cannot sample: the scores hold NaN or infinity, or exclude every token."
        )
    share = 1 - torch.rand(total.shape, generator=generator, dtype=total.dtype)
    return candidates[torch.searchsorted(cumulative, share * total)[:, 0]]


def best(scores: Tensor) -> Tensor:
    """NumPy's argmax is many times faster than torch's on a CPU."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


class TokenSampler:
    """Chooses each row's next token, calling the user's objects just as the stock loop does."""

    def __init__(self, call: SampleCall, seed: int | None = None) -> None:
        self.ids, self.criteria, self.streamer = call.ids, call.criteria, call.streamer
        self.processors = shortlisted(call.processors) if call.ids.is_cpu else call.processors
        self.samples, self.generator = bool(call.settings.do_sample), None
        if seed is not None:
            self.generator = torch.Generator(call.ids.device).manual_seed(seed % 2**63)
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
        self.padding = call.padding if has_eos and len(call.ids) > 1 else None
        self.finished = torch.zeros(len(call.ids), dtype=torch.bool, device=call.ids.device)
        self.is_over = False
        wanted = call.settings.return_dict_in_generate
        self.scores: tuple | None = () if wanted and call.settings.output_scores else None
        self.logits: tuple | None = () if wanted and call.settings.output_logits else None

    def add(self, logits: Tensor) -> Tensor:
        """Takes `[rows, vocabulary]` logits. Returns the tokens, which also join `ids`."""
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        tokens = draw(scores.float(), self.generator) if self.samples else best(scores.float())
        if self.padding is not None:
            tokens = torch.where(self.finished, self.padding, tokens)
        self.ids = torch.cat((self.ids, tokens[:, None]), dim=-1)
        self.finished = self.finished | self.criteria(self.ids, self.scores)
        self.is_over = bool(self.finished.all())
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())
        return tokens
