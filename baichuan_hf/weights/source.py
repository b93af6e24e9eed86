"""A checkpoint read one tensor at a time, so that a model larger than memory can be converted."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..model.quantized import (
    BaichuanQuantizationConfig,
    BaichuanQuantizer,
    Blocks,
    Quantized,
)
from .quantizing import quantized_on_reading
from .shards import LazyWeight, Weight

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

    from .adapters import Adapter


class Source:
    """`weights` is the state dict to write: merged, quantized, and read when a value is indexed."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        stored: dict[str, Weight],
        adapter: "Adapter | None",
        bits: int | None,
    ) -> None:
        """`skeleton` and `stored` come from a lazy `from_pretrained`."""
        self.skeleton, self.config = skeleton, (config := skeleton.config)
        config.architectures = [type(skeleton).__name__]
        self.is_classifier = hasattr(skeleton, "score")
        if config.tie_word_embeddings and not self.is_classifier:
            config.tie_word_embeddings = tie(stored)
        if missing := skeleton.state_dict().keys() - stored.keys():
            raise ValueError(f"The weights do not fit the config: {min(missing)} missing.")
        self.weights = {name: stored[name] for name in skeleton.state_dict()}

        if config.normalize_head:  # an export's head is then no longer the embedding
            config.tie_word_embeddings = False
        if adapter is not None:
            self.merge(adapter)
        if bits is not None:
            config.quantization_config = BaichuanQuantizationConfig(bits)
            quantizer = BaichuanQuantizer(config.quantization_config, pre_quantized=False)
            quantizer.preprocess_model(skeleton)
            self.weights = quantized_on_reading(self.weights, skeleton)
        if config.tie_word_embeddings:
            self.weights = {n: w for n, w in self.weights.items() if not n.startswith("lm_head.")}

    def merge(self, adapter: "Adapter") -> None:
        """PEFT does the arithmetic, on a model whose own weights are zeros that take no room."""
        adapter.check_plain("converted")
        with torch.device("meta"):
            model = type(self.skeleton)(self.config)
        zero = torch.zeros((), dtype=self.config.dtype)
        model.load_state_dict(
            {n: zero.expand(w.shape) for n, w in model.state_dict().items()}, assign=True
        )
        adapter.put_on(model)
        for name, weight in self.weights.items():
            if hasattr(module := model.get_submodule(name.removesuffix(".weight")), "merge"):
                read = functools.partial(merged, module, weight)
                self.weights[name] = LazyWeight(weight.shape, weight.dtype, read)

    def module_names(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.weights]

    def read(self, name: str) -> Tensor | Blocks:
        """A module's weight. A tied head reads as the embedding."""
        module = self.skeleton.get_submodule(name)
        if name == "lm_head" and self.config.tie_word_embeddings:
            name = "model.embed_tokens"
        if isinstance(module, Quantized):
            return Blocks(self.weights[f"{name}.blocks"][...], module.matrix_shape)
        return self.weights[f"{name}.weight"][...]


def tie(stored: dict[str, Weight]) -> bool:
    """Fills in the head or the embedding from the other. As in loading, two that differ untie."""
    for kind in ("weight", "blocks"):
        head, embedding = f"lm_head.{kind}", f"model.embed_tokens.{kind}"
        if head in stored and embedding in stored:
            return stored[head][...].equal(stored[embedding][...])
        if head in stored or embedding in stored:
            stored[head] = stored[embedding] = stored[head if head in stored else embedding]
    return True


def merged(layer: "LoraLayer", weight: Weight) -> Tensor:
    base = layer.get_base_layer()
    empty, base.weight = base.weight, nn.Parameter(weight[...].to(torch.float32, copy=True), False)
    layer.merge(safe_merge=True)
    layer.merged_adapters.clear()  # it may be read again
    result, base.weight = base.weight.detach().to(weight.dtype), empty
    return result
