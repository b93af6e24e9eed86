"""Quantized matrices: their stored form, the modules that hold them, and their loading.

A matrix is bytes of shape `[rows / 8, columns / block, entry]`, padded with zeros. An entry holds
one block of weights from each of 8 rows: a header for each row, then the codes, four bytes from
each row in turn. So one vector instruction serves eight rows.

8 bits: the header is a float16 scale, and a weight is `scale * code`. This is GGUF's Q8_0.
4 bits: the header's low six bits are a zero point in quarters, and the rest is a float16 scale. A
weight is `scale * (code - zero)`. Of 32 weights, byte i holds i and i + 16, as in GGUF's Q4_1.
NF4: blocks of 64. The header is a float32 scale, and a weight is `scale * NF4_VALUES[code]`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD, NEWEST_FORMAT = "baichuan", 2
GROUP, ZERO_MASK, ROWS_PER_TILE = 8, 63, 1024
Bits = int | str
# For each format: the weights in a block, the header's type, and the bytes of an entry.
FORMATS: dict[Bits, tuple[int, torch.dtype, int]] = {
    8: (32, torch.int16, 272),
    4: (32, torch.int16, 144),
    "nf4": (64, torch.float32, 288),
}
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def stored_shape(shape: tuple[int, ...], bits: Bits) -> tuple[int, int, int]:
    (rows, columns), (block, _, entry) = shape, FORMATS[bits]
    return -(-rows // GROUP), -(-columns // block), entry


class Blocks(NamedTuple):
    """The stored bytes of a matrix, and the matrix's own shape."""

    data: Tensor
    shape: tuple[int, ...]

    @property
    def bits(self) -> Bits:
        return next(bits for bits, (*_, entry) in FORMATS.items() if entry == self.data.shape[-1])

    def separate(self, groups: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The headers, `[rows, blocks]`, and the codes' bytes, `[rows, blocks, bytes]`."""
        data, header = self.data[groups], FORMATS[self.bits][1]
        headers = data[..., : GROUP * header.itemsize].contiguous().view(header).mT.flatten(0, 1)
        words = data[..., GROUP * header.itemsize :].contiguous().view(torch.int32)
        words = words.unflatten(-1, (-1, GROUP)).permute(0, 3, 1, 2).contiguous()
        return headers, words.view(torch.uint8).flatten(0, 1)

    def __call__(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Those rows in float32, which holds the stored values exactly."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            parts = self.separate(slice(start // GROUP, -(-stop // GROUP)))
            return decode(*parts, self.bits)[start % GROUP :][: stop - start, : self.shape[1]]
        flat = rows.flatten()
        is_checked = flat.is_cpu and not torch.compiler.is_compiling()
        if is_checked and ((flat < 0) | (flat >= self.shape[0])).any():
            raise IndexError(f"A token id lies outside the vocabulary of {self.shape[0]} tokens.")
        own = flat % GROUP + GROUP * torch.arange(len(flat), device=flat.device)
        headers, codes = self.separate(flat // GROUP)
        values = decode(headers[own], codes[own], self.bits)[:, : self.shape[1]]
        return values.reshape(*rows.shape, self.shape[1])


def scale_and_zero(headers: Tensor) -> tuple[Tensor, Tensor]:
    return (headers & ~ZERO_MASK).view(torch.float16).float(), (headers & ZERO_MASK).float() / 4


def decode(headers: Tensor, codes: Tensor, bits: Bits) -> Tensor:
    headers = headers[..., None]
    if bits == 8:
        return codes.view(torch.int8).float().mul_(headers.view(torch.float16)).flatten(1)
    runs = codes.unflatten(-1, (-1, 16))
    codes = torch.cat((runs & 15, runs >> 4), dim=-1).flatten(-2)
    if bits == "nf4":
        return headers.new_tensor(NF4_VALUES)[codes.int()].mul_(headers).flatten(1)
    scale, zero = scale_and_zero(headers)
    return codes.float().sub_(zero).mul_(scale).flatten(1)


def quantized_linear(x: Tensor, blocks: Blocks) -> Tensor:
    """Decodes the matrix a tile at a time, and again for the backward pass."""

    def product(x: Tensor, start: int) -> Tensor:
        return F.linear(x, blocks(slice(start, start + ROWS_PER_TILE)).to(x.dtype))

    starts = range(0, blocks.shape[0], ROWS_PER_TILE)
    if x.requires_grad:
        return torch.cat([checkpoint(product, x, s, use_reentrant=False) for s in starts], dim=-1)
    return torch.cat([product(x, start) for start in starts], dim=-1)


class QuantizedMatrix(Tensor):
    """What other tools see as a quantized module's `weight`: read-only, and decoded when read."""

    blocks: Blocks
    ABOUT = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "requires_grad"}

    @classmethod
    def of(cls, blocks: Blocks, like: Tensor) -> Self:
        matrix = like.new_full((), torch.nan).expand(blocks.shape).as_subclass(cls)
        matrix.blocks = blocks
        return matrix

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in cls.ABOUT or name.startswith("is_"):
            return super().__torch_function__(func, types, args, kwargs)
        if name in ("data", "detach"):
            return args[0]
        if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None:
            return args[0].blocks(args[1]).to(args[0].dtype)
        writes = name in ("__set__", "__setitem__") or name.endswith("_") != name.endswith("__")
        if writes and isinstance(args[0], cls):
            raise RuntimeError(
                "Quantized weights cannot be changed. To merge an adapter, merge it into the"
                " unquantized model, as `baichuan-hf convert ADAPTER OUT --quantize BITS` does."
            )

        def decoded(x: object) -> object:
            if type(x) in (list, tuple):
                return type(x)(map(decoded, x))  # type: ignore[call-arg, call-overload]
            return x.blocks().to(x.dtype) if isinstance(x, cls) else x

        return func(*map(decoded, args), **{k: decoded(v) for k, v in (kwargs or {}).items()})


class Quantized(nn.Module):
    typed: Tensor

    def __init__(self, blocks: Tensor, original: nn.Module) -> None:
        nn.Module.__init__(self)
        like = original.get_parameter("weight")
        self.blocks, self.matrix_shape = nn.Parameter(blocks, False), tuple(like.shape)
        self.out_features, self.in_features = self.matrix_shape
        for name in getattr(original, "__constants__", ()):
            setattr(self, name, getattr(original, name))
        self.register_parameter("bias", None)
        # This buffer is empty. It is here to follow `model.to(dtype)`.
        self.register_buffer("typed", like.new_empty(0), persistent=False)

    @property
    def stored(self) -> Blocks:
        return Blocks(self.blocks, self.matrix_shape)

    @property
    def weight(self) -> Tensor:
        return QuantizedMatrix.of(self.stored, self.typed)

    def extra_repr(self) -> str:
        return f"{list(self.matrix_shape)}, bits={self.stored.bits}"


class QuantizedLinear(Quantized, nn.Linear):  # type: ignore[override]
    product: Callable[[Tensor, Blocks], Tensor] = staticmethod(quantized_linear)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.stored)


class QuantizedEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    def forward(self, ids: Tensor) -> Tensor:
        return self.stored(ids).to(self.typed.dtype)


def matrices(model: nn.Module) -> Iterator[str]:
    """The names of the modules that can be quantized."""
    for name, _ in model.named_modules():
        if name.endswith(("embed_tokens", "W_pack", "_proj", "lm_head")):
            yield name


def install(model: PreTrainedModel, blocks: dict[str, Tensor]) -> None:
    """Replaces the named modules with quantized ones."""
    for name, data in blocks.items():
        old = model.get_submodule(name)
        kind = QuantizedEmbedding if isinstance(old, nn.Embedding) else QuantizedLinear
        model.set_submodule(name, kind(data.to(old.weight.device), old).train(old.training))
    if "lm_head" in blocks:
        model._tied_weights_keys = {"lm_head.blocks": "model.embed_tokens.blocks"}
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        if model.config.tie_word_embeddings:
            model.lm_head.blocks = model.model.embed_tokens.blocks


class BaichuanQuantizationConfig(QuantizationConfigMixin):
    """How a model is quantized.

    Args:
        bits: 8 or 4. The published `-4bits` releases load as `"nf4"`.
        keep_8_bits: The modules of a 4-bit model that keep 8 bits. By default these are the head
            and the outermost layers.
    """

    def __init__(
        self,
        bits: Bits = 8,
        keep_8_bits: list[str] | None = None,
        format_version: int = 1,
        quant_method: str = METHOD,
        **unknown: object,
    ) -> None:
        if format_version not in range(1, NEWEST_FORMAT + 1):
            raise ValueError(
                f"This model is in quantized format {format_version}, and this release of"
                f" baichuan-hf reads formats up to {NEWEST_FORMAT}. Upgrade the package."
            )
        if unknown:
            raise ValueError(f"Unknown quantization settings: {', '.join(unknown)}.")
        if type(bits) not in (int, str) or bits not in FORMATS:
            raise ValueError(f"bits must be 8 or 4, not {bits!r}.")
        self.quant_method, self.format_version = quant_method, 2 if bits == "nf4" else 1
        self.bits, self.keep_8_bits = bits, keep_8_bits

    def plan(self, model: PreTrainedModel) -> dict[str, Bits]:
        """The bits of each matrix. The choice is noted, so that it is saved with the model."""
        config, names = model.config, list(matrices(model))
        if self.bits == "nf4":
            return {name: "nf4" for name in names if "layers." in name}
        if self.keep_8_bits is None:
            layers = config.num_hidden_layers
            sensitive = ["lm_head", *(f"layers.{i}." for i in (0, layers - 1, 1)[: layers // 8])]
            self.keep_8_bits = [
                n for n in names if self.bits == 4 and any(s in n for s in sensitive)
            ]
        # A folder also opens as the bare decoder, whose names are shorter and which has no head.
        kept = {name.removeprefix("model.") for name in self.keep_8_bits}
        if unknown := kept - {name.removeprefix("model.") for name in names} - {"lm_head"}:
            raise ValueError(f"keep_8_bits names {min(unknown)}, which is not a matrix here.")
        if config.normalize_head and config.tie_word_embeddings:
            raise ValueError("A head that is both tied and normalised cannot be quantized.")
        if config.tie_word_embeddings and kept & {"lm_head", "embed_tokens"}:
            kept |= {"lm_head", "embed_tokens"}
        return {name: 8 if name.removeprefix("model.") in kept else self.bits for name in names}


class BaichuanQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *args: object, **kwargs: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        """Gives the model, on the meta device, the modules that its weights will fill."""
        if model.config.model_type != "baichuan":
            raise ValueError("Load the model with BaichuanForCausalLM to quantize it this way.")
        if not (self.pre_quantized or hasattr(model, "quantize")):
            raise ImportError("Quantizing needs the baichuan-hf package.")
        blocks = {}
        for name, bits in self.quantization_config.plan(model).items():
            shape = stored_shape(model.get_submodule(name).weight.shape, bits)
            blocks[name] = torch.empty(shape, dtype=torch.uint8, device="meta")
        install(model, blocks)


def register_quantizer() -> None:
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BaichuanQuantizationConfig
    AUTO_QUANTIZER_MAPPING[METHOD] = BaichuanQuantizer
