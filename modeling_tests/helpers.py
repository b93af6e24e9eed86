import contextlib
import json
import subprocess
import sys
from pathlib import Path

import torch

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT.parent / "shared" / "published"
EXPECTED = ROOT / "modeling_tests" / "reference" / "expected"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_CASES = ("baichuan-7b", "baichuan-13b", "baichuan2-7b", "baichuan2-13b")


def tiny_model(positions="rotary", dtype=torch.float32, seed=0, kind=BaichuanForCausalLM, **fields):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 600, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "initializer_range": 0.15, "normalize_head": True}
    config = BaichuanConfig(position_embedding_type=positions, **sizes | fields)
    return kind(config).to(dtype).eval()


def random_ids(*shape, seed=0, high=600):
    return torch.randint(3, high, shape, generator=torch.Generator().manual_seed(seed))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=0)


def run_python(*args, **options):
    result = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@contextlib.contextmanager
def serve_command(model, *options):
    """Runs `baichuan-hf serve` on a free port. Yields its address and its process id."""
    command = [sys.executable, "-m", "baichuan_hf", "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}
