"""`Trainer`'s arguments for `finetune`: its defaults, and what the user passes through."""

import math
import sys
from argparse import Namespace

import torch
from transformers import HfArgumentParser, TrainingArguments

LEAST_POINTS = 20  # in the curve of the losses, where there are that many steps


def has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


class Arguments:
    """Parsed at once, so that a mistake shows before any data is read."""

    def __init__(self, options: Namespace, is_dpo: bool) -> None:
        if is_dpo:
            from trl import DPOConfig
        self.given, self.out = options.trainer_arguments, str(options.out)
        self.parser = HfArgumentParser(
            DPOConfig if is_dpo else TrainingArguments, prog="baichuan-hf finetune"
        )
        self.parser.set_defaults(
            output_dir=self.out,
            do_train=True,
            learning_rate=(2e-5 if options.full else 2e-4) / (10 if is_dpo else 1),
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            save_steps=0.1,
            save_total_limit=2,
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=torch.cuda.is_available(),
            disable_tqdm=not sys.stderr.isatty(),
            **dict.fromkeys(("do_eval", "eval_strategy", "logging_steps", "bf16", "fp16")),
            **{"max_length": None} if is_dpo else {},
        )
        self.asked = asked = self.parser.parse_args(self.given)
        if asked.output_dir != self.out:
            raise ValueError("OUT is the output folder: leave out --output_dir.")
        if not asked.do_train or asked.do_predict:
            raise ValueError(
                "finetune only trains, so it takes neither --do_train false nor --do_predict."
                " Use `baichuan-hf evaluate` or `baichuan-hf generate`."
            )

    def finished(self, examples: int, held_out: int, processes: int) -> TrainingArguments:
        asked = self.asked
        if not held_out and (asked.do_eval or asked.eval_strategy not in (None, "no")):
            raise ValueError(
                "No example is held out to evaluate on. Raise --eval-split, or give --eval-data."
            )
        batch = asked.per_device_train_batch_size * asked.gradient_accumulation_steps * processes
        steps = (
            asked.max_steps
            if asked.max_steps > 0
            else math.ceil(examples / batch) * asked.num_train_epochs
        )
        mixes = torch.cuda.is_available() and not (asked.use_cpu or asked.bf16 or asked.fp16)
        self.parser.set_defaults(
            do_eval=bool(held_out),
            eval_strategy="no" if not held_out else "steps" if asked.eval_steps else "epoch",
            logging_steps=max(1, min(10, int(steps) // LEAST_POINTS)),
            bf16=mixes and has_bfloat16(),
            fp16=mixes and not has_bfloat16(),
        )
        return self.parser.parse_args_into_dataclasses(self.given, look_for_args_file=False)[0]
