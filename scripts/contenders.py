"""Engines behind one interface, so that the benchmarks time them all in the same way."""

import contextlib
import ctypes
import functools
import io
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from transformers import (
    Cache,
    CompileConfig,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StaticCache,
)

from baichuan_hf import BaichuanCache, BaichuanForCausalLM, BaichuanQuantizationConfig
from baichuan_hf.cli.main import run
from baichuan_hf.model.cache import CACHE_NAME

from .measuring import WORK, Clock, print_row, prose, seconds

STEPS = 16
REQUESTS = (
    "What should I keep in mind when planning a week of hiking in autumn?",
    "Explain how vaccines train the immune system, for a curious teenager.",
    "Write a Python class for a bank account, with deposit, withdraw and balance methods.",
    "Add type hints and a docstring to this function:\n\ndef median(values):\n"
    "    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
    "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2",
    "Correct the grammar: Our team have finish the report last week, but the numbers for the"
    " northern region was missing. We is going to send a new version on Friday, after the finance"
    " office has check them.",
    "Rewrite this more formally: hey all, the office is shut on Monday because they're fixing the"
    " heating, so work from home and grab your laptops before you leave tonight.",
)


def random_ids(*shape: int) -> torch.Tensor:
    return torch.randint(100, 40_000, shape)


class Transformers:
    """Any model behind `generate()`, optionally with a static cache and `torch.compile`."""

    def __init__(self, model: PreTrainedModel, compiled: bool = False) -> None:
        self.model, self.compiled, self.options = model, compiled, {"do_sample": False}
        if compiled:
            self.options["compile_config"] = CompileConfig(mode="default")
            self.options["compile_config"]._compile_all_devices = True

    def cache(self, batch: int, filled: int, room: int) -> Cache:
        """Random keys stand in for a long prompt, which would take the peers minutes."""
        config = self.model.config
        cache = BaichuanCache if isinstance(self.model, BaichuanForCausalLM) else DynamicCache
        cache = StaticCache(config, room) if self.compiled else cache(config=config)
        shape = (batch, config.num_key_value_heads, filled, config.head_dim)
        with torch.no_grad():
            for layer in range(config.num_hidden_layers if filled else 0):
                cache.update(*torch.randn(2, *shape).to(self.model.device, self.model.dtype), layer)
        return cache

    def generate(self, ids: torch.Tensor, count: int, filled: int = 0, **options: object) -> Clock:
        ids, room = ids.to(self.model.device), max(256, ids.shape[1] + count)
        inputs = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count}
        inputs[CACHE_NAME], clock = self.cache(len(ids), filled, room), Clock()
        self.model.generate(ids, **inputs, streamer=clock, **self.options, **options)
        return clock

    def decode(self, batch: int = 1, context: int = 16, steps: int = STEPS) -> float:
        """Tokens a second, with no speculation."""
        self.model.generation_config.max_draft_tokens = 0
        clock = self.generate(random_ids(batch, context), steps + 1, context - 1, eos_token_id=None)
        del self.model.generation_config.max_draft_tokens
        return batch * clock.steps_per_second

    def prompt(self, length: int) -> float:
        return length / self.generate(random_ids(1, length), 1).first_token

    def answer(self, ids: list[int], count: int) -> int:
        return len(self.generate(torch.tensor([ids]), count).times)


def ours(source: str | Path, bits: int | None = None, **options: object) -> Transformers:
    options |= {"quantization_config": BaichuanQuantizationConfig(bits)} if bits else {}
    return Transformers(BaichuanForCausalLM.from_pretrained(source, **options))


class LlamaCpp:
    def __init__(self, path: Path, context: int = 2304, **options: object) -> None:
        import llama_cpp

        options |= dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        self.api = llama_cpp
        self.engine = llama_cpp.Llama(
            str(path), n_ctx=context, flash_attn=True, verbose=False, **options
        )

    def decode(self, batch: int = 1, context: int = 16, steps: int = STEPS) -> float:
        if batch > 1:
            return self.decode_batch(batch, steps)
        if self.engine.n_tokens < context:
            self.prompt(context)
        self.engine.n_tokens = context
        return steps / seconds(lambda: [self.engine.eval([500 + i]) for i in range(steps)])

    @functools.cached_property
    def batch_context(self) -> int:
        settings = type(self.engine.context_params).from_buffer_copy(self.engine.context_params)
        settings.n_seq_max, settings.kv_unified = 64, True
        return self.api.llama_init_from_model(self.engine.model, settings)

    def decode_batch(self, count: int, steps: int) -> float:
        """Through its C interface, as the Python one has no batches."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.batch_context), True)
        batch = self.api.llama_batch_init(count, 0, 1)
        batch.n_tokens = count

        def step(position: int) -> None:
            for row in range(count):
                batch.token[row], batch.pos[row], batch.logits[row] = 500 + row, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            if self.api.llama_decode(self.batch_context, batch):
                raise RuntimeError("llama.cpp could not decode the batch.")

        step(0)
        return count * steps / seconds(lambda: [step(1 + i) for i in range(steps)])

    def prompt(self, length: int) -> float:
        self.engine.reset()
        return length / seconds(lambda: self.engine.eval(random_ids(length).tolist()))

    def answer(self, ids: list[int], count: int) -> int:
        self.engine.reset()
        for made, token in enumerate(self.engine.generate(ids, temp=0), 1):
            if made == count or token == self.engine.token_eos():
                break
        return made


Contender: TypeAlias = Transformers | LlamaCpp


def with_rotary_positions(folder: Path) -> Path:
    """llama.cpp has ALiBi only at 40 layers. It reads every key either way, at the same cost."""
    (twin := folder.with_name(f"{folder.name}-rotary")).mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (twin / "config.json").write_text(json.dumps(config | {"position_embedding_type": "rotary"}))
    for file in folder.iterdir():
        if not (twin / file.name).exists():
            (twin / file.name).hardlink_to(file)
    return twin


def gguf_file(source: str | Path, kind: str) -> Path:
    """F16 comes from our export. The other kinds are llama.cpp's own quantization of that."""
    import llama_cpp

    path = WORK / f"{Path(source).name}-{kind}.gguf"
    if not path.exists() and kind == "F16":
        source = with_rotary_positions(source) if isinstance(source, Path) else source
        with contextlib.redirect_stdout(io.StringIO()):
            run(["convert", str(source), str(path), "--dtype", "float16"])
    elif not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        whole = gguf_file(source, "F16")
        llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings))
    return path


def chat_prompts(tokenizer: PreTrainedTokenizerBase, is_long: bool) -> list[list[int]]:
    """Short requests of mixed kinds, or three requests of about 1,000 tokens."""
    texts = REQUESTS
    if is_long:
        parts = (tokenizer(prose(9000, 30_000 * i)).input_ids[:960] for i in range(3))
        texts = [f"{tokenizer.decode(ids)}\n\nSummarize the text above." for ids in parts]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids


def requests_rate(contender: Contender, prompts: list[list[int]]) -> float:
    """New tokens a second over whole calls, prompts included."""
    contender.answer(prompts[0][:8], 4)
    start = time.perf_counter()
    return sum(contender.answer(ids, 96) for ids in prompts) / (time.perf_counter() - start)


def race(
    title: str,
    field: dict[str, Contender | None],
    work: Callable[[Contender], float],
    rounds: int = 3,
) -> None:
    """Prints a row of medians. The contenders take turns, so that a busy moment falls on all."""
    runs = [[each and work(each) for each in field.values()] for _ in range(rounds)]
    print_row(title, *(statistics.median(own) if own[0] else "" for own in zip(*runs, strict=True)))
