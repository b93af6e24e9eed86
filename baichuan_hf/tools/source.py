"""A checkpoint read one tensor at a time, so that a model larger than memory can be converted."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import Misfits, check_fit
from ..files import read_json
from ..modeling_baichuan import BaichuanForCausalLM, BaichuanForSequenceClassification
from ..shards import read_weights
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
    def __init__(self, name: str, dtype: str = "auto") -> None:
        self.location = location = Location.of(name)
        self.config = config = location.config()
        config.dtype = (config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)
        is_scorer = "SequenceClassification" in str(config.architectures)
        kind = BaichuanForSequenceClassification if is_scorer else BaichuanForCausalLM
        config.architectures = [kind.__name__]
        with torch.device("meta"):
            self.skeleton: Any = kind(config)

        files = weight_files(location.base)
        self.stored = read_weights(files, config.dtype, one_at_a_time=True)
        self.shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}
        found = {name: weight.shape for name, weight in self.stored.items()}
        shared = found.keys() & self.shapes.keys()
        mismatched = {(n, found[n], self.shapes[n]) for n in shared if found[n] != self.shapes[n]}
        report = Misfits(self.shapes.keys() - shared, found.keys() - shared, mismatched)
        check_fit(self.skeleton, report, Path(files[0]).parent)
        if config.tie_word_embeddings and not is_scorer:
            self.stored.setdefault("model.embed_tokens.weight", self.stored.get("lm_head.weight"))
            self.stored["lm_head.weight"] = self.stored["model.embed_tokens.weight"]
        if location.adapter:
            self.attach(location.adapter)
        if config.tie_word_embeddings:
            self.shapes.pop("lm_head.weight", None)

    def attach(self, adapter: str) -> None:
        """Puts the adapter's weights on the skeleton, whose own become zeros that take no room."""
        zero = torch.zeros((), dtype=self.config.dtype)
        hollow = {name: zero.expand(shape) for name, shape in self.shapes.items()}
        self.skeleton.load_state_dict(hollow, assign=True)
        settings = read_json(find_file(adapter, "adapter_config.json") or adapter)
        changes_base = settings.get("init_lora_weights", True) not in (True, False, "gaussian")
        extras = ("trainable_token_indices", "target_parameters", "lora_bias", "layer_replication")
        if settings["peft_type"] != "LORA" or changes_base or any(map(settings.get, extras)):
            raise ValueError(
                f"{adapter} is more than plain LoRA. Merge it with PEFT's merge_and_unload() first."
            )
        with_adapter(self.skeleton, adapter, torch_device="cpu")
        ends = (self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings())
        if any(hasattr(end, "merge") or hasattr(end, "original_module") for end in ends):
            self.config.tie_word_embeddings = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight in the config's type, with the adapter merged in."""
        for name in self.shapes:
            module = self.skeleton.get_submodule(name.rpartition(".")[0])
            if hasattr(module, "original_module"):  # the adapter holds a whole new weight
                weight = module.weight.detach()
            elif hasattr(module, "merge"):
                weight = merged(module, self.stored[name][...])
            else:
                weight = self.stored[name][...]
            yield name, weight.to(self.config.dtype) if weight.is_floating_point() else weight


def merged(layer: Any, weight: Tensor) -> Tensor:
    base = layer.get_base_layer()
    empty, base.weight = base.weight, nn.Parameter(weight.float(), requires_grad=False)
    layer.merge(safe_merge=True)
    weight, base.weight = base.weight.detach(), empty
    return weight
