"""Engines behind one interface, so that the benchmarks time them all in the same way."""

import contextlib
import ctypes
import io
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, CompileConfig, DynamicCache, StaticCache

from baichuan_hf import BaichuanCache, BaichuanForCausalLM
from baichuan_hf.compat import CACHE_NAME
from baichuan_hf.tools import cli

from .measuring import SMALL, WORK, Clock, seconds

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

    def __init__(self, model: Any, compiled: bool = False) -> None:
        self.model, self.compiled, self.options = model, compiled, {"do_sample": False}
        if compiled:
            self.options["compile_config"] = CompileConfig(mode="default")
            self.options["compile_config"]._compile_all_devices = True

    def cache(self, batch: int, filled: int, room: int) -> Any:
        """Random keys stand in for a long prompt, which would take the peers minutes."""
        config = self.model.config
        cache = BaichuanCache if isinstance(self.model, BaichuanForCausalLM) else DynamicCache
        cache = StaticCache(config, room) if self.compiled else cache(config=config)
        shape = (batch, config.num_key_value_heads, filled, config.head_dim)
        with torch.no_grad():
            for layer in range(config.num_hidden_layers if filled else 0):
                cache.update(*torch.randn(2, *shape).to(self.model.device, self.model.dtype), layer)
        return cache

    def generate(self, ids: torch.Tensor, count: int, filled: int = 0, **options: Any) -> Clock:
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


class LlamaCpp:
    def __init__(self, source: str | Path, kind: str) -> None:
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        path = str(gguf_file(source, kind))
        self.engine = llama_cpp.Llama(path, n_ctx=2304, flash_attn=True, verbose=False, **threads)

    def decode(self, batch: int = 1, context: int = 16, steps: int = STEPS) -> float | None:
        if batch > 1:
            return None  # its Python interface has no batches
        if self.engine.n_tokens < context:
            self.prompt(context)
        self.engine.n_tokens = context
        return steps / seconds(lambda: [self.engine.eval([500 + i]) for i in range(steps)])

    def prompt(self, length: int) -> float:
        self.engine.reset()
        return length / seconds(lambda: self.engine.eval(random_ids(length).tolist()))

    def answer(self, ids: list[int], count: int) -> int:
        self.engine.reset()
        for made, token in enumerate(self.engine.generate(ids, temp=0), 1):
            if made == count or token == self.engine.token_eos():
                break
        return made


def gguf_file(source: str | Path, kind: str) -> Path:
    """F16 comes from our export. The other kinds are llama.cpp's own quantization of that."""
    import llama_cpp

    path = WORK / f"{Path(source).name}-{kind}.gguf"
    if not path.exists() and kind == "F16":
        if isinstance(source, Path):  # the seeded folders have no tokenizer, and any will do
            AutoTokenizer.from_pretrained(SMALL).save_pretrained(source)
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["convert", str(source), str(path), "--to", "gguf", "--dtype", "float16"])
    elif not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp.llama_model_quantize(
            bytes(gguf_file(source, "F16")), bytes(path), ctypes.byref(settings)
        )
    return path


def requests_rate(contender: Any, tokenizer: Any) -> float:
    """New tokens a second over whole calls, prompts included, on requests of mixed kinds."""
    chats = [[{"role": "user", "content": text}] for text in REQUESTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    contender.answer(prompts[0][:8], 4)
    start = time.perf_counter()
    return sum(contender.answer(ids, 96) for ids in prompts) / (time.perf_counter() - start)


def medians(contenders: dict[str, Any], work: Any, rounds: int = 3) -> dict[str, Any]:
    """The contenders take turns, so that a busy moment falls on all of them."""
    runs = [{name: work(each) for name, each in contenders.items()} for _ in range(rounds)]
    return {
        name: runs[0][name] and statistics.median(run[name] for run in runs) for name in contenders
    }
