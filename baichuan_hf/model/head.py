"""Baichuan2's normalised head, and the loss on a head's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops import normalized_linear, unit_rows

POSITIONS_PER_SOFTMAX = 256


class NormHead(nn.Module):
    """A linear layer whose rows count as unit vectors. `weight` holds them raw, as the files do.

    It is not an `nn.Linear`, so that tools which replace, quantize or merge those leave it alone.
    """

    bias = None

    def __init__(self, in_features: int, out_features: int, device: str | None = None) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device))
        self.effective = EffectiveHead(self)

    def forward(self, hidden_states: Tensor) -> Tensor:
        # FSDP and hooks attach to what `get_output_embeddings` gives, so that module must run.
        return self.effective(hidden_states, self.weight)

    def extra_repr(self) -> str:
        # PEFT prints this when it refuses the module.
        return (
            f"in_features={self.in_features}, out_features={self.out_features}; with PEFT, tune it"
            ' by modules_to_save=["lm_head"] or target_parameters=["lm_head.weight"]'
        )


class EffectiveHead(nn.Module):
    """The head as a plain matrix, for tools (TRL's losses) that multiply by `weight` themselves."""

    head: NormHead
    bias = None

    def __init__(self, head: NormHead) -> None:
        super().__init__()
        vars(self)["head"] = head  # the parent must not become a child
        self.in_features, self.out_features = head.in_features, head.out_features

    @property
    def weight(self) -> Tensor:
        return unit_rows(self.head.weight)

    def forward(self, hidden_states: Tensor, raw: Tensor | None = None) -> Tensor:
        return normalized_linear(hidden_states, self.head.weight if raw is None else raw)

    def requires_grad_(self, requires_grad: bool = True) -> "EffectiveHead":
        self.head.requires_grad_(requires_grad)
        return self

    def __eq__(self, other: object) -> bool:
        """To save a resized head, PEFT looks for the first module that equals this one."""
        return other is self or other is self.head

    __hash__ = nn.Module.__hash__


def cross_entropy_and_top(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Each position's cross-entropy and top logit, or zeros where it has no label."""
    step = len(logits) if logits.requires_grad else POSITIONS_PER_SOFTMAX
    losses = [
        F.cross_entropy(part.float(), wanted, ignore_index=ignored, reduction="none")
        for part, wanted in zip(logits.split(step), targets.split(step), strict=True)
    ]
    return torch.cat(losses), logits.max(-1).values.float() * (targets != ignored)
