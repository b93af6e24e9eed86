"""Sampling that does not sort the whole vocabulary."""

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

BLOCK = 64


class Shortlisted(LogitsProcessor):
    """Runs stock warpers, top-k among them, on only the blocks of scores that top-k could keep.

    The k highest scores, and all ties with the last, lie in blocks whose highest score is at least
    that of the k-th best block. So the result is the stock one.
    """

    def __init__(self, warpers: list[LogitsProcessor], top_k: int) -> None:
        self.warpers, self.top_k = warpers, top_k

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        batch, vocabulary = scores.shape
        blocks = F.pad(scores, (0, -vocabulary % BLOCK), value=-torch.inf).view(batch, -1, BLOCK)
        tops = blocks.amax(-1)
        bar = tops.topk(min(self.top_k, tops.shape[1])).values[:, -1:]
        count = int((~(tops < bar)).sum(-1).max())
        chosen = tops.topk(count).indices.sort().values[..., None].expand(-1, -1, BLOCK)
        shortlist = blocks.gather(1, chosen).flatten(1)
        for warper in self.warpers:
            shortlist = warper(input_ids, shortlist)  # type: ignore[arg-type]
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
    """One token for each row, by the inverse of the cumulative distribution."""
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
    return torch.from_numpy(scores.numpy().argmax(-1))  # many times faster than torch's on a CPU
