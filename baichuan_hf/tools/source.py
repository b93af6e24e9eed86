"""A checkpoint read one tensor at a time, so that a model larger than memory can be converted."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks import QuantizedMatrix
from ..checkpoint import Misfits, check_fit
from ..files import read_json
from ..modeling_baichuan import BaichuanForCausalLM, BaichuanForSequenceClassification
from ..quantization import (
    METHOD,
    BaichuanQuantizationConfig,
    check_unquantized,
    hollow_out,
    quantized_on_reading,
)
from ..shards import LazyWeight, read_weights
from .models import Location, find_file, with_adapter


def weight_files(name: str) -> list[str]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(name, file):
            return [whole]
        if index := find_file(name, f"{file}.index.json"):
            shards = sorted(set(read_json(index)["weight_map"].values()))
            return [find_file(name, shard) or str(Path(name, shard)) for shard in shards]
    raise OSError(f"{name} has no weights: neither model.safetensors nor pytorch_model.bin.")


class Source:
    """`weights` is the state dict to write: merged, quantized, and read when a value is indexed."""

    def __init__(self, name: str, dtype: str = "auto", bits: int | None = None) -> None:
        self.location = location = Location.of(name)
        self.config = config = location.config()
        config.dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
        self.is_scorer = "SequenceClassification" in str(config.architectures)
        if bits is not None or location.adapter:
            check_unquantized(config)
        skeleton, files = self.skeleton(), weight_files(location.base)
        config.architectures = [type(skeleton).__name__]

        stored = read_weights(files, config.dtype, one_at_a_time=True)
        shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
        shared = stored.keys() & shapes.keys()
        mismatched = {
            (n, stored[n].shape, shapes[n]) for n in shared if stored[n].shape != shapes[n]
        }
        report = Misfits(shapes.keys() - shared, stored.keys() - shared, mismatched)
        check_fit(skeleton, report, Path(files[0]).parent)
        for head, embedding in skeleton.all_tied_weights_keys.items():
            if (
                head in stored
                and embedding in stored
                and not stored[head][...].equal(stored[embedding][...])
            ):
                config.tie_word_embeddings = False  # as Transformers' loader treats them
            stored.setdefault(head, stored.setdefault(embedding, stored.get(head)))
        self.weights = {name: stored[name] for name in shapes}

        if config.normalize_head:  # an export's head is then no longer the embedding
            config.tie_word_embeddings = False
        if location.adapter:
            self.merge(skeleton, location.adapter)
        if bits is not None:
            config.quantization_config = BaichuanQuantizationConfig(bits)
            self.weights = quantized_on_reading(self.weights, self.skeleton())
        if config.tie_word_embeddings:
            self.weights = {n: w for n, w in self.weights.items() if not n.startswith("lm_head.")}

    def skeleton(self) -> Any:
        kind = BaichuanForSequenceClassification if self.is_scorer else BaichuanForCausalLM
        with torch.device("meta"):
            model = kind(self.config)
        if settings := dict(getattr(self.config, "quantization_config", ())):
            if settings.get("quant_method") != METHOD:
                raise ValueError(
                    f"Weights quantized by {settings.get('quant_method')} cannot be converted."
                )
            self.config.quantization_config = BaichuanQuantizationConfig(**settings)
            hollow_out(model, self.config.quantization_config)
        return model

    def merge(self, skeleton: Any, adapter: str) -> None:
        """PEFT does the arithmetic, on a skeleton whose own weights are zeros that take no room."""
        settings, dtype = (
            read_json(find_file(adapter, "adapter_config.json") or adapter),
            self.config.dtype,
        )
        changes_base = settings.get("init_lora_weights", True) not in (True, False, "gaussian")
        extras = ("trainable_token_indices", "target_parameters", "lora_bias", "layer_replication")
        if settings["peft_type"] != "LORA" or changes_base or any(map(settings.get, extras)):
            raise ValueError(f"{adapter} is more than plain LoRA. Merge it with PEFT first.")
        zero = torch.zeros((), dtype=dtype)
        skeleton.load_state_dict(
            {n: zero.expand(w.shape) for n, w in self.weights.items()}, assign=True
        )
        with_adapter(skeleton, adapter, torch_device="cpu")
        for name, weight in self.weights.items():
            module = skeleton.get_submodule(name.removesuffix(".weight"))
            if hasattr(module, "original_module"):  # the adapter holds a whole new weight
                self.weights[name] = module.weight.detach().to(dtype)
            elif hasattr(module, "merge"):
                self.weights[name] = LazyWeight(
                    weight.shape, dtype, functools.partial(merged, module, weight)
                )
            if self.weights[name] is not weight and name.startswith(("lm_head", "model.embed")):
                self.config.tie_word_embeddings = False

    def matrices(self) -> list[tuple[str, Any]]:
        """Each module's name and weight. Quantized weights read as a `QuantizedMatrix`."""
        skeleton, pairs = self.skeleton(), []
        for key, weight in self.weights.items():
            name, _, kind = key.rpartition(".")
            if kind == "blocks":
                shape = skeleton.get_submodule(name).matrix_shape
                read = functools.partial(as_matrix, weight, shape)
                weight = LazyWeight(shape, torch.uint8, read)
            pairs.append((name, weight))
        return pairs


def as_matrix(blocks: Any, shape: torch.Size) -> Tensor:
    return QuantizedMatrix(blocks[...], shape, torch.float32)


def merged(layer: Any, weight: LazyWeight) -> Tensor:
    base = layer.get_base_layer()
    empty, base.weight = base.weight, nn.Parameter(weight.read().float(), requires_grad=False)
    layer.merge(safe_merge=True)
    layer.merged_adapters.clear()  # it may be read again
    result, base.weight = base.weight.detach().to(weight.dtype), empty
    return result
