import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM
from baichuan_hf.cli.main import run

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT.parent / "shared" / "published"
EXPECTED = ROOT / "modeling_tests" / "reference" / "expected"
SAVED = ROOT / "modeling_tests" / "saved"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_CASES = ("baichuan-7b", "baichuan-13b", "baichuan2-7b", "baichuan2-13b")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE_SCALINGS = {
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
    "yarn": {"rope_parameters": YARN, "max_position_embeddings": 128},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "max_position_embeddings": 128},
    "head_dim": {"head_dim": 16},
}


def tiny_model(positions="rotary", dtype=torch.float32, seed=0, kind=BaichuanForCausalLM, **fields):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 600, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "initializer_range": 0.15, "normalize_head": True}
    config = BaichuanConfig(position_embedding_type=positions, **sizes | fields)
    return kind(config).to(dtype).eval()


def tiny_llama(seed=0, **fields):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 600, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**sizes | fields)).eval()


def scaled_llama(kind, **fields):
    """A new one each time, as a Llama with dynamic scaling remembers its longest input."""
    fields = {"max_position_embeddings": 32} | copy.deepcopy(ROPE_SCALINGS[kind]) | fields
    return tiny_llama(eos_token_id=None, **fields)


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
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-4000:]
    return result.stdout


def command(*args):
    """Runs `baichuan-hf` in this process."""
    run([str(arg) for arg in args])


def start_command(*args, **options):
    line = [sys.executable, "-m", "baichuan_hf", *map(str, args)]
    return subprocess.Popen(line, text=True, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@torch.no_grad()
def logits(model, ids=None):
    return model(random_ids(2, 24) if ids is None else ids).logits


def divergence(model, original, ids=None):
    both = (logits(each, ids).float().log_softmax(-1).flatten(0, 1) for each in (model, original))
    return torch.nn.functional.kl_div(*both, log_target=True, reduction="batchmean")


@torch.no_grad()
def greedy_by_hand(model, ids, count):
    for _ in range(count):
        ids = torch.cat((ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)), dim=1)
    return ids


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}
