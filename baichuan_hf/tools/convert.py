"""`baichuan-hf convert`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ..checkpoint import save_code
from ..files import contents, read_json, staged
from .source import Source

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
    places = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index_text)


def run(options: Any) -> None:
    check_replaceable(options.out)
    source = Source(options.model, options.dtype)
    tokenizer = source.location.tokenizer() if source.location.has_tokenizer() else None
    tensors = tqdm(source.tensors(), "Converting", len(source.shapes), unit="tensor")
    with staged(options.out, superseded=("[!.]*",)) as folder:
        write_shards(tensors, folder)
        source.config.save_pretrained(folder)
        save_code(folder)
        source.location.generation_config().to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        (folder / RECEIPT).write_text(json.dumps(stamps(folder), indent=2))
    print(
        f"Wrote {options.out}" + ("" if tokenizer else ", with no tokenizer: the source has none")
    )
