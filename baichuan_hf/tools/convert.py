"""`baichuan-hf convert`."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ..files import contents, read_json, save_code, staged
from .source import Source
from .to_llama import llama_config, llama_weights, stock_tokenizer

SHARD_BYTES = 2 * 10**9
RECEIPT = "conversion.json"


def stamps(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_mtime_ns for file in contents(folder) if file.name != RECEIPT}


def check_replaceable(out: Path) -> None:
    """Only an earlier conversion that nobody has touched since may be overwritten."""
    receipt = read_json(out / RECEIPT) if (out / RECEIPT).exists() else {}
    if other := sorted(name for name, stamp in stamps(out).items() if receipt.get(name) != stamp):
        raise OSError(f"{out} holds something else ({other[0]}). Choose a new or empty folder.")


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        shard[name] = tensor.contiguous()
        total += tensor.nbytes
        if sum(x.nbytes for x in shard.values()) >= SHARD_BYTES:
            flush()
    if shard:
        flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index_text)


def write_baichuan(source: Source, folder: Path) -> None:
    write_shards(((name, weight[...]) for name, weight in progress(source.weights.items())), folder)
    source.config.save_pretrained(folder)
    save_code("modeling_baichuan.py", folder, folder)
    if source.location.has_tokenizer():
        source.location.tokenizer().save_pretrained(folder)


def write_llama(source: Source, folder: Path) -> None:
    config = llama_config(source)
    tensors = llama_weights(source, progress(source.matrices()))
    write_shards(((f"{name}.weight", x[:].to(config.dtype)) for name, x in tensors), folder)
    config.save_pretrained(folder)
    if source.location.has_tokenizer():
        stock_tokenizer(source.location.tokenizer()).save_pretrained(folder)


def progress(tensors: Collection[Any]) -> Iterable[Any]:
    return tqdm(tensors, "Converting", unit="tensor")


def run(options: Any) -> None:
    out, is_file = options.out, options.to == "gguf" and options.out.suffix.lower() == ".gguf"
    if is_file and out.exists():
        raise OSError(f"{out} exists already. Choose a new name.")
    if not is_file:
        check_replaceable(out)
    if options.to == "llama" and options.quantize:
        raise ValueError("Llama folders hold unquantized weights. Leave out --quantize.")
    source = Source(options.model, options.dtype, options.quantize)
    with staged(out.parent) if is_file else staged(out, superseded=("[!.]*",)) as folder:
        if options.to == "gguf":
            from .to_gguf import write_gguf

            write_gguf(source, folder / (out.name if is_file else "model.gguf"), progress)
        else:
            (write_llama if options.to == "llama" else write_baichuan)(source, folder)
            source.location.generation_config().to_json_file(folder / "generation_config.json")
        if not is_file:
            (folder / RECEIPT).write_text(json.dumps(stamps(folder), indent=2))
    print(
        f"Wrote {out}"
        + ("" if source.location.has_tokenizer() else "; the source has no tokenizer")
    )
