"""Weights as they lie in the files, under the published names, without reading more than needed."""

import os
import pickle
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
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


class StoredWeight:
    """Tensors in files, stacked by rows and converted when Transformers' loader indexes them.

    Each read maps the file anew, so the old form of the weights never stays beside the new.
    """

    def __init__(self, parts: Sequence[tuple[str, str, Tensor]], dtype: torch.dtype) -> None:
        self.parts = [(file, name, len(tensor)) for file, name, tensor in parts]
        self.shape = torch.Size((sum(rows for *_, rows in self.parts), *parts[0][2].shape[1:]))
        self.dtype = dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype)
        step = max(1, BYTES_PER_READ // out[0].nbytes)
        targets = out.split([rows for *_, rows in self.parts])
        for (file, name, rows), target in zip(self.parts, targets, strict=True):
            for start in range(0, rows, step):
                target[start : start + step] = map_shard(file, [name])[name][start : start + step]
        return out[index]


def read_weights(files: Sequence[str], dtype: torch.dtype, one_at_a_time: bool) -> dict[str, Any]:
    """A state dict for Transformers' loader, with Llama's q, k and v packed into `W_pack`."""
    found = {name: (file, name, x) for file in files for name, x in map_shard(file).items()}
    weights: dict[str, Any] = {}
    for name in [name for name in found if name.endswith(".q_proj.weight")]:
        names = [name.replace("q_proj", f"{part}_proj") for part in "qkv"]
        if missing := [part for part in names if part not in found]:
            raise ValueError(f"{missing[0]} is missing from {os.path.dirname(files[0])}.")
        parts = [found.pop(part) for part in names]
        weights[name.replace("q_proj", "W_pack")] = StoredWeight(parts, dtype)
    for name, part in found.items():
        tensor = part[2]
        is_matrix = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim == 2
        is_converted = (
            is_matrix and name.endswith(".weight") and (one_at_a_time or tensor.dtype != dtype)
        )
        weights[name] = StoredWeight([part], dtype) if is_converted else tensor
    return weights
