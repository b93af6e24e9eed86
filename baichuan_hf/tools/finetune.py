"""`baichuan-hf finetune`: a thin layer on `Trainer`."""

import hashlib
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import (
    DataCollatorWithFlattening,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

from ..files import contents, read_json, staged
from ..prompts import Prompter
from .data import IGNORED, Example, read_examples, tokenize
from .models import Location, load_base, with_adapter

RECEIPT = "finetune.json"


def training_arguments(options: Any, evaluates: bool) -> TrainingArguments:
    has_cuda = torch.cuda.is_available() and "--fp16" not in options.trainer_arguments
    parser = HfArgumentParser(TrainingArguments, prog="baichuan-hf finetune")
    parser.set_defaults(
        output_dir=str(options.out),
        learning_rate=2e-5 if options.full else 2e-4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        bf16=has_cuda and torch.cuda.is_bf16_supported(including_emulation=False),
        eval_strategy="epoch" if evaluates else "no",
        logging_steps=10,
        save_steps=0.1,
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    arguments = parser.parse_args_into_dataclasses(
        options.trainer_arguments, look_for_args_file=False
    )[0]
    if arguments.output_dir != str(options.out):
        raise ValueError("OUT is the output folder: leave out --output_dir.")
    return arguments


def describe_run(options: Any) -> dict[str, Any]:
    with options.data.open("rb") as file:
        data = hashlib.file_digest(file, "sha256").hexdigest()
    return {name: value for name, value in vars(options).items() if name != "out"} | {"data": data}


def checkpoint_to_resume(out: Path, run: dict[str, Any]) -> str | None:
    """The last checkpoint that was written to its end, if this same run was started in `out`."""
    if not contents(out):
        return None
    if not (out / RECEIPT).exists():
        raise OSError(f"{out} holds something else. Choose a new or empty folder.")
    earlier = read_json(out / RECEIPT)
    if changed := [name for name in run if earlier.get(name, run[name]) != run[name]]:
        raise OSError(
            f"{out} holds a run with other settings ({', '.join(changed)}). Choose a new folder,"
            " or go on regardless with --resume_from_checkpoint FOLDER."
        )
    steps = {}
    for state in out.glob("checkpoint-*/trainer_state.json"):  # Trainer writes this file last
        try:
            steps[read_json(state)["global_step"]] = str(state.parent)
        except OSError:
            continue
    return steps[max(steps)] if steps else None


def prepare(examples: list[Example], prompter: Prompter, limit: int) -> list[dict[str, list[int]]]:
    rows, cut, dropped = [], [], []
    for number, example in enumerate(examples, 1):
        row = tokenize(example, prompter, limit)
        kept = {name: values[:limit] for name, values in row.items()}
        if all(label == IGNORED for label in kept["labels"][1:]):
            dropped.append(number)
            continue
        rows.append(kept)
        if len(row["input_ids"]) > limit:
            cut.append(number)
    for numbers, fate in ((cut, "cut to that length"), (dropped, "left out, as no answer fits")):
        if numbers:
            listed = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
            report(
                f"{len(numbers)} of {len(examples)} examples exceed {limit} tokens and were {fate}:"
                f" records {listed}."
            )
    if not rows:
        raise ValueError(f"No example has an answer within {limit} tokens. Raise --max-length.")
    return rows


def load_for_training(options: Any, location: Location) -> Any:
    # An optimizer's small steps would vanish in 16-bit weights. PEFT keeps adapters in float32.
    dtype = "float32" if options.full and options.dtype == "auto" else options.dtype
    if options.full and (options.quantize or hasattr(location.config(), "quantization_config")):
        raise ValueError("Quantized weights cannot be tuned. Leave out --full to tune an adapter.")
    model = load_base(location, options.quantize, dtype=dtype)
    if location.adapter:
        model = with_adapter(model, location.adapter, is_trainable=True)
        return model.merge_and_unload().requires_grad_() if options.full else model
    if options.full:
        return model
    from peft import LoraConfig, get_peft_model

    rank, targets = options.lora_rank, options.lora_targets or "all-linear"
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
    return get_peft_model(model, lora)


def report(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr)


def run(options: Any) -> None:
    if not 0 <= options.eval_split < 1:
        raise ValueError(f"--eval-split must be at least 0 and below 1, not {options.eval_split}.")
    examples, location = read_examples(options.data), Location.of(options.model)
    tokenizer = location.tokenizer()
    prompter = Prompter(tokenizer, location.generation_config())
    rows = prepare(
        examples, prompter, options.max_length or location.config().max_position_embeddings
    )
    held_out = int(len(rows) * options.eval_split)
    arguments, this_run = training_arguments(options, evaluates=held_out > 0), describe_run(options)
    resume = arguments.resume_from_checkpoint or checkpoint_to_resume(options.out, this_run)
    random.Random(arguments.seed).shuffle(rows)
    report(f"Training on {len(rows) - held_out} examples, evaluating on {held_out}.")

    set_seed(arguments.seed)
    model = load_for_training(options, location)
    if arguments.should_save:
        with staged(options.out) as folder:
            (folder / RECEIPT).write_text(json.dumps(this_run, indent=2))
    trainer = Trainer(
        model=model,
        args=arguments,
        data_collator=DataCollatorWithFlattening(),  # one row with no padding; positions restart
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out] or None,
        processing_class=tokenizer,
    )
    if resume:
        report(f"Resuming from {resume}.")
    trainer.train(resume_from_checkpoint=resume)
    with staged(options.out) as folder:
        trainer.save_model(str(folder))
    trainer.save_state()
    report(f"Wrote {options.out}")
