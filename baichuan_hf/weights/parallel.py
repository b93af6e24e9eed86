"""Tensor parallelism for `W_pack`: each device takes the same heads from Q, from K and from V."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, PackedColwiseParallel

from ..model.attention import AttentionMetadata


class PackedQKV(PackedColwiseParallel):
    def install_forward(self, module: nn.Module, mesh: DeviceMesh, **kwargs: object) -> nn.Module:
        vars(module)["share"] = (mesh.get_local_rank(), mesh.size())
        return super().install_forward(module, mesh, **kwargs)


def with_own_slopes(metadata: AttentionMetadata, w_pack: nn.Module) -> AttentionMetadata:
    """Keeps the ALiBi slopes of the heads that this device computes."""
    share = vars(getattr(w_pack, "base_layer", w_pack)).get("share")
    if share is None or metadata.slopes is None:
        return metadata
    return metadata._replace(slopes=metadata.slopes.chunk(share[1])[share[0]])


ALL_PARALLEL_STYLES.register("packed_qkv", PackedQKV(split_factor=3))
