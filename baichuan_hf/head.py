"""Baichuan2's normalised head, and what keeps it normalised under tools made for a plain one."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .ops import normalized_linear, unit_rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Model
else:
    Model = object


class NormHead(nn.Module):
    """A linear layer whose rows count as unit vectors. `weight` holds them raw, as the files do.

    It is no `nn.Linear`, so that tools which would replace, quantize or merge into one leave it be.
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

    @property
    def weight(self) -> Tensor:
        return unit_rows(self.head.weight)

    @property
    def in_features(self) -> int:
        return self.head.in_features

    @property
    def out_features(self) -> int:
        return self.head.out_features

    def forward(self, hidden_states: Tensor, raw: Tensor | None = None) -> Tensor:
        return normalized_linear(hidden_states, self.head.weight if raw is None else raw)

    def requires_grad_(self, requires_grad: bool = True) -> "EffectiveHead":
        self.head.requires_grad_(requires_grad)
        return self


class NormHeadMixin(Model):
    lm_head: Any

    def get_output_embeddings(self) -> nn.Module:
        return getattr(self.lm_head, "effective", self.lm_head)

    def set_output_embeddings(self, head: Any) -> None:
        if isinstance(head, EffectiveHead):
            head = head.head
        elif self.config.normalize_head and isinstance(head, nn.Linear):
            head = holding(head.weight, NormHead(head.in_features, head.out_features, "meta"))
        self.lm_head = head

    def _resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Lends the raw rows to the stock code, whose result `set_output_embeddings` takes back."""
        if hasattr(self.get_input_embeddings(), "blocks"):
            raise ValueError("Resize the vocabulary before quantizing.")
        if isinstance(head := self.lm_head, NormHead):
            plain = nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
            self.lm_head = holding(head.weight, plain)
        try:
            return super()._resize_token_embeddings(*args, **kwargs)
        except BaseException:
            self.lm_head = head
            raise


def holding(weight: Tensor, module: nn.Module) -> nn.Module:
    module.weight = weight
    return module
