"""`baichuan-hf convert`."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ..model.files import read_json, save_code, staged
from ..weights.location import check_apart, contents
from ..weights.source import Source
from ..weights.to_llama import llama_weights, stock_tokenizer, write_llama_config
from .console import progress
from .models import Checkpoint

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


def converting(names: list[str]) -> Iterable[str]:
    return progress("Converting", "tensor", iterable=names)


def write_folder(checkpoint: Checkpoint, source: Source, folder: Path, is_llama: bool) -> None:
    if is_llama:
        write_llama_config(source, folder)
    else:
        source.config.save_pretrained(folder)
        save_code(folder)
    if checkpoint.location.tokenizer_place():
        tokenizer = stock_tokenizer(checkpoint.tokenizer) if is_llama else checkpoint.tokenizer
        tokenizer.save_pretrained(folder)
    checkpoint.generation_config.to_json_file(folder / "generation_config.json")
    if is_llama:
        write_shards(llama_weights(source, converting(source.module_names())), folder)
    else:
        names = converting([*source.weights])
        write_shards(((name, source.weights[name][...]) for name in names), folder)


def run(options: Namespace) -> None:
    out, is_file = options.out, options.out.suffix.lower() == ".gguf"
    kind = options.to or ("gguf" if is_file else "baichuan")
    if is_file and kind != "gguf":
        raise ValueError(f"--to {kind} writes a folder, and {out} is the name of a GGUF file.")
    if kind == "llama" and options.quantize:
        raise ValueError("Llama folders hold unquantized weights. Leave out --quantize.")
    if is_file and out.exists():
        raise OSError(f"{out} exists already. Choose a new name.")
    checkpoint = Checkpoint(options)
    check_apart([*checkpoint.location.files(), options.chat_template], out)
    if not is_file:
        check_replaceable(out)
    if options.chat_template:
        checkpoint.tokenizer  # noqa: B018  (a source with no tokenizer has no place for it)
    source = checkpoint.source()
    with staged(out.parent) if is_file else staged(out, superseded=r"[^.].*") as folder:
        if kind == "gguf":
            from ..weights.to_gguf import write_gguf

            path = folder / (out.name if is_file else "model.gguf")
            write_gguf(source, checkpoint.tokenizer, checkpoint.generation_config, path, converting)
        else:
            write_folder(checkpoint, source, folder, is_llama=kind == "llama")
        if not is_file:
            (folder / RECEIPT).write_text(json.dumps(stamps(folder), indent=2))
    note = "" if checkpoint.location.tokenizer_place() else "; the source has no tokenizer"
    print(f"Wrote {out}{note}")
