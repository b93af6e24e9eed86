"""What the benchmarks share: the models, the peers and the clocks."""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

import numba
import numpy as np
import psutil
import torch
import transformers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM

Result = TypeVar("Result")
WORK = Path(__file__).resolve().parents[1] / "build" / "benchmarks"
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
SIZES = {
    "7B": {},
    "13B": {
        "hidden_size": 5120,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
    },
}
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def seeded_model(size: str, **fields: object) -> BaichuanForCausalLM:
    torch.manual_seed(0)
    config = BaichuanConfig(**SIZES[size] | fields, eos_token_id=None)
    return BaichuanForCausalLM._from_config(config, dtype=torch.bfloat16).eval()


def wide_folder(size: str, layers: int) -> Path:
    """A seeded checkpoint of the real width, written once. Any tokenizer will do for it."""
    folder = WORK / f"{size}-{layers}"
    if not (folder / "tokenizer.json").exists():
        seeded_model(size, num_hidden_layers=layers).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


def prose(characters: int, start: int = 0) -> str:
    """Text that every Python has: its language reference."""
    return " ".join(topics[name][:6000] for name in sorted(topics))[start : start + characters]


def as_llama(model: BaichuanForCausalLM, dtype: torch.dtype) -> LlamaForCausalLM:
    """Transformers' Llama on the same weights, with the head normalised beforehand."""
    sizes = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    ]
    config = LlamaConfig(
        **{name: getattr(model.config, name) for name in sizes}, max_position_embeddings=4096
    )
    weights = model.state_dict() | {"lm_head.weight": model.get_output_embeddings().weight.detach()}
    for name in [name for name in weights if "W_pack" in name]:
        for letter, part in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("W_pack", f"{letter}_proj")] = part
    return LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)


def bytes_per_token(model: BaichuanForCausalLM) -> int:
    """What a decoding step must read: every weight but the embedding's unused rows."""
    weights = model.state_dict().items()
    return sum(weight.nbytes for name, weight in weights if "embed_tokens" not in name)


@numba.njit(parallel=True)
def read_all(words: np.ndarray) -> int:
    total = 0
    for part in numba.prange(len(words)):
        a, b, c, d = words[part, 0], words[part, 1], words[part, 2], words[part, 3]
        mixed = 0
        for i in range(len(a)):
            mixed ^= a[i] ^ b[i] ^ c[i] ^ d[i]
        total += mixed
    return total


def memory_bandwidth() -> float:
    """Bytes a second when every thread reads four streams, which is faster than reading one."""
    words = torch.ones(8 * torch.get_num_threads(), 4, 2_000_003, dtype=torch.int64).numpy()
    read_all(words)
    return words.nbytes / statistics.median(seconds(lambda: read_all(words)) for _ in range(21))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def peak_memory() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the peak of resident bytes, above those at the start."""
    resident, done = psutil.Process().memory_info, threading.Event()
    peak = start = resident().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, resident().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: max(peak, resident().rss) - start
    finally:
        done.set()


class Clock:
    """A streamer that notes when the call began and when each token came."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt

    @property
    def first_token(self) -> float:
        return self.times[0] - self.start

    @property
    def steps_per_second(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


def apart(work: Callable[..., Result], *args: object) -> Result:
    """Runs `work` in a new process, whose memory and threads are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def run_parts(description: str | None, *parts: Callable[[], None], optional: int = 0) -> None:
    """Runs the parts that the command line names, or all but the last `optional` ones."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(by_name)}")
    names = parser.parse_args().parts or list(by_name)[: len(parts) - optional]
    print_machine()
    for name in names:
        apart(by_name[name])


def print_machine() -> None:
    name = torch.cpu.get_capabilities()["cpu_name"]
    kind, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    versions = f"torch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{name} ({kind}), {threads} threads, {versions}")


def print_row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
