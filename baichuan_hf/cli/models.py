"""What the commands share: from their options to a tokenizer and a model on the right device."""

import contextlib
import dataclasses
import functools
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

import torch
from accelerate.utils import get_cpu_distributed_information
from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..gpu.switch import is_gpu_path_asked_for
from ..model.chat import Prompter
from ..registration import (
    BaichuanForCausalLM,
    BaichuanForSequenceClassification,
    BaichuanQuantizationConfig,
)
from ..training.receipts import RECEIPT
from ..weights.config import set_context
from ..weights.loading import Reading, has_own_quantization
from ..weights.location import Location
from ..weights.source import Source
from .console import hide_bars_if_redirected, report

if TYPE_CHECKING:
    from ..weights.adapters import Adapter


class Checkpoint:
    """The model that a command names. Making one reads no more than configs and the adapter."""

    def __init__(self, options: Namespace) -> None:
        hide_bars_if_redirected()
        self.options, self.bits = options, options.quantize
        self.location = location = Location.of(options.model, options.revision, options.base)
        self.config, self.reading = location.config(), Reading()
        self.adapter: Adapter | None = None
        if location.adapter is not None:
            from ..weights import adapters  # PEFT is slow to import, and optional

            self.adapter = adapters.Adapter(location.adapter)
            self.reading = self.adapter.prepare(self.config)
        self.yarn_note = options.context and set_context(self.config, options.context)
        report(self.yarn_note)
        self.is_classifier = "SequenceClassification" in str(self.config.architectures)
        if self.adapter is not None:
            self.is_classifier = self.adapter.is_classifier

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self.location.tokenizer()
        if file := self.options.chat_template:
            tokenizer.chat_template = file.read_text("utf-8-sig")
            try:
                text = Prompter(tokenizer).text([{"role": "user", "content": "Hello"}])
            except TemplateError as error:
                raise ValueError(f"{file} is not a working chat template: {error}") from None
            if "Hello" not in text:
                raise ValueError(f"The template in {file} leaves out the messages' content.")
        return tokenizer

    @functools.cached_property
    def generation_config(self) -> GenerationConfig:
        return self.location.generation_config()

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.tokenizer, self.generation_config)

    def report_unnamed_markers(self) -> None:
        """Models such as HuatuoGPT2 were tuned on a format that their folders do not state."""
        is_default = self.tokenizer.chat_template == getattr(self.tokenizer, "own_template", "")
        was_tuned_here = (self.location.adapter or self.location.base).find(RECEIPT)
        if is_default and not (self.prompter.markers or was_tuned_here):
            report(
                f"{self.options.model} names no chat format, so Baichuan's is used, with the"
                " markers 195 and 196. If it was tuned on another, give --chat-template FILE."
            )

    def load_base(
        self,
        bits: int | None,
        dtype: str,
        device: str | None = None,
        dequantize: bool = False,
        reading: Reading | None = None,
    ) -> PreTrainedModel:
        kind = BaichuanForSequenceClassification if self.is_classifier else BaichuanForCausalLM
        name, revision = self.location.base
        options: dict = {"quantization_config": BaichuanQuantizationConfig(bits)} if bits else {}
        options |= {"revision": revision or "main", "dtype": dtype, "device_map": device}
        options |= {"dequantize": dequantize, "reading": reading or self.reading}
        model = kind.from_pretrained(name, config=self.config, **options)
        if self.adapter is not None and getattr(model, "is_quantized", False):
            self.adapter.check_plain("put on quantized weights")
        return model

    def check_is_language_model(self) -> None:
        if self.is_classifier:
            raise ValueError(f"{self.options.model} is a classifier, which only `convert` takes.")

    def device(self) -> str:
        world = get_cpu_distributed_information()
        gpu = "mps" if torch.mps.is_available() else None
        if torch.cuda.is_available():
            gpu = f"cuda:{world.local_rank}" if world.world_size > 1 else "auto"
        if self.options.device or gpu is None:
            return self.options.device or "cpu"
        has_gpu_kernels = gpu != "mps" and is_gpu_path_asked_for()
        is_quantized = self.bits or has_own_quantization(self.config, *self.location.base)
        if is_quantized and not has_gpu_kernels:
            report(
                "Running on the CPU, which has fast kernels for these quantized weights. A GPU"
                " would decode them again for each token; --device chooses it regardless."
            )
            return "cpu"
        report(f"Running on {'CUDA' if gpu == 'auto' else gpu}.")
        return gpu

    def dtype(self, is_on_cuda: bool) -> str:
        """As saved, unless the GPU has no such type."""
        if self.options.dtype != "auto" or self.config.dtype != torch.bfloat16 or not is_on_cuda:
            return self.options.dtype
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "auto"
        report("This GPU has no bfloat16, so the weights are loaded as float16.")
        return "float16"

    def load(self) -> BaichuanForCausalLM:
        """For inference. An adapter is merged, unless the weights are quantized."""
        self.check_is_language_model()
        device = self.device()
        dtype = self.dtype(device.startswith(("auto", "cuda")) and torch.cuda.is_available())
        with contextlib.redirect_stdout(sys.stderr):  # gptqmodel prints, and PEFT may import it
            model = self.load_base(self.bits, dtype, device)
            if self.adapter is None:
                return model
            tuned = self.adapter.put_on(model)
        is_quantized = getattr(model, "is_quantized", False)
        return (tuned.get_base_model() if is_quantized else tuned.merge_and_unload()).eval()

    def source(self) -> Source:
        claim = getattr(self.config, "quantization_config", None)
        if claim and not has_own_quantization(self.config, *self.location.base):
            method = claim.get("quant_method", "bitsandbytes")
            raise ValueError(f"Weights quantized by {method} cannot be converted.")
        reading = dataclasses.replace(self.reading, is_lazy=True)
        needs_floats = bool(self.bits or self.adapter)
        skeleton = self.load_base(None, self.options.dtype, None, needs_floats, reading)
        return Source(skeleton, reading.weights, self.adapter, self.bits)


def sampling_settings(options: Namespace) -> GenerationConfig:
    """Asking for a temperature, top-p or top-k asks for sampling."""
    asked = {name: getattr(options, name) for name in ("temperature", "top_p", "top_k")}
    asked = {name: value for name, value in asked.items() if value is not None}
    if options.greedy or asked.get("temperature") == 0:
        if unused := [name for name, value in asked.items() if value or name != "temperature"]:
            raise ValueError(f"--{unused[0].replace('_', '-')} has no effect on greedy search.")
        return GenerationConfig(max_new_tokens=options.max_new_tokens, do_sample=False)
    return GenerationConfig(
        max_new_tokens=options.max_new_tokens, do_sample=True if asked else None, **asked
    )
