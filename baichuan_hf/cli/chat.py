"""`baichuan-hf chat`."""

import contextlib
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable

import torch
from prompt_toolkit import PromptSession

from ..model.chat import Message, Reply
from .console import report
from .models import Checkpoint, sampling_settings

TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HELP = """\
/clear   start again
/exit    leave, as Ctrl-D does
/help    show this
Ctrl-C stops an answer, or clears the line. A pasted block is one message."""


def show(reply: Reply) -> str:
    """Prints the answer as it grows. On a terminal, the model cannot send it commands."""
    shown = ""
    with contextlib.closing(reply.texts()) as stream:
        try:
            for text in stream:
                new, shown = text[len(shown) :], text
                new = TERMINAL_CONTROLS.sub("", new) if sys.stdout.isatty() else new
                print(new, end="", flush=True)
        finally:
            print()
    return shown


def piped_text() -> str:
    with contextlib.suppress(OSError):  # standard input may be closed
        if sys.stdin is not None and not sys.stdin.isatty():
            return sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")
    return ""


def run(options: Namespace) -> None:
    settings, checkpoint = sampling_settings(options), Checkpoint(options)
    tokenizer, parts = checkpoint.tokenizer, [options.prompt, piped_text()]
    is_interactive = options.prompt is None and sys.stdin.isatty()
    if options.prompt is None and not (is_interactive or parts[1].strip()):
        raise ValueError("There is no message: give --prompt, pipe text in, or use a terminal.")
    checkpoint.report_unnamed_markers()
    model = checkpoint.load()
    if options.seed is not None:
        torch.manual_seed(options.seed % 2**63)
    start: list[Message] = [{"role": "system", "content": options.system}] if options.system else []

    def reply_to(messages: list[Message]) -> Reply:
        return Reply(model, tokenizer, [*start, *messages], settings)

    if is_interactive:
        converse(reply_to)
    else:
        show(reply_to([{"role": "user", "content": "\n\n".join(filter(None, parts))}]))


def converse(reply_to: Callable[[list[Message]], Reply]) -> None:
    session: PromptSession[str] = PromptSession("> ")
    history: list[Message] = []
    report("/help lists the commands.")
    while (line := read_message(session)).strip() != "/exit":
        if line.strip() == "/clear":
            history = []
        elif re.fullmatch(r"/[a-z?]+", line.strip()):
            report(HELP)
        elif line.strip():
            asked: list[Message] = [*history, {"role": "user", "content": line}]
            try:
                reply, started = reply_to(asked), time.perf_counter()
                history = [*asked, {"role": "assistant", "content": show(reply)}]
                speed = len(reply.tokens) / (time.perf_counter() - started)
                report(f"[{len(reply.tokens)} tokens, {speed:.1f} tokens/s]")
            except KeyboardInterrupt:
                report("Stopped. This round is forgotten.")
            except ValueError as error:
                report(str(error))


def read_message(session: PromptSession[str]) -> str:
    try:
        return session.prompt()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        return "/exit"
