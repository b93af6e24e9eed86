"""Long inputs: python -m scripts.benchmark_long_context [PART ...]

The part `whole_model` needs llama-cpp-python.
"""

import functools
import math
import statistics

import numpy as np
import torch
from transformers import AutoTokenizer

from baichuan_hf.kernels.tape import Run, Tape
from baichuan_hf.model.attention import alibi_slopes
from baichuan_hf.weights.config import set_context

from .contenders import LlamaCpp, gguf_file, ours, random_ids
from .measuring import SMALL, print_header, print_row, prose, run_parts, seconds, wide_folder

LENGTH, HEADS, HEAD_DIM, CHUNK = 8192, 40, 128, 256


def attention_seconds(slopes: torch.Tensor | None, rows: int, stops: range) -> float:
    """One layer's attention for `rows` queries at each of the `stops`. The entries are normal."""
    keys, values = torch.randn(2, 1, HEADS, LENGTH, HEAD_DIM).bfloat16()
    tape = Tape(rows)
    tape.attention(torch.randn(1, rows, HEADS, HEAD_DIM).transpose(1, 2), keys, values, slopes)
    evict = torch.ones(1 << 26)

    def one_pass(stop: int) -> float:
        evict.sum()  # in a whole model, other layers push this one out of the processor's cache
        return seconds(lambda: tape.run([Run(0, rows, np.arange(stop))]))

    return statistics.median(sum(map(one_pass, stops)) for _ in range(3 if rows > 1 else 15))


def attention() -> None:
    print_header("one layer at 13B width, ms", "ALiBi", "rotary", "ratio")
    for title, rows, stops in (
        ("a token at 8,192", 1, range(LENGTH, LENGTH + 1)),
        ("a prompt of 8,192", CHUNK, range(CHUNK, LENGTH + 1, CHUNK)),
    ):
        times = [attention_seconds(x, rows, stops) for x in (alibi_slopes(HEADS, "cpu"), None)]
        print_row(title, *(time * 1e3 for time in times), f"{times[0] / times[1]:.2f}")


@torch.no_grad()
def yarn() -> None:
    ids = torch.tensor([AutoTokenizer.from_pretrained(SMALL).encode(prose(120_000))[: 2 * LENGTH]])
    print_header("SmolLM2-135M, perplexity", "tokens 0 to 8,192", "8,192 to 16,384")
    for title, length in (("as trained", LENGTH), ("--context 16384", 2 * LENGTH)):
        model = ours(SMALL).model
        set_context(model.config, length)
        hidden = model.model(ids).last_hidden_state[0, :-1]
        pairs = zip(hidden.split(512), ids[0, 1:].split(512), strict=True)
        loss = functools.partial(torch.nn.functional.cross_entropy, reduction="none")
        losses = torch.cat([loss(model.compute_logits(x).float(), y) for x, y in pairs])
        print_row(title, *(math.exp(part.mean()) for part in losses.split(LENGTH)))


def whole_model() -> None:
    """The model computes its own keys, because their sizes decide how many are skipped."""
    titles = ("decode at 16", "decode at 8,192", "prompt of 8,192")
    print_header("13B width, 4 layers, tokens/s", *titles)
    own = ours(folder := wide_folder("13B", 4), 4)
    own.model.generation_config.max_draft_tokens = 0
    own.generate(random_ids(1, 16), 2)
    short, long = (own.generate(random_ids(1, length), 33) for length in (16, LENGTH))
    rates = (short.steps_per_second, long.steps_per_second, LENGTH / long.first_token)
    print_row("ours, 4 bits", *rates)

    peer = LlamaCpp(gguf_file(folder, "Q4_K_M"), LENGTH + 256)
    peer.decode(steps=2)
    at_first, prompt = peer.decode(steps=32), peer.prompt(LENGTH)
    print_row("llama.cpp Q4_K_M", at_first, peer.decode(context=LENGTH, steps=32), prompt)


if __name__ == "__main__":
    run_parts(__doc__, attention, yarn, whole_model)
