"""The model card and the plot of the losses that `finetune` leaves beside its result."""

import os
from pathlib import Path

from huggingface_hub import ModelCardData
from matplotlib.figure import Figure
from transformers import Trainer

from ..model.files import staged


def write_card(
    out: Path, trainer: Trainer, base: str, method: str, facts: dict[str, object]
) -> None:
    arguments, history = trainer.args, trainer.state.log_history
    curves = {
        title: [(entry["step"], entry[key]) for entry in history if key in entry]
        for title, key in (("training loss", "loss"), ("evaluation loss", "eval_loss"))
    }
    curves = {title: points for title, points in curves.items() if points}
    batch = (
        arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    )
    facts = facts | {
        "steps": trainer.state.global_step,
        "epochs": f"{trainer.state.epoch or 0:.3g}",
        "examples in a step": batch,
        "learning rate": arguments.learning_rate,
        "seed": arguments.seed,
        **{f"last {title}": f"{points[-1][1]:.4f}" for title, points in curves.items()},
    }
    is_local = os.path.isdir(base)  # a path means nothing to others, and may be private
    header = ModelCardData(
        base_model=None if is_local else base,
        library_name="peft" if (out / "adapter_config.json").exists() else "transformers",
        pipeline_tag="text-generation",
        tags=["baichuan-hf"],
    )
    name, origin = out.absolute().name, Path(base).name if is_local else base
    lines = [
        *("---", header.to_yaml(), "---", "", f"# {name}", ""),
        f"`{origin}`, tuned by {method} with `baichuan-hf finetune`. The base's licence applies.",
        *("", "```sh", f"baichuan-hf chat {name}", "```", "", "## Training", ""),
        *("| setting | value |", "| --- | --- |"),
        *(f"| {key} | {value} |" for key, value in facts.items()),
        *("", "![The losses by step](loss.png)", ""),
    ]
    with staged(out) as folder:
        (folder / "README.md").write_text("\n".join(lines), "utf-8")
        plot(curves).savefig(folder / "loss.png", dpi=120)


def plot(curves: dict[str, list[tuple[int, float]]]) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for title, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", label=title)
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    if curves:
        axes.legend()
    return figure
