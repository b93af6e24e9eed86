"""Tensor parallelism for `W_pack`: each device takes the same heads from Q, from K and from V."""

from typing import Any

from torch import Tensor, nn
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, PackedColwiseParallel


class PackedQKV(PackedColwiseParallel):
    def install_forward(self, module: Any, mesh: Any, **kwargs: Any) -> Any:
        module.share = (mesh.get_local_rank(), mesh.size())
        return super().install_forward(module, mesh, **kwargs)


def own_share(by_head: Any, w_pack: nn.Module) -> Tensor:
    """The entries for the heads that this device computes."""
    share = vars(getattr(w_pack, "base_layer", w_pack)).get("share")
    return by_head if share is None else by_head.chunk(share[1])[share[0]]


ALL_PARALLEL_STYLES.register("packed_qkv", PackedQKV(split_factor=3))
