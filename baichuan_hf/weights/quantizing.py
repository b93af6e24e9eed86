"""Quantizing a model, in memory or while its files are read."""

import functools

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..model.quantized import (
    METHOD,
    BaichuanQuantizationConfig,
    BaichuanQuantizer,
    Quantized,
    install,
)
from .rounding import Rounder
from .shards import LazyWeight, Weight


def quantized_on_reading(weights: dict[str, Weight], model: PreTrainedModel) -> dict[str, Weight]:
    """Turns a float checkpoint's state dict into the one that `model`'s quantized modules need."""
    config, result = model.config, dict(weights)
    rounder = Rounder(lambda name: weights[name][...], config)
    for name, module in model.named_modules():
        name = f"model.{name}" if f"model.{name}.weight" in weights else name
        if not isinstance(module, Quantized) or f"{name}.weight" not in result:
            continue
        found, bits = result.pop(f"{name}.weight"), module.stored.bits
        if name == "lm_head" and config.tie_word_embeddings:
            if not found[...].equal(weights["model.embed_tokens.weight"][...]):
                raise ValueError(
                    "The head differs from the embedding: set tie_word_embeddings=False."
                )
            continue
        if found.shape != module.matrix_shape:
            raise ValueError(
                f"The weights do not fit the config: {name}.weight is {list(found.shape)} in the"
                f" files, where the config needs {list(module.matrix_shape)}."
            )
        nf4 = getattr(found, "nf4", None) if bits == "nf4" else None
        read = nf4.blocks if nf4 else functools.partial(rounder, name, bits)
        result[f"{name}.blocks"] = LazyWeight(module.blocks.shape, torch.uint8, read)
    return result


def quantize_model(model: PreTrainedModel, bits: int) -> None:
    """Changes the model only once every matrix is done, so a failure leaves it as it was."""
    settings, weights = BaichuanQuantizationConfig(bits), model.state_dict()
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError("This model is quantized already. Start from the unquantized weights.")
    if any("base_layer." in name or "modules_to_save" in name for name in weights):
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
