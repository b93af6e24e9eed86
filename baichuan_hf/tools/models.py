"""What the commands share: finding a model and its adapter, and loading them."""

import os
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from ..checkpoint import read_generation_config
from ..configuration_baichuan import BaichuanConfig
from ..files import read_json
from ..modeling_baichuan import BaichuanForCausalLM
from ..quantization import BaichuanQuantizationConfig, check_unquantized


def find_file(name: str, file: str) -> str | None:
    """The file's local path, downloaded if need be, or None if the model has no such file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


class Location(NamedTuple):
    base: str
    adapter: str | None

    @classmethod
    def of(cls, name: str) -> "Location":
        if not os.path.isdir(name) and (name.count("/") != 1 or name.startswith((".", "/"))):
            raise OSError(f"{name} is neither a folder nor a Hub id such as owner/model.")
        if adapter_config := find_file(name, "adapter_config.json"):
            return cls(cls.of(read_json(adapter_config)["base_model_name_or_path"]).base, name)
        return cls(name, None)

    def config(self) -> Any:
        return BaichuanConfig.from_pretrained(self.base)

    def generation_config(self) -> GenerationConfig:
        return read_generation_config(self.base, self.config())

    def has_tokenizer(self) -> bool:
        names = [name for name in self if name is not None]
        return any(
            find_file(name, f"tokenizer.{kind}") for name in names for kind in ("json", "model")
        )

    def tokenizer(self) -> Any:
        if not self.has_tokenizer():
            self.config()  # a wrong folder is the likelier cause
            raise OSError(f"{self.base} has no tokenizer.model or tokenizer.json.")
        has_own = self.adapter and find_file(self.adapter, "tokenizer_config.json")
        name = self.adapter if has_own else self.base
        return AutoTokenizer.from_pretrained(name, config=self.config(), trust_remote_code=False)


def with_adapter(model: Any, adapter: str, **options: Any) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter, **options)


def load_base(location: Location, bits: int | None, **options: Any) -> Any:
    if bits is not None:
        check_unquantized(location.config())
        options["quantization_config"] = BaichuanQuantizationConfig(bits)
    # An adapter names its base, and must find it from any working folder.
    name = os.path.abspath(location.base) if os.path.isdir(location.base) else location.base
    return BaichuanForCausalLM.from_pretrained(name, **options)


def load_for_inference(options: Any) -> tuple[Any, Any]:
    location = Location.of(options.model)
    tokenizer = location.tokenizer()
    fastest = "auto" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    device, dtype = options.device or fastest, options.dtype
    if device.startswith(("auto", "cuda")) and torch.cuda.is_available() and dtype == "auto":
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    model = load_base(location, options.quantize, dtype=dtype, device_map=device)
    if location.adapter:
        model = with_adapter(model, location.adapter)
        is_quantized = getattr(model, "is_quantized", False)
        model = model.get_base_model() if is_quantized else model.merge_and_unload()
    return model, tokenizer
