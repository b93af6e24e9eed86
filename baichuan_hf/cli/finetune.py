"""`baichuan-hf finetune`: a thin layer on `Trainer`, or on TRL's for preferences."""

import copy
import random
from argparse import Namespace
from pathlib import Path

from accelerate.utils import get_cpu_distributed_information
from huggingface_hub import HfApi
from peft import LoraConfig
from torch import nn
from torch.utils.data import Subset
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments, set_seed

from ..data.files import ExampleFile
from ..data.labels import Rows, tokenize_file
from ..internals.transformers_api import use_one_gpu
from ..model.files import staged
from ..training import receipts
from ..training.arguments import Arguments
from ..training.card import write_card
from ..weights.adapters import with_new_adapter
from ..weights.location import check_apart
from .console import report
from .models import Checkpoint

DEFAULT_RANK, DEFAULT_SPLIT = 16, 0.02
LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets")


def check_options(options: Namespace, checkpoint: Checkpoint, arguments: Arguments) -> None:
    checkpoint.check_is_language_model()
    given = [name for name in LORA_OPTIONS if getattr(options, name) is not None]
    if given and (options.full or checkpoint.adapter):
        reason = "--full trains none" if options.full else f"{options.model} has its own settings"
        raise ValueError(f"--{given[0].replace('_', '-')} is for a new adapter, and {reason}.")
    if options.full and options.quantize:
        raise ValueError("Quantized weights cannot be tuned. Leave out --full to tune an adapter.")
    if checkpoint.yarn_note and not options.full:
        raise ValueError(
            "An adapter cannot record that its base needs YaRN. Write such a base first, with"
            f" `baichuan-hf convert MODEL LONG --context {options.context}`, and tune that."
        )
    if options.eval_data and options.eval_split:
        raise ValueError("Give either --eval-data or --eval-split.")
    if arguments.asked.do_eval is False and (options.eval_data or options.eval_split):
        raise ValueError("--do_eval false leaves no use for --eval-data or --eval-split.")


def read_rows(file: ExampleFile, checkpoint: Checkpoint, limit: int | None) -> Rows:
    config = checkpoint.config
    rows, notes = tokenize_file(
        file, checkpoint.prompter, limit or config.context_length, config.vocab_size
    )
    report(*notes)
    return rows


def describe_run(options: Namespace) -> dict:
    """Every option but OUT. Files stand for their contents."""
    run = {name: value for name, value in vars(options).items() if name != "out"}
    run |= {
        name: receipts.digest([value]) for name, value in run.items() if isinstance(value, Path)
    }
    split = DEFAULT_SPLIT if options.eval_split is None else options.eval_split
    return run | {"lora_rank": options.lora_rank or DEFAULT_RANK, "eval_split": split}


def weights_digest(checkpoint: Checkpoint) -> str:
    files = checkpoint.location.files()
    return receipts.digest(
        f for f in files if f.suffix in (".bin", ".safetensors") or f.name == "config.json"
    )


def load_for_training(options: Namespace, checkpoint: Checkpoint, is_on_cuda: bool) -> nn.Module:
    # An optimizer's small steps would vanish in 16-bit weights. PEFT keeps adapters in float32.
    dtype = "float32" if options.full and options.dtype == "auto" else checkpoint.dtype(is_on_cuda)
    model = checkpoint.load_base(options.quantize, dtype=dtype, dequantize=options.full)
    adapter, is_llama = checkpoint.adapter, checkpoint.location.is_llama()
    if options.full:
        return (adapter.put_on(model).merge_and_unload() if adapter else model).requires_grad_()
    if adapter is not None:
        tuned = adapter.put_on(model, is_trainable=True, for_llama=is_llama)
    else:
        names = [f".{name}" for name, module in model.named_modules() if hasattr(module, "weight")]
        for target in options.lora_targets or ():
            if not any(name.endswith(f".{target}") for name in names):
                raise ValueError(
                    f"--lora-targets names {target}, which the model lacks. Q, K and V are W_pack."
                )
        rank = options.lora_rank or DEFAULT_RANK
        settings = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=options.lora_alpha or 2 * rank,
            lora_dropout=options.lora_dropout or 0.0,
            target_modules=options.lora_targets or "all-linear",
        )
        tuned = with_new_adapter(model, settings, is_llama)
    tuned.active_peft_config.revision = checkpoint.location.base.revision
    return tuned


def build_trainer(
    model: nn.Module, arguments: TrainingArguments, parts: list[Subset], checkpoint: Checkpoint
) -> Trainer:
    common = {"model": model, "args": arguments, "processing_class": checkpoint.tokenizer}
    if "labels" in parts[0][0]:
        collator = DataCollatorWithFlattening()  # one row with no padding; positions restart
        return Trainer(
            **common, data_collator=collator, train_dataset=parts[0], eval_dataset=parts[1] or None
        )
    from datasets import Dataset

    from ..internals.trl_api import TokenizedDPOTrainer

    train, held = (
        Dataset.from_list([part[i] for i in range(len(part))]) if part else None for part in parts
    )
    reference = copy.deepcopy(model) if checkpoint.options.full else None
    return TokenizedDPOTrainer(
        **common, ref_model=reference, train_dataset=train, eval_dataset=held
    )


def save(trainer: Trainer, out: Path) -> None:
    if trainer.is_fsdp_enabled:  # with a sharded state dict, `save_model` writes nothing
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    if "ref" in getattr(trainer.model, "peft_config", ()):  # TRL's frozen copy of the adapter
        trainer.model.delete_adapter("ref")
    pushes, trainer.args.push_to_hub = trainer.args.push_to_hub, False  # `upload` does that
    with staged(out, superseded=r"model.*\.safetensors(\.index\.json)?") as folder:
        trainer.save_model(str(folder))
        if trainer.args.should_save and not any(folder.glob("*.safetensors")):
            raise RuntimeError(f"Trainer saved no weights. The run's checkpoints are in {out}.")
    trainer.args.push_to_hub = pushes


def upload(trainer: Trainer, out: Path) -> None:
    if trainer.push_in_progress is not None:
        trainer.push_in_progress.wait_until_done()
    HfApi(token=trainer.args.hub_token).upload_folder(
        repo_id=trainer.hub_model_id,
        folder_path=out,
        revision=trainer.args.hub_revision,
        commit_message="End of training",
        ignore_patterns=[".*", "checkpoint-*", receipts.RECEIPT],
    )


def run(options: Namespace) -> None:
    paths = [path for path in (options.data, options.eval_data) if path]
    files = [ExampleFile(path, options.encoding, options.skip_bad_records) for path in paths]
    is_dpo, out = files[0].has_preferences, options.out
    if files[-1].has_preferences != is_dpo:
        raise ValueError('Only one of DATA and --eval-data has "chosen" and "rejected".')
    report(*(note for file in files for note in file.notes))
    unfinished, checkpoint = Arguments(options, is_dpo), Checkpoint(options)
    check_options(options, checkpoint, unfinished)
    check_apart([*checkpoint.location.files(), *paths, options.chat_template], out)
    this_run, resume = describe_run(options), unfinished.asked.resume_from_checkpoint
    if not resume:
        receipts.check_same_run(out, this_run)

    rows, *others = (read_rows(file, checkpoint, options.max_length) for file in files)
    random.Random(unfinished.asked.seed).shuffle(order := list(range(len(rows))))
    holds_out = not others and unfinished.asked.do_eval is not False
    count = int(len(rows) * this_run["eval_split"]) if holds_out else 0
    held = Subset(others[0], range(len(others[0]))) if others else Subset(rows, order[:count])
    parts = [Subset(rows, order[count:]), held]
    processes = get_cpu_distributed_information().world_size
    arguments = unfinished.finished(len(parts[0]), len(held), processes)
    if arguments.n_gpu > 1:  # DataParallel cannot split a batch that is packed into one row
        report(
            f"Using one of {arguments.n_gpu} GPUs. To use them all, start with `accelerate launch`."
        )
        use_one_gpu(arguments)

    set_seed(arguments.seed)
    model = load_for_training(options, checkpoint, arguments.device.type == "cuda")
    this_run["weights"] = weights_digest(checkpoint)
    if not resume:
        receipts.check_same_run(out, this_run)
        if receipts.is_finished(out):
            return report(f"{out} holds this run, finished. Nothing was changed.")
        resume = receipts.checkpoint_to_resume(out)
    report(f"Training on {len(parts[0])} examples, evaluating on {len(held)}.")
    trainer = build_trainer(model, arguments, parts, checkpoint)
    trainer.accelerator.wait_for_everyone()
    if arguments.should_save:
        receipts.write_receipt(out, this_run)
        (out / receipts.STATE).unlink(missing_ok=True)
    report(resume and f"Resuming from {resume}.")
    trainer.train(resume_from_checkpoint=resume)
    save(trainer, out)
    if arguments.should_save:
        method = ("full" if options.full else "LoRA") + (" DPO" if is_dpo else " fine-tuning")
        facts = {"data": options.data.name, "examples": len(parts[0]), "held out": len(held)}
        write_card(out, trainer, checkpoint.location.base.name, method, facts)
    if arguments.push_to_hub and trainer.is_world_process_zero():
        upload(trainer, out)
    trainer.save_state()
    report(f"Wrote {out}")
