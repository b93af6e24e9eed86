"""`baichuan-hf chat`."""

import contextlib
import re
import sys
import time
from typing import Any

from rich.console import Console
from transformers import GenerationConfig

from ..chat import Reply
from ..prompts import Message
from .models import load_for_inference

TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(reply: Reply) -> str:
    """Prints the answer as it grows. On a terminal, the model cannot send it commands."""
    shown = ""
    with contextlib.closing(reply.stream()) as stream:
        try:
            for text in stream:
                new, shown = text[len(shown) :], text
                print(
                    TERMINAL_CONTROLS.sub("", new) if sys.stdout.isatty() else new,
                    end="",
                    flush=True,
                )
        finally:
            print()
    return shown


def run(options: Any) -> None:
    model, tokenizer = load_for_inference(options)
    config = GenerationConfig(
        max_new_tokens=options.max_new_tokens, do_sample=False if options.greedy else None
    )
    start: list[Message] = [{"role": "system", "content": options.system}] if options.system else []
    if options.prompt is not None:
        show(Reply(model, tokenizer, [*start, {"role": "user", "content": options.prompt}], config))
        return

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and recall)
    notes = Console(stderr=True, style="dim", highlight=False, markup=False)
    notes.print("/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops an answer.")
    history = start
    while (line := read_line()) != "/exit":
        if line == "/clear":
            history = start
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply, started = Reply(model, tokenizer, asked, config), time.perf_counter()
                history = [*asked, {"role": "assistant", "content": show(reply)}]
                speed = len(reply.tokens) / (time.perf_counter() - started)
                notes.print(f"{len(reply.tokens)} tokens, {speed:.1f} tokens/s")
            except KeyboardInterrupt:
                notes.print("Stopped. This round is forgotten.")
            except ValueError as error:
                notes.print(str(error))


def read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        print()
        return "/exit"
