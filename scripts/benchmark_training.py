"""Times LoRA training on a CPU beside Transformers' Llama: python -m scripts.benchmark_training

Each contender runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaForCausalLM, Trainer, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from baichuan_hf import BaichuanForCausalLM
from baichuan_hf.cli.main import run
from baichuan_hf.data.files import ExampleFile
from baichuan_hf.data.labels import tokenize
from baichuan_hf.kernels.tiled import is_native
from baichuan_hf.model.chat import Prompter

from .measuring import (
    SMALL,
    apart,
    as_llama,
    peak_memory,
    print_header,
    print_machine,
    print_row,
    seconds,
    wide_folder,
)


def lora_step(contender: str, dtype: torch.dtype, tokens: int, repeats: int) -> tuple[float, float]:
    """Seconds a step, and peak bytes above the weights. The adapter is on Q, K and V."""
    model = BaichuanForCausalLM.from_pretrained(wide_folder("7B", 2), dtype=dtype)
    targets, extras = ["W_pack"], {}
    if contender == "4 bits":
        model.quantize(4)
    elif contender != "ours":
        model, targets = as_llama(model, dtype), ["q_proj", "k_proj", "v_proj"]
    if contender == "trl":
        add_fused_lm_head(model)
        extras = {"fused_lm_head": True}
    model = get_peft_model(model, LoraConfig(r=16, target_modules=targets)).train()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad])
    ids = torch.randint(100, 100_000, (1, tokens))
    labels = ids.masked_fill(torch.arange(tokens) < tokens // 2, -100)

    def step(count: int = tokens) -> None:
        inputs = {"input_ids": ids[:, -count:], "labels": labels[:, -count:]}
        model(**inputs, use_cache=False, **extras).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for weight in model.parameters():
        weight.sum()  # brings mapped weights into memory
    if repeats > 1:
        step(2)
    with peak_memory() as peak:
        return statistics.median(seconds(step) for _ in range(repeats)), peak()


def write_conversations(path: Path, count: int) -> None:
    """One to three rounds of random words, with the long-tailed lengths of chat data."""
    rng, words = random.Random(0), ["the", "river", "model", "runs", "north", "under", "old"]

    def turn(role: str, middle: float) -> dict[str, str]:
        length = min(200, int(rng.lognormvariate(middle, 0.7)) + 1)
        return {"role": role, "content": " ".join(rng.choices(words, k=length))}

    rounds = (range(rng.choice([1, 1, 2, 3])) for _ in range(count))
    chats = [[t for _ in r for t in (turn("user", 2.7), turn("assistant", 3.7))] for r in rounds]
    path.write_text(json.dumps([{"messages": chat} for chat in chats]))


def tuning_rate(contender: str, data: Path) -> float:
    """Real tokens a second over one epoch, with LoRA on every linear layer."""
    tokenizer, out = AutoTokenizer.from_pretrained(SMALL), data.with_name(contender)
    rows = [tokenize(example, Prompter(tokenizer), 512) for _, example in ExampleFile(data)]
    real = sum(len(row["input_ids"][:512]) for row in rows)
    if contender == "ours":
        options = "--max-length 512 --num_train_epochs 1 --save_strategy no --disable_tqdm true"
        run(["finetune", SMALL, str(data), str(out), *options.split()])
        log = json.loads((out / "trainer_state.json").read_text())["log_history"]
        return real / log[-1]["train_runtime"]
    for row in rows:
        row["attention_mask"] = [1] * len(row["input_ids"])
        for name, filler in (("input_ids", 0), ("labels", -100), ("attention_mask", 0)):
            row[name] = (row[name] + [filler] * 512)[:512]
    model = LlamaForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    model = get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    )
    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    return real / Trainer(model, arguments, train_dataset=rows).train().metrics["train_runtime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    # Without bfloat16 instructions, Llama's backward pass takes minutes even for a few tokens.
    slow_tokens = options.tokens if is_native(torch.bfloat16) else 8
    print_machine()
    print_header("LoRA step, 7B width, 2 layers", "tokens", "seconds", "MB above the weights")
    for name, contender, dtype, tokens, repeats in (
        ("baichuan_hf, bfloat16", "ours", torch.bfloat16, options.tokens, 3),
        ("baichuan_hf, 4 bits", "4 bits", torch.bfloat16, options.tokens, 3),
        ("Llama, float32", "llama", torch.float32, options.tokens, 3),
        ("Llama, float32, TRL's chunked loss", "trl", torch.float32, options.tokens, 3),
        ("Llama, bfloat16", "llama", torch.bfloat16, slow_tokens, 3),
        ("Llama, bfloat16, TRL's chunked loss", "trl", torch.bfloat16, slow_tokens, 3),
    ):
        time, memory = apart(lora_step, contender, dtype, tokens, repeats)
        print_row(name, tokens, time, round(memory / 1e6))

    with tempfile.TemporaryDirectory() as folder:
        write_conversations(data := Path(folder, "data.json"), 24)
        rates = [apart(tuning_rate, contender, data) for contender in ("ours", "llama")]
    print_header("SmolLM2-135M-Instruct, mixed lengths", "real tokens/s")
    print_row("baichuan-hf finetune", rates[0])
    print_row("Llama, float32, Trainer, padded to 512", rates[1])


if __name__ == "__main__":
    main()
