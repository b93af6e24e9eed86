"""Times generate() on a CPU beside its peers: python -m scripts.benchmark_generation [PART ...]

It needs llama-cpp-python. All figures are tokens a second.
"""

import functools
import os
import statistics
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, GenerationConfig, LlamaForCausalLM

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM
from baichuan_hf.generation import sampler

from .contenders import (
    LlamaCpp,
    Transformers,
    chat_prompts,
    gguf_file,
    ours,
    race,
    random_ids,
    requests_rate,
)
from .measuring import (
    LARGE,
    SMALL,
    apart,
    as_llama,
    bytes_per_token,
    memory_bandwidth,
    peak_memory,
    print_header,
    print_row,
    run_parts,
    seconds,
    wide_folder,
)

AVX2 = {
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def wide(size: str = "7B", dtype: torch.dtype = torch.bfloat16) -> None:
    own = ours(folder := wide_folder(size, 4), dtype=dtype)
    llama = as_llama(own.model, dtype)
    field = {"ours": own, "Llama": Transformers(llama), "Llama compiled": None}
    fits = size == "7B"  # in 24 GB, beside the others
    field["Llama float32"] = Transformers(as_llama(own.model, torch.float32)) if fits else None
    field["llama.cpp F16"] = LlamaCpp(gguf_file(folder, "F16"))
    compiled = field | {"Llama compiled": Transformers(llama, compiled=True)}
    print_header(f"{size} width, 4 layers, {dtype}", *field)
    for each in filter(None, compiled.values()):
        each.decode(steps=2)
    race("decode", compiled, lambda each: each.decode())
    for batch in (8, 16, 32):
        race(f"batch of {batch}", field, functools.partial(decode_batch, batch))
    race("prompt of 256", field, lambda each: each.prompt(256))
    if dtype == torch.bfloat16:
        fast = field | {"Llama float32": None, "llama.cpp F16": None}
        race("prompt of 2,048", fast, lambda each: each.prompt(2048), rounds=1)
        race("decode at 2,048 tokens", field, lambda each: each.decode(context=2048))


def decode_batch(batch: int, contender: Transformers | LlamaCpp) -> float:
    return contender.decode(batch, steps=4)


def wider() -> None:
    wide("13B")


def float16() -> None:
    wide("7B", torch.float16)


def beside_llama() -> None:
    own = ours(wide_folder("7B", 4))
    field = {"ours": own, "Llama": Transformers(as_llama(own.model, torch.bfloat16))}
    field["Llama float32"] = Transformers(as_llama(own.model, torch.float32))
    print_header("7B width, 4 layers, AVX2 alone", *field)
    race("decode", field, lambda each: each.decode(steps=8))
    for batch in (8, 16, 32):
        race(f"batch of {batch}", field, functools.partial(decode_batch, batch), rounds=1)
    race("prompt of 256", field, lambda each: each.prompt(256), rounds=1)


def avx2() -> None:
    """Keeps Numba and torch to AVX2, on a processor that has more."""
    os.environ.update(AVX2)
    apart(beside_llama)


def adapter() -> None:
    print_header("decode, 7B width, 4 layers", "base", "with LoRA of rank 16, unmerged")
    for title, bits in (("bfloat16", None), ("4 bits", 4)):
        base, tuned = (ours(wide_folder("7B", 4), bits) for _ in range(2))
        get_peft_model(tuned.model, LoraConfig(r=16, target_modules="all-linear")).eval()
        race(title, {"base": base, "tuned": tuned}, lambda each: each.decode(steps=32), rounds=5)


def trained(name: str) -> dict[str, Transformers | LlamaCpp]:
    peers = (Transformers(LlamaForCausalLM.from_pretrained(name)), LlamaCpp(gguf_file(name, "F16")))
    titles = ("ours", "Llama", "llama.cpp F16")
    print_header(name.partition("/")[2], *titles)
    return dict(zip(titles, (ours(name), *peers), strict=True))


def small() -> None:
    race("decode", trained(SMALL), lambda each: each.decode(steps=64), rounds=5)


def requests() -> None:
    field, tokenizer = trained(LARGE), AutoTokenizer.from_pretrained(LARGE)
    for title, is_long in (("short requests", False), ("1,000-token requests", True)):
        prompts = chat_prompts(tokenizer, is_long)
        race(title, field, functools.partial(requests_rate, prompts=prompts), rounds=1)


def share_of_bandwidth(size: str, layers: int) -> None:
    with peak_memory() as peak:
        own = ours(wide_folder(size, layers))
        own.decode(steps=2)
        prompt, memory = own.prompt(64), peak()
    pairs = [(own.decode(steps=8), memory_bandwidth()) for _ in range(5)]
    rate, limit = map(statistics.median, zip(*pairs, strict=True))
    read, weights = rate * bytes_per_token(own.model), own.model.get_memory_footprint()
    sizes = (read / 1e9, limit / 1e9, f"{read / limit:.0%}", weights / 1e9, memory / 1e9)
    print_row(f"{size} width, {layers} layers", rate, prompt, *sizes)


def bandwidth(models: tuple[tuple[str, int], ...] = (("7B", 4), ("13B", 4))) -> None:
    sizes = ("GB/s read", "GB/s limit", "share", "weights, GB", "peak, GB")
    print_header("model", "decode", "prompt", *sizes)
    for model in models:
        apart(wide_folder, *model)
        apart(share_of_bandwidth, *model)


def full() -> None:
    bandwidth((("7B", 32),))


def long_prompt_memory(length: int) -> int:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = BaichuanConfig(
        **sizes, vocab_size=40_000, num_hidden_layers=2, position_embedding_type="alibi"
    )
    own = Transformers(BaichuanForCausalLM(config).bfloat16().eval())
    own.prompt(32)
    with peak_memory() as peak:
        own.prompt(length)
        return round(peak() / 1e6)


def loading_memory(dtype: torch.dtype) -> str:
    with peak_memory() as peak:
        model = BaichuanForCausalLM.from_pretrained(wide_folder("7B", 4), dtype=dtype)
        for weight in model.parameters():
            weight.view(-1)[::1024].sum()  # brings mapped weights into memory
        return f"{peak() / model.get_memory_footprint():.2f}× the weights"


def details() -> None:
    print_header("measure", "result")
    apart(wide_folder, "7B", 4)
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
        ("ours", BaichuanForCausalLM, sampler.draw),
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
    model = BaichuanForCausalLM.from_pretrained(SMALL)
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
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


if __name__ == "__main__":
    parts = (wide, wider, float16, avx2, adapter, small, requests, bandwidth, details, chat, full)
    run_parts(__doc__, *parts, optional=1)
