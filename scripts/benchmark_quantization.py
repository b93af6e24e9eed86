"""Quality, size and speed of quantized models: python -m scripts.benchmark_quantization [PART ...]

It needs llama-cpp-python. The part `published` needs bitsandbytes too.
"""

import contextlib
import functools
import io
import json
import resource
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM, BaichuanQuantizationConfig
from baichuan_hf.cli.main import run
from baichuan_hf.model.quantized import BaichuanQuantizer

from .contenders import LlamaCpp, chat_prompts, gguf_file, ours, race, requests_rate
from .measuring import (
    LARGE,
    SIZES,
    SMALL,
    WORK,
    apart,
    print_header,
    print_row,
    run_parts,
    seeded_model,
    wide_folder,
)

TITLES = ("ours, 8 bits", "llama.cpp Q8_0", "ours, 4 bits", "llama.cpp Q4_K_M")


def sample_ids(name: str) -> Tensor:
    """2,048 tokens of Python's language reference."""
    text = " ".join(topics[topic][:1500] for topic in sorted(topics)[3::5])
    return torch.tensor(AutoTokenizer.from_pretrained(name).encode(text)[:2048]).view(-1, 512)


def divergence(logits: Tensor, exact: Tensor) -> str:
    pair = (x.float().log_softmax(-1).flatten(0, 1) for x in (logits, exact))
    return f"{F.kl_div(*pair, log_target=True, reduction='batchmean'):.4f}"


def llama_cpp_logits(path: Path, ids: Tensor) -> Tensor:
    engine, rows = LlamaCpp(path, ids.shape[1], logits_all=True).engine, []
    for row in ids.tolist():
        engine.reset()
        engine.eval(row)
        rows.append(torch.tensor(engine.scores[: len(row)]))
    return torch.stack(rows)


def as_generated(source: str | Path, bits: int | None, ids: Tensor) -> Tensor:
    """The logits that `generate()` would have, which keeps activations in float32."""
    return ours(source, bits, dtype=torch.float32).model(ids).logits


@torch.no_grad()
def quality() -> None:
    """Mean KL divergence from float32, end to end."""
    print_header("divergence", *TITLES, "Q4_0 on the layers")
    for name in (SMALL, LARGE):
        model, ids = ours(name, dtype=torch.float32).model, sample_ids(name)
        exact, kind, cells = model(ids).logits, gguf.GGMLQuantizationType.Q4_0, []
        for bits, peer in ((8, "Q8_0"), (4, "Q4_K_M")):
            cells.append(divergence(as_generated(name, bits, ids), exact))
            cells.append(divergence(llama_cpp_logits(gguf_file(name, peer), ids), exact))
        for weight in (w for w in model.model.layers.parameters() if w.ndim == 2):
            rounded = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
            weight.copy_(torch.from_numpy(rounded))
        print_row(Path(name).name, *cells, divergence(model(ids).logits, exact))


def size() -> None:
    print_header("model", "8 bits, GB", "4 bits, GB", "NF4, GB")
    for name, fields in SIZES.items():
        sizes = []
        for bits in (8, 4, "nf4"):
            with torch.device("meta"):
                model = BaichuanForCausalLM(BaichuanConfig(**fields)).bfloat16()
            BaichuanQuantizer(BaichuanQuantizationConfig(bits)).preprocess_model(model)
            sizes.append(f"{model.get_memory_footprint() / 1e9:.2f}")
        print_row(f"Baichuan2-{name}", *sizes)


def field_for(source: str | Path, title: str) -> dict:
    peers = [LlamaCpp(gguf_file(source, kind)) for kind in ("Q8_0", "Q4_K_M")]
    print_header(title, *TITLES)
    return dict(zip(TITLES, (ours(source, 8), peers[0], ours(source, 4), peers[1]), strict=True))


def wide(size: str = "7B") -> None:
    field = field_for(wide_folder(size, 4), f"{size} width, 4 layers")
    race("decode", field, lambda each: each.decode(steps=32), rounds=5)
    race("batch of 16", field, lambda each: each.decode(16, steps=8))
    race("prompt of 256", field, lambda each: each.prompt(256))
    race("prompt of 2,048", field, lambda each: each.prompt(2048), rounds=1)


def wider() -> None:
    wide("13B")


def requests() -> None:
    field, tokenizer = field_for(LARGE, "SmolLM2-1.7B"), AutoTokenizer.from_pretrained(LARGE)
    for title, is_long in (("short requests", False), ("1,000-token requests", True)):
        prompts = chat_prompts(tokenizer, is_long)
        race(title, field, functools.partial(requests_rate, prompts=prompts), rounds=1)


def publish(model: BaichuanForCausalLM, folder: Path) -> None:
    """Writes the model as the publisher wrote its `-4bits` releases."""
    from bitsandbytes.functional import quantize_4bit

    stored = {}
    for name, weight in model.named_parameters():
        if "layers." not in name or weight.ndim == 1:
            stored[name] = weight
            continue
        codes, state = quantize_4bit(weight.data, None, None, 64, True, "nf4")
        outer = [state.state2.absmax, state.state2.code, 256, False, torch.float32, None, None]
        layout = [state.absmax, weight.shape, weight.dtype, 64, [state.offset, outer], "nf4"]
        stored |= {f"{name}.data": codes, f"{name}.quant_state": [*layout, state.code]}
        weight.data = torch.empty(0)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    torch.save(stored, folder / "pytorch_model.bin")
    claim = {"quantization_config": {"load_in_4bit": True}, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | claim))


def write_releases(full: Path, trained: Path) -> None:
    if not (full / "config.json").exists():
        publish(ours(LARGE).model, trained)
        publish(seeded_model("7B"), full)


def chat_peak(folder: Path) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        run(["chat", str(folder), "--prompt", "Hello", "--max-new-tokens", "32", "--device", "cpu"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@torch.no_grad()
def published() -> None:
    full, trained = WORK / "7B-4bits", WORK / "SmolLM2-1.7B-4bits"
    apart(write_releases, full, trained)
    print_header("-4bits layout", "as NF4", "ours, 4 bits", "ours, 8 bits")
    print_row("7B: chat's peak memory, GB", f"{apart(chat_peak, full):.2f}", "", "")
    field = {"nf4": ours(full), "4": ours(full, 4), "8": None}
    race("7B: decode", field, lambda each: each.decode(steps=8), rounds=5)
    race("7B: prompt of 64", field, lambda each: each.prompt(64))
    del field
    ids = sample_ids(LARGE)
    exact = ours(trained, dtype=torch.float32, dequantize=True).model(ids).logits
    cells = (as_generated(trained, bits, ids) for bits in (None, 4, 8))
    print_row("SmolLM2-1.7B: divergence", *(divergence(logits, exact) for logits in cells))


if __name__ == "__main__":
    run_parts(__doc__, quality, size, wide, wider, requests, published, optional=1)
