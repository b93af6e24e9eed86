"""`baichuan-hf`: chat with, serve, convert and fine-tune Baichuan and Llama checkpoints."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

MODEL = "a folder or Hub id: Baichuan, Baichuan2, Llama, or an adapter for one of them"
DTYPES = ("auto", "bfloat16", "float16", "float32")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="baichuan-hf", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, model: str = "MODEL") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("model", metavar=model, help=MODEL)
        sub.add_argument("--dtype", choices=DTYPES, default="auto", help="default: as saved")
        sub.add_argument("--quantize", type=int, choices=(8, 4), help="bits for each weight")
        return sub

    chat = command("chat", "Talk to a model in the terminal.")
    chat.add_argument("--prompt", metavar="TEXT", help="print one answer and exit")
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--max-new-tokens", type=positive, metavar="N")
    chat.add_argument("--greedy", action="store_true", help="never sample")

    serve = command("serve", "Serve a model over OpenAI's API, with a chat page.")
    serve.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    serve.add_argument("--port", type=int, default=8000, metavar="N")
    serve.add_argument("--api-key", metavar="KEY", help="or set BAICHUAN_API_KEY")
    serve.add_argument("--max-batch", type=positive, default=8, metavar="N", help="default: 8")
    serve.add_argument("--max-queue", type=positive, default=64, metavar="N", help="default: 64")
    for each in (chat, serve):
        each.add_argument("--device", help="cpu, cuda, cuda:1, mps; default: the fastest one")

    convert = command(
        "convert", "Write a self-contained folder, or export for other engines.", "SOURCE"
    )
    convert.add_argument(
        "out", metavar="OUT", type=Path, help="a folder; for GGUF also a .gguf file"
    )
    convert.add_argument("--to", choices=("baichuan", "llama", "gguf"), default="baichuan")

    tune = command("finetune", "Tune with Trainer. Its own options, such as --seed, pass through.")
    tune.add_argument("data", metavar="DATA", type=Path, help="JSON or JSON Lines")
    tune.add_argument("out", metavar="OUT", type=Path, help="run again to resume")
    tune.add_argument("--full", action="store_true", help="tune all weights, not a LoRA adapter")
    tune.add_argument("--lora-rank", type=positive, default=16, metavar="N")
    tune.add_argument(
        "--lora-targets", nargs="+", metavar="NAME", help="default: all linear layers"
    )
    tune.add_argument("--max-length", type=positive, metavar="N", help="default: the context")
    tune.add_argument(
        "--eval-split", type=float, default=0.02, metavar="SHARE", help="default: 0.02"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "finetune":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.trainer_arguments = rest
    try:
        importlib.import_module(f".{options.command}", __package__).run(options)
    except ModuleNotFoundError as error:
        sys.exit(f'baichuan-hf: {error}. Install the package with its extras: pip install ".[all]"')
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"baichuan-hf: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
