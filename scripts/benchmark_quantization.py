"""Quality, size and speed at 8 and 4 bits: python -m scripts.benchmark_quantization [PART ...]

The speed part needs llama-cpp-python; bitsandbytes and torchao join in if they are installed.
"""

import argparse
import importlib.util
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM, BaichuanQuantizationConfig
from baichuan_hf.quantization import hollow_out

from .contenders import LlamaCpp, Transformers, medians, requests_rate
from .measuring import LARGE, SIZES, SMALL, print_header, print_machine, print_row, wide_folder


def load(source: str | Path, settings: Any = None, **options: Any) -> Any:
    return BaichuanForCausalLM.from_pretrained(source, quantization_config=settings, **options)


@torch.no_grad()
def quality() -> None:
    """Mean KL divergence from float32, on 2,048 tokens of Python's language reference."""
    print_header("model", "8 bits", "4 bits", "Q4_0 on the layers", "4 bits / Q4_0")
    text = " ".join(topics[name][:1500] for name in sorted(topics)[3::5])
    for name in (SMALL, LARGE):
        ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text)[:2048]).view(-1, 512)
        model = load(name, dtype=torch.float32)
        exact = model(ids).logits.log_softmax(-1).flatten(0, 1)
        for weight in (w for w in model.model.layers.parameters() if w.ndim == 2):
            kind = gguf.GGMLQuantizationType.Q4_0
            weight.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
            )
        results = []
        for each in (*(load(name, BaichuanQuantizationConfig(bits)) for bits in (8, 4)), model):
            rounded = each(ids).logits.float().log_softmax(-1).flatten(0, 1)
            results.append(F.kl_div(rounded, exact, log_target=True, reduction="batchmean").item())
        print_row(Path(name).name, *(f"{x:.4f}" for x in results), f"{results[1] / results[2]:.2f}")


def size() -> None:
    print_header("model", "8 bits, GB", "4 bits, GB")
    for name, fields in SIZES.items():
        sizes = []
        for bits in (8, 4):
            with torch.device("meta"):
                model = BaichuanForCausalLM(BaichuanConfig(**fields)).bfloat16()
            hollow_out(model, BaichuanQuantizationConfig(bits))
            sizes.append(f"{model.get_memory_footprint() / 1e9:.3f}")
        print_row(f"Baichuan2-{name}", *sizes)


def ours_and_llama_cpp(source: str | Path) -> dict[str, Any]:
    return {
        "ours, 8 bits": Transformers(load(source, BaichuanQuantizationConfig(8))),
        "llama.cpp Q8_0": LlamaCpp(source, "Q8_0"),
        "ours, 4 bits": Transformers(load(source, BaichuanQuantizationConfig(4))),
        "llama.cpp Q4_K_M": LlamaCpp(source, "Q4_K_M"),
    }


def speed() -> None:
    folder, tokenizer = wide_folder("7b", 4), AutoTokenizer.from_pretrained(LARGE)
    field = ours_and_llama_cpp(folder)
    decode = medians(field, lambda each: each.decode(steps=32))
    prompt = medians(field, lambda each: each.prompt(256))
    requests = medians(ours_and_llama_cpp(LARGE), lambda each: requests_rate(each, tokenizer), 1)
    print_header("tokens/s", "decode, 7B width", "prompt, 7B width", "requests, SmolLM2-1.7B")
    for name in field:
        print_row(name, decode[name], prompt[name], requests[name])

    others = {}
    if importlib.util.find_spec("bitsandbytes"):
        others["bitsandbytes int8"] = BitsAndBytesConfig(load_in_8bit=True)
        others["bitsandbytes NF4"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4"
        )
    if importlib.util.find_spec("torchao"):
        from torchao.quantization import Int8WeightOnlyConfig

        others["torchao int8"] = TorchAoConfig(Int8WeightOnlyConfig())
    for name, settings in others.items():
        each = Transformers(load(folder, settings))
        each.decode(steps=1)
        print_row(name, each.decode(steps=4), each.prompt(32), "")


def main() -> None:
    parts = {"quality": quality, "size": size, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or parts
    print_machine()
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
