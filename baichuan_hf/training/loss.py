"""The language-model loss, on labelled positions only and a tile of the vocabulary at a time."""

import torch
from torch import Tensor, nn
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..kernels.dispatch import is_eager, is_untouched
from ..kernels.tiled import Context, Matrix, rows_of, save, saved, tiles, working_dtype
from ..model.head import NormHead
from ..model.modeling import BaichuanForCausalLM
from ..model.ops import row_norms, unit_rows
from ..model.quantized import QuantizedLinear
from .deferred import DeferredLogits

POSITIONS_PER_TILE = 2048


def can_tile(model: BaichuanForCausalLM, hidden: Tensor) -> bool:
    """Tiling reads the head's weight itself, so the head must be whole, here and unwrapped.

    Without gradients the caller is evaluating, and wants the logits anyway.
    """
    head = model.lm_head
    return (
        torch.is_grad_enabled()
        and is_eager()
        and isinstance(head, (nn.Linear, NormHead))
        and all(map(is_untouched, head.modules()))
        and head.bias is None
        and all(
            type(w) is nn.Parameter and w.device == hidden.device and not hasattr(w, "ds_id")
            for w in head.parameters()
        )
        and next(head.parameters(), None) is not None  # DataParallel's replicas have none
        and not hidden.is_meta
        and not is_fsdp_managed_module(model)
    )


def tiled_loss_terms(
    head: nn.Linear | NormHead, hidden: Tensor, targets: Tensor, ignored: int
) -> tuple[Tensor, ...]:
    """What `BaichuanForCausalLM.loss_terms` gives, with logits that wait until they are read."""
    weight = head.stored if isinstance(head, QuantizedLinear) else head.weight
    targets, normalize = targets.to(hidden.device), isinstance(head, NormHead)
    labelled, targets = hidden.flatten(0, -2)[targets != ignored], targets[targets != ignored]
    terms = TiledLoss.apply(labelled, weight, targets, normalize)
    return DeferredLogits.apply(hidden, weight, normalize), *terms


def chunks(count: int) -> list[slice]:
    return [slice(i, i + POSITIONS_PER_TILE) for i in range(0, count, POSITIONS_PER_TILE)]


def hits(ids: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """For each id: its column within `rows` (any, if it lies outside), and whether it is inside."""
    column = (ids - rows.start).clamp(0, rows.stop - rows.start - 1)
    return column[:, None], (column + rows.start == ids)[:, None]


class TiledLoss(torch.autograd.Function):
    """`cross_entropy_and_top` of the head's logits, in one sweep over the head.

    The gradient of a position's cross-entropy is the softmax-weighted mean of the head's rows, less
    the target's row. The sweep gathers that mean as flash attention gathers values, so the backward
    pass needs no logits unless the head itself is trained.
    """

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, weight: Matrix, targets: Tensor, normalize: bool
    ) -> tuple[Tensor, Tensor]:
        if ((targets < 0) | (targets >= weight.shape[0])).any():
            raise IndexError(f"A label lies outside the vocabulary of {weight.shape[0]} tokens.")
        x = hidden.to(working_dtype(hidden))
        top = torch.full((len(x), 1), -torch.inf, dtype=torch.float32, device=x.device)
        top_ids = torch.zeros_like(top, dtype=torch.long)
        # The sums exclude the target, to avoid cancellation.
        target_logit, mass = torch.zeros_like(top), torch.zeros_like(top)
        weighted_rows = torch.zeros_like(x, dtype=torch.float32)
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
                        weighted_rows[part].mul_(decay).add_(
                            scaled(weights, scale).to(x.dtype) @ tile
                        )
        total = mass + (target_logit - top).exp()
        log_total = top + total.log()
        ctx.normalize, ctx.dtype = normalize, x.dtype
        ctx.set_materialize_grads(False)
        kept = (targets, top_ids[:, 0], log_total, mass / total, weighted_rows.div_(total))
        save(ctx, weight, hidden, *kept)
        return (log_total - target_logit)[:, 0], top[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Context, grad: Tensor | None, grad_top: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        weight, (hidden, targets, top_ids, log_total, one_minus_p_target, weighted_rows) = saved(
            ctx
        )
        grad = torch.zeros_like(one_minus_p_target) if grad is None else grad[:, None]
        # Besides the softmax, the gradient reaches single rows: the target's and the top logit's.
        singles = [(targets, -grad * one_minus_p_target)]
        singles += [] if grad_top is None else [(top_ids, grad_top[:, None])]
        grad_hidden = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_hidden = grad * weighted_rows
            for ids, share in singles:
                picked = rows_of(weight, ids).float()
                grad_hidden += share * (unit_rows(picked) if ctx.normalize else picked)
        if not (ctx.needs_input_grad[1] and isinstance(weight, Tensor)):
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
