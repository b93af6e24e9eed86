"""Weights as they lie in the files, under the published names, without reading more than needed."""

import dataclasses
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .files import check_downloaded

BYTES_PER_READ = 1 << 26


def map_shard(path: str | os.PathLike, names: Sequence[str] = ()) -> dict[str, Any]:
    """Maps at least `names`, or all tensors, into memory. Their pages go when the last one does."""
    check_downloaded(path)
    try:
        if os.fspath(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in names or file.keys()}
        zipfile.ZipFile(path).close()
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds more than weights, and could run code if opened.") from None
    except (SafetensorError, zipfile.BadZipFile, RuntimeError) as error:
        raise OSError(f"{path} is truncated or damaged ({error}). Download it again.") from None


@dataclasses.dataclass
class LazyWeight:
    """A tensor that is read when Transformers' loader indexes it, as a safetensors slice is."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def stacked(parts: Sequence[tuple[str, str, Tensor]], dtype: torch.dtype) -> LazyWeight:
    """Each piece maps its file anew, so the old form of the weights never stays beside the new."""
    places = [(file, name, len(tensor)) for file, name, tensor in parts]
    shape = torch.Size((sum(rows for *_, rows in places), *parts[0][2].shape[1:]))

    def read() -> Tensor:
        out = torch.empty(shape, dtype=dtype, device="cpu")
        step = max(1, BYTES_PER_READ // out[0].nbytes)
        targets = out.split([rows for *_, rows in places])
        for (file, name, rows), target in zip(places, targets, strict=True):
            for start in range(0, rows, step):
                target[start : start + step] = map_shard(file, [name])[name][start : start + step]
        return out

    return LazyWeight(shape, dtype, read)


def from_nf4(packed: Tensor, state: list[Any], dtype: torch.dtype) -> LazyWeight:
    """A weight of the `-4bits` releases: NF4 codes, and the list that bitsandbytes 0.41 keeps."""
    scales, shape, _, block_size, nested, _, table = state

    def read() -> Tensor:
        sizes = scales
        if nested is not None:  # the scales are themselves codes, in blocks of their own
            offset, (outer, codebook, outer_size, *_) = nested
            outer = outer.repeat_interleave(outer_size)[: len(scales)]
            sizes = codebook[scales.int()] * outer + offset
        codes = torch.stack((packed >> 4, packed & 15), dim=-1).flatten()
        blocks = F.pad(codes, (0, -len(codes) % block_size)).view(-1, block_size)
        values = table.float()[blocks.int()].mul_(sizes[:, None])
        return values.flatten()[: math.prod(shape)].view(shape).to(dtype)

    return LazyWeight(torch.Size(shape), dtype, read)


def read_weights(files: Sequence[str], dtype: torch.dtype, one_at_a_time: bool) -> dict[str, Any]:
    """A state dict for Transformers' loader, with Llama's q, k and v packed into `W_pack`."""
    found = {name: (file, name, x) for file in files for name, x in map_shard(file).items()}

    def take(name: str) -> tuple[str, str, Any]:
        if name not in found:
            raise ValueError(f"{name} is missing from {os.path.dirname(files[0])}.")
        return found.pop(name)

    weights: dict[str, Any] = {}
    for name in list(found):
        if name.endswith(".q_proj.weight"):
            parts = [take(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            weights[name.replace("q_proj", "W_pack")] = stacked(parts, dtype)
        elif name.endswith(".weight.quant_state"):
            stem = name.removesuffix(".quant_state")
            weights[stem] = from_nf4(take(f"{stem}.data")[2], take(name)[2], dtype)
    for name, part in found.items():
        tensor = part[2]
        is_matrix = name.endswith(".weight") and tensor.is_floating_point() and tensor.ndim == 2
        is_converted = is_matrix and (one_at_a_time or tensor.dtype != dtype)
        weights[name] = stacked([part], dtype) if is_converted else tensor
    return weights
