"""`baichuan-hf`: run, serve, measure, convert and fine-tune Baichuan and Llama checkpoints."""

import argparse
import codecs
import importlib
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__

MODEL = "a folder or Hub id: Baichuan, Baichuan2, Llama, or an adapter for one of them"
DTYPES = ("auto", "bfloat16", "float16", "float32")
DATA = "JSON, JSON Lines, CSV, TSV or Parquet"


def within(kind: type, low: float, high: float = float("inf")) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= (number := kind(text)) <= high:
            bounds = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return number

    parse.__name__ = kind.__name__
    return parse


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 4GiB, not {text}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


COUNT: dict = {"type": within(int, 1), "metavar": "N"}
FILE: dict = {"type": Path, "metavar": "FILE"}


def add_model_options(add: Callable) -> None:
    add("--dtype", choices=DTYPES, default="auto", help="default: as saved")
    add("--quantize", type=int, choices=(8, 4), help="bits for each weight")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")
    add("--base", metavar="MODEL", help="an adapter's base, if it has moved")
    add("--context", **COUNT, help="its length in tokens; turns on YaRN where that is needed")
    add("--chat-template", **FILE, help="a Jinja template, in place of the model's own")


def add_sampling_options(add: Callable) -> None:
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", **COUNT)
    add("--greedy", action="store_true", help="never sample")
    add("--temperature", type=within(float, 0), metavar="X", help="0 is greedy")
    add("--top-p", type=within(float, 0, 1), metavar="X")
    add("--top-k", type=within(int, 0), metavar="N", help="0 keeps every token")
    add("--seed", type=int, metavar="N")


def add_batch_options(add: Callable, max_batch: int) -> None:
    add("--max-batch", **COUNT, default=max_batch, help=f"answers at a time; default: {max_batch}")
    add("--cache-memory", type=size, metavar="SIZE", help="such as 4GB; default: from what is free")


def chat(add: Callable) -> None:
    """Talk to a model in the terminal."""
    add("--prompt", metavar="TEXT", help="print one answer and exit; piped text is added to it")
    add_sampling_options(add)


def serve(add: Callable) -> None:
    """Serve a model over OpenAI's API, with a chat page."""
    add("--host", default="127.0.0.1", help="default: this machine only")
    add("--port", type=within(int, 0, 65535), default=8000, metavar="N")
    add("--api-key", metavar="KEY", help="or set BAICHUAN_API_KEY")
    add("--served-model-name", metavar="NAME", help="default: MODEL")
    add("--cors-origin", action="append", default=[], metavar="URL", help="a site that may call it")
    add("--max-queue", **COUNT, default=64, help="default: 64")
    add_batch_options(add, max_batch=32)


def generate(add: Callable) -> None:
    """Answer a file of prompts."""
    add("data", metavar="DATA", type=Path, help=f"{DATA}, with a prompt or messages in each record")
    add("out", metavar="OUT", type=Path, help="JSON Lines; run again to continue")
    add("--json-schema", **FILE, help="a schema that every answer follows")
    add(
        "--raw", action="store_true", help="continue each prompt as plain text, with no chat format"
    )
    add_sampling_options(add)
    add_batch_options(add, max_batch=64)


def evaluate(add: Callable) -> None:
    """Measure perplexity, accuracy on an exam, or the distance from another model."""
    add("data", metavar="DATA", type=Path, help="a fine-tuning file, a .txt file, or an exam")
    add("--against", metavar="OTHER", help="the model to compare with; it is never quantized")
    add("--json", **FILE, help="also write the results here")
    add("--shots", type=within(int, 0), default=0, metavar="N", help="solved examples in an exam")
    add("--dev", type=Path, metavar="PATH", help="where they are; default: the exam's dev set")
    add("--max-length", **COUNT, help="default: the context")


def convert(add: Callable) -> None:
    """Write a self-contained folder, or export for other engines."""
    add("out", metavar="OUT", type=Path, help="a folder; for GGUF also a .gguf file")
    add(
        "--to", choices=("baichuan", "llama", "gguf"), help="default: baichuan, or gguf for a .gguf"
    )


def finetune(add: Callable) -> None:
    """Tune with Trainer. Its own options, such as --seed, pass through."""
    add("data", metavar="DATA", type=Path, help=DATA)
    add("out", metavar="OUT", type=Path, help="run again to resume")
    add("--full", action="store_true", help="tune all weights, not a LoRA adapter")
    add("--lora-rank", **COUNT, help="default: 16")
    add("--lora-alpha", **COUNT, help="default: twice the rank")
    add("--lora-dropout", type=within(float, 0, 0.99), metavar="X", help="default: 0")
    add("--lora-targets", nargs="+", metavar="NAME", help="default: all linear layers")
    add("--max-length", **COUNT, help="default: the context")
    add("--eval-split", type=within(float, 0, 0.99), metavar="SHARE", help="default: 0.02")
    add("--eval-data", **FILE, help="evaluate on this file, and hold nothing out")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="baichuan-hf", description=__doc__)
    parser.add_argument("--version", action="version", version=f"baichuan-hf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (chat, serve, generate, evaluate, convert, finetune):
        name, summary = command.__name__, command.__doc__
        add = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        ).add_argument
        add("model", metavar="SOURCE" if command is convert else "MODEL", help=MODEL)
        command(add)
        if command in (generate, evaluate, finetune):
            add("--encoding", type=encoding, metavar="NAME", help="of DATA, such as gb18030")
        if command in (evaluate, finetune):
            add("--skip-bad-records", action="store_true", help="report them, and go on")
        if command not in (convert, finetune):
            add("--device", help="cpu, cuda, cuda:1, mps; default: the fastest one")
        add_model_options(add)
    return parser


def run(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "finetune":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.trainer_arguments = rest
    try:
        importlib.import_module(f".{options.command}", __package__).run(options)
    except ModuleNotFoundError as error:
        sys.exit(f'baichuan-hf: {error}. Install the package with its extras: pip install ".[all]"')
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"baichuan-hf: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    # Leaving by an exception lets half-written files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run()
