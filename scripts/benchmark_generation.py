"""Times generate() on a CPU beside its peers: python -m scripts.benchmark_generation [PART ...]

llama.cpp joins in if llama-cpp-python is installed. All figures are tokens a second.
"""

import argparse
import importlib.util
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, LlamaForCausalLM

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM, sampling

from .contenders import LlamaCpp, Transformers, medians, random_ids, requests_rate
from .measuring import (
    LARGE,
    SMALL,
    apart,
    as_llama,
    bytes_per_token,
    memory_bandwidth,
    peak_memory,
    print_header,
    print_machine,
    print_row,
    seconds,
    wide_folder,
)

PEERS = ("Llama bfloat16", "Llama float32", "Llama compiled", "llama.cpp F16")


def contenders(source: str | Path) -> dict[str, Any]:
    ours = BaichuanForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    half, full = (
        as_llama(ours, dtype)
        if isinstance(source, Path)
        else LlamaForCausalLM.from_pretrained(source, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    )
    torch._dynamo.reset()
    peers = [Transformers(half), Transformers(full), Transformers(half, compiled=True)]
    peers += [LlamaCpp(source, "F16")] if importlib.util.find_spec("llama_cpp") else []
    return {"ours": Transformers(ours)} | dict(zip(PEERS, peers, strict=False))


def compare(title: str, rates: dict[str, Any]) -> None:
    ratio = f"{rates['ours'] / rates[PEERS[0]]:.2f}×"
    print_row(title, rates["ours"], ratio, *(rates.get(peer) or "" for peer in PEERS))


def wide() -> None:
    field = contenders(wide_folder("7b", 4))
    for title, work in (
        ("decode", lambda each: each.decode()),
        ("batch of 8", lambda each: each.decode(batch=8, steps=6)),
        ("decode at 2,048 tokens", lambda each: each.decode(context=2048)),
    ):
        medians(field, work, rounds=1)  # compiles
        compare(f"7B width, 4 layers, {title}", medians(field, work))
    del field["Llama compiled"]  # generate() compiles only the decoding step
    compare("7B width, 4 layers, prompt of 256", medians(field, lambda each: each.prompt(256), 1))


def small() -> None:
    field = contenders(SMALL)
    medians(field, lambda each: each.decode(), rounds=1)
    compare("SmolLM2-135M, decode", medians(field, lambda each: each.decode(steps=64)))


def requests() -> None:
    tokenizer = AutoTokenizer.from_pretrained(LARGE)
    rates = medians(contenders(LARGE), lambda each: requests_rate(each, tokenizer), rounds=1)
    compare("SmolLM2-1.7B, whole requests", rates)


def share_of_bandwidth(size: str, layers: int) -> None:
    with peak_memory() as peak:
        ours = Transformers(BaichuanForCausalLM.from_pretrained(wide_folder(size, layers)))
        ours.decode(steps=2)
        prompt, memory = ours.prompt(64), peak()
    pairs = [(ours.decode(steps=8), memory_bandwidth()) for _ in range(5)]
    rate, limit = map(statistics.median, zip(*pairs, strict=True))
    read, weights = rate * bytes_per_token(ours.model), ours.model.get_memory_footprint()
    sizes = (read / 1e9, limit / 1e9, f"{read / limit:.0%}", weights / 1e9, memory / 1e9)
    print_row(f"{size.upper()} width, {layers} layers", rate, prompt, *sizes)


def bandwidth(*models: tuple[str, int]) -> None:
    print_header(
        "model", "decode", "prompt", "GB/s read", "GB/s limit", "share", "weights, GB", "peak, GB"
    )
    for model in models:
        apart(wide_folder, *model)
        apart(share_of_bandwidth, *model)


def long_prompt_memory(length: int) -> int:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = BaichuanConfig(
        **sizes, vocab_size=40_000, num_hidden_layers=2, position_embedding_type="alibi"
    )
    ours = Transformers(BaichuanForCausalLM(config).bfloat16().eval())
    ours.prompt(32)
    with peak_memory() as peak:
        ours.prompt(length)
        return round(peak() / 1e6)


def loading_memory(dtype: torch.dtype) -> str:
    with peak_memory() as peak:
        model = BaichuanForCausalLM.from_pretrained(wide_folder("7b", 4), dtype=dtype)
        for weight in model.parameters():
            weight.view(-1)[::1024].sum()  # brings mapped weights into memory
        return f"{peak() / model.get_memory_footprint():.2f}× the weights"


def details() -> None:
    print_header("measure", "result")
    apart(wide_folder, "7b", 4)
    for length in (4096, 8192, 16384):
        print_row(
            f"ALiBi prompt of {length:,} tokens, peak", f"{apart(long_prompt_memory, length)} MB"
        )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        print_row(f"loading bfloat16 files as {dtype}, peak", apart(loading_memory, dtype))

    model = BaichuanForCausalLM.from_pretrained(SMALL)
    config = GenerationConfig(
        do_sample=True, temperature=0.3, top_k=5, top_p=0.85, repetition_penalty=1.05
    )
    ids, logits = random_ids(1, 500), torch.randn(1, 125_696)
    for name, owner, draw in (
        ("ours", BaichuanForCausalLM, sampling.draw),
        ("stock", LlamaForCausalLM, lambda scores: scores.softmax(-1).multinomial(1)),
    ):
        steps = owner._get_logits_processor(model, config, 500, logits_processor=[])
        times = [
            seconds(lambda steps=steps, draw=draw: draw(steps(ids, logits))) for _ in range(99)
        ]
        print_row(f"sampling one token, {name}", f"{statistics.median(times) * 1e3:.2f} ms")

    times: dict[int, list[float]] = {0: [], 7: []}
    for drafts in (0, 7) * 7:  # at this temperature no guess is ever right
        model.generation_config.max_draft_tokens = drafts
        options = {
            "do_sample": True,
            "temperature": 9.0,
            "max_new_tokens": 200,
            "eos_token_id": None,
        }
        times[drafts].append(seconds(lambda o=options: model.generate(ids[:, :16], **o)))
    cost = statistics.median(b / a for a, b in zip(*times.values(), strict=True)) - 1
    print_row("speculation where it cannot help, SmolLM2-135M", f"{cost:+.1%} time")


def chat() -> None:
    """Ten rounds of one streamed chat, each answer 96 tokens long."""
    print_header("streamed chat, SmolLM2-135M", "first text, s", "tokens/s after that")
    model, tokenizer = (
        BaichuanForCausalLM.from_pretrained(SMALL),
        AutoTokenizer.from_pretrained(SMALL),
    )
    config, messages = GenerationConfig(min_new_tokens=96, max_new_tokens=96), []
    model.generate(random_ids(1, 40), max_new_tokens=4)
    for number, subject in enumerate(
        ["tea", "salt", "ink", "maps", "glass", "silk", "iron", "rice", "paper", "wool"], 1
    ):
        messages.append({"role": "user", "content": f"Tell me about {subject}."})
        started = time.perf_counter()
        first, *_, last = [
            (time.perf_counter(), text) for text in model.chat(tokenizer, messages, True, config)
        ]
        messages.append({"role": "assistant", "content": last[1]})
        if number in (1, 2, 10):
            print_row(f"round {number}", f"{first[0] - started:.2f}", 95 / (last[0] - first[0]))


def main() -> None:
    tables = {"wide": wide, "requests": requests, "small": small}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(tables)}, bandwidth, details, chat, full"
    )
    parts = parser.parse_args().parts or [*tables, "bandwidth", "details", "chat"]
    print_machine()
    if tables.keys() & parts:
        print_header("work", "ours", "ratio", *PEERS)
    for part in parts:
        if part in tables:
            apart(tables[part])
    models = [("7b", 4), ("13b", 4)] * ("bandwidth" in parts) + [("7b", 32)] * ("full" in parts)
    if models:
        bandwidth(*models)
    if "details" in parts:
        details()
    if "chat" in parts:
        chat()


if __name__ == "__main__":
    main()
