"""The language-model loss, on labelled positions only and a tile of the vocabulary at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.fsdp import is_fsdp_managed_module

from .blocks import QuantizedMatrix
from .deferred import deferred_logits
from .fast_path import is_untouched
from .head import NormHead
from .jit import is_enabled
from .ops import row_norms, unit_rows
from .products import tiles, working_dtype

POSITIONS_PER_TILE = 2048
POSITIONS_PER_SOFTMAX = 256


def loss_and_logits(
    model: Any,
    hidden: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Cross-entropy plus `z_loss_weight` times the squared top logit, over labelled positions."""
    head, config = model.lm_head, model.config
    if hasattr(model, "_loss_function"):  # the user's own
        logits = head(hidden)
        options = {"num_items_in_batch": num_items_in_batch, "shift_labels": shift_labels, **kwargs}
        loss = model.loss_function(
            logits=logits, labels=labels, vocab_size=config.vocab_size, **options
        )
        return loss, logits

    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shift_labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels are {list(labels.shape)}, for {list(hidden.shape[:-1])} tokens.")
    targets = shift_labels.to(hidden.device).flatten()
    is_labelled = targets != ignore_index

    if can_tile(model, hidden):
        normalize = isinstance(head, NormHead)
        logits = deferred_logits(hidden, head.weight, normalize)
        labelled = hidden.flatten(0, -2)[is_labelled]
        surprise, top = TiledLoss.apply(labelled, head.weight, targets[is_labelled], normalize)
    else:
        logits = head(hidden)
        surprise, top = plain_terms(logits.flatten(0, -2), targets.to(logits.device), ignore_index)

    total = surprise.sum()
    if config.z_loss_weight:
        total = total + config.z_loss_weight * top.square().sum()
    count = is_labelled.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    return total / count.to(total.device).clamp_min(1), logits


def can_tile(model: Any, hidden: Tensor) -> bool:
    """Tiling reads the head's weight itself, so the head must be whole, here and unwrapped.

    Without gradients the caller is evaluating, and wants the logits anyway.
    """
    head = model.lm_head
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and is_enabled()
        and not torch._C._are_functorch_transforms_active()
        and isinstance(head, (nn.Linear, NormHead))
        and all(map(is_untouched, head.modules()))
        and head.bias is None
        and type(head.weight) in (nn.Parameter, QuantizedMatrix)
        and head.weight.device == hidden.device
        and not hidden.is_meta
        and not hasattr(head.weight, "ds_id")
        and not is_fsdp_managed_module(model)
    )


def plain_terms(logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each position's cross-entropy and top logit; zero where it has no label."""
    step = len(logits) if logits.requires_grad else POSITIONS_PER_SOFTMAX
    surprise = [
        F.cross_entropy(part.float(), wanted, ignore_index=ignore_index, reduction="none")
        for part, wanted in zip(logits.split(step), targets.split(step), strict=True)
    ]
    return torch.cat(surprise), logits.max(-1).values.float() * (targets != ignore_index)


def chunks(count: int) -> list[slice]:
    return [slice(i, i + POSITIONS_PER_TILE) for i in range(0, count, POSITIONS_PER_TILE)]


def hits(ids: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """For each id: its column within `rows` (any, if it lies outside), and whether it is inside."""
    column = (ids - rows.start).clamp(0, rows.stop - rows.start - 1)
    return column[:, None], (column + rows.start == ids)[:, None]


class TiledLoss(torch.autograd.Function):
    """`plain_terms` of the head's logits, in one sweep over the head.

    The gradient of a position's cross-entropy is the softmax-weighted mean of the head's rows, less
    the target's row. The sweep gathers that mean as flash attention gathers values, so the backward
    pass needs no logits unless the head itself is trained.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, normalize: bool
    ) -> tuple[Tensor, Tensor]:
        if ((targets < 0) | (targets >= len(weight))).any():
            raise IndexError(f"A label lies outside the vocabulary of {len(weight)} tokens.")
        x = hidden.to(working_dtype(hidden))
        top = torch.full((len(x), 1), -torch.inf, dtype=torch.float32, device=x.device)
        top_ids = torch.zeros_like(top, dtype=torch.long)
        # The target stays out of the sums, or its share would drown the others' near certainty.
        target_logit, mass = torch.zeros_like(top), torch.zeros_like(top)
        others = torch.zeros_like(x, dtype=torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            for rows, tile in tiles(weight, x.dtype):
                scale = 1 / row_norms(tile).float() if normalize else None
                for part in chunks(len(x)):
                    logits = scaled((x[part] @ tile.T).float(), scale)
                    column, inside = hits(targets[part], rows)
                    target_logit[part] += torch.where(inside, logits.gather(1, column), 0)
                    highest, index = logits.max(-1, keepdim=True)
                    top_ids[part] = torch.where(
                        highest > top[part], index + rows.start, top_ids[part]
                    )
                    highest = torch.maximum(highest, top[part])
                    decay, top[part] = (top[part] - highest).exp(), highest
                    weights = logits.sub_(highest).exp_()
                    weights.scatter_(1, column, weights.gather(1, column) * ~inside)
                    mass[part] = mass[part] * decay + weights.sum(-1, keepdim=True)
                    if ctx.needs_input_grad[0]:
                        others[part].mul_(decay).add_(scaled(weights, scale).to(x.dtype) @ tile)
        total = mass + (target_logit - top).exp()
        log_total = top + total.log()
        ctx.normalize, ctx.dtype = normalize, x.dtype
        ctx.set_materialize_grads(False)
        kept = (targets, top_ids[:, 0], log_total, mass / total, others.div_(total))
        ctx.save_for_backward(hidden, weight, *kept)
        return (log_total - target_logit)[:, 0], top[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_top: Tensor | None) -> tuple[Any, ...]:
        hidden, weight, targets, top_ids, log_total, doubt, others = ctx.saved_tensors
        grad = torch.zeros_like(doubt) if grad is None else grad[:, None]
        # Besides the softmax, the gradient reaches single rows: the target's and the top logit's.
        singles = [(targets, -grad * doubt)]
        singles += [] if grad_top is None else [(top_ids, grad_top[:, None])]
        grad_hidden = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_hidden = grad * others
            for ids, share in singles:
                picked = weight[ids].float()
                grad_hidden += share * (unit_rows(picked) if ctx.normalize else picked)
        if not ctx.needs_input_grad[1]:
            return grad_hidden, None, None, None

        x, grad_weight = hidden.to(ctx.dtype), torch.empty_like(weight)
        with torch.autocast(x.device.type, enabled=False):
            for rows, tile in tiles(weight, x.dtype):
                scale = 1 / row_norms(tile).float() if ctx.normalize else None
                grad_tile = torch.zeros_like(tile, dtype=torch.float32)
                for part in chunks(len(x)):
                    logits = scaled((x[part] @ tile.T).float(), scale)
                    shares = logits.sub_(log_total[part]).exp_().mul_(grad[part])
                    column, inside = hits(targets[part], rows)
                    shares.scatter_(1, column, shares.gather(1, column) * ~inside)
                    for ids, share in singles:
                        column, inside = hits(ids[part], rows)
                        shares.scatter_add_(1, column, share[part] * inside)
                    grad_tile += shares.to(x.dtype).T @ x[part]
                if scale is not None:  # a row's length has no effect, so no gradient lies along it
                    unit = tile * scale[:, None]
                    grad_tile -= unit * (unit * grad_tile).sum(-1, keepdim=True)
                    grad_tile *= scale[:, None]
                grad_weight[rows] = grad_tile
        return grad_hidden, grad_weight, None, None


def scaled(columns: Tensor, scale: Tensor | None) -> Tensor:
    return columns if scale is None else columns.mul_(scale)
