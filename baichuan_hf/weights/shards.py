"""Weights as they lie in the files, under the published names, without reading more than needed."""

import dataclasses
import functools
import os
import pickle
import zipfile
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from ..model.files import check_downloaded
from .nf4 import Nf4Matrix, QuantState

BYTES_PER_READ = 1 << 26


@dataclasses.dataclass
class LazyWeight:
    """A tensor that is read when Transformers' loader indexes it, as a safetensors slice is."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    nf4: Nf4Matrix | None = None
    """The codes that `read` decodes, if the file has such."""

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: slice | tuple | object) -> Tensor:
        return self.read()[index]  # type: ignore[index]


Weight: TypeAlias = Tensor | LazyWeight


def open_shard(path: str, mmap: bool, names: Sequence[str] = ()) -> dict:
    """At least `names`, or all of a file's entries. Mapped pages go when the last tensor does."""
    check_downloaded(path)
    try:
        if path.endswith(".safetensors"):
            return open_safetensors(path, mmap, names)
        with open(path, "rb") as file:
            is_zip = file.read(2) == b"PK"  # torch wrote plain pickles until 2020, and on request
        if is_zip:
            zipfile.ZipFile(path).close()
        with torch.serialization.safe_globals([(QuantState, "bitsandbytes.functional.QuantState")]):
            entries = torch.load(path, "cpu", weights_only=True, mmap=mmap and is_zip)
        return {name: x.data if isinstance(x, Tensor) else x for name, x in entries.items()}
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise OSError(f"{path} is truncated or damaged. Download it again.") from None
        raise ValueError(f"{path} holds more than weights, and could run code if opened.") from None
    except (SafetensorError, zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise OSError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def open_safetensors(path: str, mmap: bool, names: Sequence[str]) -> dict[str, Weight]:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt", backend="pread") as file:
            return file.get_tensor(name)

    with safe_open(path, "pt", backend="mmap" if mmap else "pread") as file:
        if mmap:
            return {name: file.get_tensor(name) for name in names or file.keys()}
        parts = {name: file.get_slice(name) for name in names or file.keys()}
        return {
            name: LazyWeight(
                torch.Size(part.get_shape()),
                str_to_torch_dtype[part.get_dtype()],
                functools.partial(read, name),
            )
            for name, part in parts.items()
        }


class Part(NamedTuple):
    """A tensor of a file. A mapped one has no `weight`: it is mapped again when it is read."""

    file: str
    name: str
    shape: torch.Size
    weight: Weight | None

    def read(self) -> Tensor:
        if self.weight is not None:
            return self.weight[...]
        return open_shard(self.file, True, [self.name])[self.name]

    def copy_to(self, target: Tensor) -> None:
        if self.weight is not None:
            target.copy_(self.read())
            return
        # Each piece maps its file anew, so the old form of the weights never stays beside the new.
        step = max(1, BYTES_PER_READ // target[0].nbytes)
        for start in range(0, len(target), step):
            target[start : start + step] = self.read()[start : start + step]


def stacked(parts: Sequence[Part], dtype: torch.dtype) -> LazyWeight:
    shape = torch.Size((sum(part.shape[0] for part in parts), *parts[0].shape[1:]))

    def read() -> Tensor:
        out = torch.empty(shape, dtype=dtype, device="cpu")
        for part, target in zip(parts, out.split([part.shape[0] for part in parts]), strict=True):
            part.copy_to(target)
        return out

    return LazyWeight(shape, dtype, read)


def read_weights(
    files: Sequence[str], dtype: torch.dtype, one_at_a_time: bool, mmap: bool = True
) -> dict[str, Weight]:
    """A state dict for Transformers' loader, with Llama's q, k and v packed into `W_pack`."""
    found = {name: (file, x) for file in files for name, x in open_shard(file, mmap).items()}
    is_mapped = {file: mmap and (zipfile.is_zipfile(file) or ".bin" not in file) for file in files}

    def take(name: str) -> tuple[str, Tensor]:
        if name not in found:
            raise ValueError(f"{name} is missing from {os.path.dirname(files[0])}.")
        return found.pop(name)

    def part(name: str, has_codes: bool = False) -> Part:
        file, weight = take(name)
        if not (has_codes or weight.is_floating_point()):
            raise ValueError(f"{name} holds {weight.dtype}, but the config names no quantization.")
        return Part(file, name, weight.shape, None if is_mapped[file] else weight)

    weights: dict[str, Weight] = {}
    for name in list(found):
        if name.endswith(".q_proj.weight"):
            parts = [part(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            weights[name.replace("q_proj", "W_pack")] = stacked(parts, dtype)
        elif name.endswith(".weight.quant_state"):
            stem = name.removesuffix(".quant_state")
            nf4 = Nf4Matrix.of(part(f"{stem}.data", has_codes=True).read, take(name)[1])
            weights[stem] = LazyWeight(nf4.shape, dtype, functools.partial(nf4.decoded, dtype), nf4)
    for name, (_, x) in list(found.items()):
        if not isinstance(x, (Tensor, LazyWeight)):
            raise ValueError(f"{name} in {os.path.dirname(files[0])} is not a tensor.")
        is_matrix = name.endswith(".weight") and len(x.shape) == 2
        is_strided = isinstance(x, Tensor) and not x.is_contiguous()
        is_converted = is_matrix and (one_at_a_time or is_strided or x.dtype != dtype)
        weights[name] = stacked([part(name)], dtype) if is_converted else x
    return weights
