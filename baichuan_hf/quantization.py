"""8- and 4-bit models, through Transformers' quantizer interface."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from .blocks import QuantizedMatrix, bits_of, pick_rows, stored_shape
from .fast_path import FEW_ROWS, fast_path, is_gpu_path, needs_grad
from .head import NormHead
from .rounding import Rounder, is_sensitive
from .shards import LazyWeight

METHOD, FORMAT_VERSION = "baichuan", 1


class BaichuanQuantizationConfig(QuantizationConfigMixin):
    """`bits` is 8 or 4. `keep_8_bits` names modules of a 4-bit model; the default suits most."""

    def __init__(
        self,
        bits: int = 8,
        keep_8_bits: list[str] | None = None,
        format_version: int = FORMAT_VERSION,
        quant_method: str = METHOD,
        **unknown: Any,
    ) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"This model is in quantized format {format_version}, and this release of"
                f" baichuan-hf reads format {FORMAT_VERSION}. Upgrade the package."
            )
        if unknown:
            raise ValueError(f"Unknown quantization settings: {', '.join(unknown)}.")
        if type(bits) is not int or bits not in (4, 8):
            raise ValueError(f"bits must be 8 or 4, not {bits!r}.")
        self.quant_method, self.format_version = quant_method, format_version
        self.bits, self.keep_8_bits = bits, keep_8_bits

    def plan(self, model: Any) -> dict[str, int]:
        """The bits of each matrix. The choice is noted, so that it is saved with the model."""
        config, names = model.config, [name for name, _ in matrices(model)]
        if self.keep_8_bits is None:
            layers = config.num_hidden_layers
            self.keep_8_bits = [n for n in names if self.bits == 4 and is_sensitive(n, layers)]
        # A folder also opens as the bare decoder, whose names are shorter and which has no head.
        kept = {name.removeprefix("model.") for name in self.keep_8_bits}
        if unknown := kept - {name.removeprefix("model.") for name in names} - {"lm_head"}:
            raise ValueError(f"keep_8_bits names {min(unknown)}, which is not a matrix here.")
        if config.normalize_head and config.tie_word_embeddings:
            raise ValueError("A head that is both tied and normalised cannot be quantized.")
        if config.tie_word_embeddings and kept & {"lm_head", "embed_tokens"}:
            kept |= {"lm_head", "embed_tokens"}
        return {name: 8 if name.removeprefix("model.") in kept else self.bits for name in names}


class Quantized(nn.Module):
    """Stores `blocks`, and shows them as a read-only `weight` to torch and to PEFT."""

    typed: Tensor

    def __init__(self, blocks: Tensor, like: Tensor) -> None:
        nn.Module.__init__(self)
        self.blocks, self.matrix_shape = nn.Parameter(blocks, requires_grad=False), like.shape
        # Holds nothing, but follows `model.to(dtype)`.
        self.register_buffer("typed", like.new_empty(0), persistent=False)

    @property
    def weight(self) -> Tensor:
        return QuantizedMatrix(self.blocks, self.matrix_shape, self.typed.dtype)

    def extra_repr(self) -> str:
        return f"{list(self.matrix_shape)}, bits={bits_of(self.blocks)}"


class QuantizedLinear(Quantized, nn.Linear):  # type: ignore[override]
    def __init__(self, blocks: Tensor, original: Any) -> None:
        super().__init__(blocks, original.weight)
        self.out_features, self.in_features = self.matrix_shape
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        if is_gpu_path(x) and x.numel() <= FEW_ROWS * self.in_features and not needs_grad(x):
            from .kernels_triton import quantized_product

            return quantized_product(x, self.blocks, self.out_features)
        with fast_path(x):  # a small layer leaves it closed, but decoding weights is never cheap
            return super().forward(x)


class QuantizedEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    def __init__(self, blocks: Tensor, original: nn.Embedding) -> None:
        super().__init__(blocks, original.weight)
        for name in nn.Embedding.__constants__:
            setattr(self, name, getattr(original, name))

    def forward(self, ids: Tensor) -> Tensor:
        return pick_rows(self.blocks, self.matrix_shape, ids).to(self.typed.dtype)


def matrices(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if isinstance(module, (nn.Linear, nn.Embedding, NormHead)) and name != "score":
            yield name, module


def install(model: Any, blocks: dict[str, Tensor]) -> None:
    for name in blocks:
        module = model.get_submodule(name)
        kind = QuantizedEmbedding if isinstance(module, nn.Embedding) else QuantizedLinear
        device = module.weight.device
        model.set_submodule(name, kind(blocks[name].to(device), module).train(module.training))
    if "lm_head" in blocks:
        model._tied_weights_keys = {"lm_head.blocks": "model.embed_tokens.blocks"}
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        if model.config.tie_word_embeddings:
            model.lm_head.blocks = model.model.embed_tokens.blocks


def hollow_out(model: Any, settings: BaichuanQuantizationConfig) -> None:
    """Gives a model on the meta device the quantized modules that its weights will fill."""
    shapes = {
        name: stored_shape(model.get_submodule(name).weight.shape, bits)
        for name, bits in settings.plan(model).items()
    }
    install(
        model,
        {n: torch.empty(shape, dtype=torch.uint8, device="meta") for n, shape in shapes.items()},
    )


def quantized_on_reading(weights: dict[str, Any], model: Any) -> dict[str, Any]:
    """Turns a float checkpoint's state dict into the one that a hollowed-out `model` needs."""
    config, result = model.config, dict(weights)
    rounder = Rounder(lambda name: weights[name][...], config)
    for name, module in matrices(model):
        name = f"model.{name}" if f"model.{name}.weight" in weights else name
        found = result.pop(f"{name}.weight", None)
        if found is None or (name == "lm_head" and config.tie_word_embeddings):
            continue
        if found.shape != module.matrix_shape:
            raise ValueError(
                f"The weights do not fit the config: {name}.weight is {list(found.shape)} in the"
                f" files, where the config needs {list(module.matrix_shape)}."
            )
        read = functools.partial(rounder, name, bits_of(module.blocks))
        result[f"{name}.blocks"] = LazyWeight(module.blocks.shape, torch.uint8, read)
    return result


class BaichuanQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if model.config.model_type != "baichuan":
            raise ValueError("Load the model with BaichuanForCausalLM to quantize it this way.")
        hollow_out(model, self.quantization_config)


def check_unquantized(config: Any) -> None:
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError("This model is quantized already. Start from the unquantized weights.")


def quantize_model(model: Any, bits: int) -> None:
    """Changes the model only once every matrix is done, so a failure leaves it as it was."""
    settings, weights = BaichuanQuantizationConfig(bits), model.state_dict()
    check_unquantized(model.config)
    if hasattr(model, "peft_config") and any(
        "lora_" in name or "modules_to_save" in name for name in weights
    ):
        raise ValueError("Merge the adapter before quantizing, or add it afterwards.")
    if any(weight.is_meta for weight in weights.values()):
        raise ValueError("An offloaded model is quantized as it loads: pass quantization_config.")
    plan = tqdm(settings.plan(model).items(), "Quantizing", unit="matrix", disable=None)
    rounder = Rounder(weights.__getitem__, model.config)
    blocks = {name: rounder(name, own_bits) for name, own_bits in plan}
    weights.clear()
    install(model, blocks)
    model.hf_quantizer = BaichuanQuantizer(settings, pre_quantized=False)
    model.is_quantized, model.quantization_method = True, METHOD
    model.hf_quantizer.postprocess_model(model)


# The package and a saved folder's copy of it may both be imported. The first one stays.
AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault(METHOD, BaichuanQuantizationConfig)
AUTO_QUANTIZER_MAPPING.setdefault(METHOD, BaichuanQuantizer)
