"""The classes that users get: the plain model, with the package attached to its hooks.

| hook                           | what is attached                                     |
| ------------------------------ | ---------------------------------------------------- |
| `layer_class`, `compute_logits`| kernels, swapped in for the model's plain operations |
| `QuantizedLinear.product`      | the integer kernels                                  |
| `cache_class`                  | a cache that grows in place                          |
| `loss_terms`                   | the tiled loss                                       |
| `reply_tokens`                 | the engine, and the chat's kept cache                |

Transformers' own hooks bring in the checkpoint readers and the decoding loop. PEFT writes this
module's name into adapters, so the classes must stay here.
"""

import functools
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from torch import Tensor

from .generation.cache import BaichuanCache
from .generation.chat_cache import ChatCache
from .generation.decoding import Decoding, SteppedModel, is_usual
from .gpu.switch import is_gpu_path
from .internals.transformers_api import GenerationOverrides, SampleCall, StopBeforeLoop
from .kernels import dispatch
from .model import modeling as plain
from .model.attention import AttentionMetadata
from .model.cache import CACHE_NAME
from .model.chat import Reply
from .model.quantized import Blocks, QuantizedLinear, quantized_linear
from .training.loss import can_tile, tiled_loss_terms
from .weights.config import BaiChuanConfig, BaichuanConfig
from .weights.loading import LoadingMixin
from .weights.parallel import with_own_slopes
from .weights.quantizing import quantize_model


def fast_path(x: Tensor) -> AbstractContextManager:
    """In this context, operations on `x` and its like take their fastest form."""
    if not is_gpu_path(x):
        return dispatch.cpu_fast_path(x)
    if not dispatch.is_eager():
        return nullcontext()
    from .gpu.operations import GPU_SWAPS

    return dispatch.swapping(GPU_SWAPS)


def quantized_product(x: Tensor, blocks: Blocks) -> Tensor:
    if not is_gpu_path(x):
        return dispatch.fast_quantized_linear(x, blocks)
    is_decoding = x.numel() <= dispatch.FEW_ROWS * x.shape[-1] and not dispatch.needs_grad(x)
    if not is_decoding or blocks.bits == "nf4":
        return quantized_linear(x, blocks)
    from .gpu import triton_kernels

    return triton_kernels.quantized_product(x, blocks)


QuantizedLinear.product = staticmethod(quantized_product)


class BaichuanDecoderLayer(plain.BaichuanDecoderLayer):
    def forward(self, hidden: Tensor, metadata: AttentionMetadata, **kwargs: object) -> Tensor:
        with fast_path(hidden):
            metadata = with_own_slopes(metadata, self.self_attn.W_pack)
            return super().forward(hidden, metadata, **kwargs)


class BaichuanPreTrainedModel(LoadingMixin, plain.BaichuanPreTrainedModel):
    """What all three models share: loading, saving and quantizing."""

    config: BaichuanConfig

    def quantize(self, bits: int) -> Self:
        """Rounds the weights in place, and returns the model.

        Args:
            bits: 8 or 4.
        """
        quantize_model(self, bits)
        return self


class BaichuanModel(BaichuanPreTrainedModel, plain.BaichuanModel):
    """The decoder, which gives a hidden state for each token."""

    layer_class, cache_class = BaichuanDecoderLayer, BaichuanCache

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config)
        if config.num_key_value_heads != config.num_attention_heads:  # `W_pack` has no equal thirds
            self._tp_plan: dict = {k: v for k, v in self._tp_plan.items() if "self_attn" not in k}


class BaichuanForCausalLM(GenerationOverrides, BaichuanPreTrainedModel, plain.BaichuanForCausalLM):
    """The decoder with a head that scores every token of the vocabulary."""

    decoder_class = BaichuanModel
    _tp_plan = {"lm_head": "colwise_gather_output"}

    @functools.cached_property
    def chat_cache(self) -> ChatCache:
        """What `chat` keeps from one turn for the next."""
        return ChatCache()

    def compute_logits(self, hidden: Tensor) -> Tensor:
        with fast_path(hidden):
            return super().compute_logits(hidden)

    def loss_terms(self, hidden: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, ...]:
        if can_tile(self, hidden):
            return tiled_loss_terms(self.lm_head, hidden, targets, ignored)
        return super().loss_terms(hidden, targets, ignored)

    def can_use_engine(self, call: SampleCall) -> bool:
        return dispatch.is_eager() and call.ids.device == self.device and is_usual(self, call)

    def for_beam_search(self, call: SampleCall) -> "BaichuanForCausalLM | SteppedModel":
        is_on_cpu = call.ids.is_cpu and not is_gpu_path(call.ids)
        return SteppedModel(self, call) if is_on_cpu and self.can_use_engine(call) else self

    def start_decoding(self, call: SampleCall) -> Decoding | None:
        """None leaves the call to Transformers' loop."""
        if not self.can_use_engine(call):
            return None
        if not is_gpu_path(call.ids):
            return Decoding(self, call) if call.ids.is_cpu else None
        from .gpu.graph import GraphStep, can_capture

        return Decoding(self, call, GraphStep) if can_capture(self, call) else None

    def generate_with_engine(self, call: SampleCall) -> object:
        decoding = self.start_decoding(call)
        return decoding and decoding.result()

    def reply_tokens(self, reply: Reply, stream: bool, **kw: object) -> Generator[int, None, None]:
        with self.chat_cache.lend(reply) as cache:
            kw |= {} if cache is None else {CACHE_NAME: cache}
            if stream and cache is not None:
                call = reply.generate(streamer=StopBeforeLoop(), **kw)
                if isinstance(call, SampleCall) and (decoding := self.start_decoding(call)):
                    yield from map(int, decoding)
                    return
            yield from super().reply_tokens(reply, stream, **kw)


class BaichuanForSequenceClassification(
    BaichuanPreTrainedModel, plain.BaichuanForSequenceClassification
):
    """The decoder with a head that scores each sequence by its last token, padding aside."""

    decoder_class = BaichuanModel


class BaiChuanModel(BaichuanModel):
    """As Baichuan-7B's code spells it."""

    config: BaiChuanConfig


class BaiChuanForCausalLM(BaichuanForCausalLM):
    """As Baichuan-7B's code spells it."""

    config: BaiChuanConfig
