"""What a `finetune` run was started with, so that only the same run resumes in its folder."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from ..model.files import read_json, staged

RECEIPT = "finetune.json"
STATE = "trainer_state.json"  # Trainer writes this file last, in a checkpoint and at the end


def digest(files: Iterable[Path]) -> str:
    digests = []
    for path in sorted(files):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )


def checkpoints(out: Path) -> dict[Path, dict]:
    """The checkpoints that were written to their end, with their states."""
    states = {}
    for file in out.glob(f"checkpoint-*/{STATE}"):
        try:
            states[file.parent] = read_json(file)
        except OSError:
            continue
    return states


def is_finished(out: Path) -> bool:
    return (out / STATE).exists()


def check_same_run(out: Path, run: dict) -> None:
    """`out` must be empty, or hold this run, or one that ended before it saved anything."""
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / RECEIPT).exists()):
        raise OSError(f"{out} holds something else. Choose a new or empty folder.")
    if not (checkpoints(out) or is_finished(out) or any(out.glob("*.safetensors"))):
        return
    earlier = {"weights": run.get("weights")} | read_json(out / RECEIPT)  # format 1 has no digest
    if changed := [name for name in run if (earlier.get(name) or None) != (run[name] or None)]:
        raise OSError(
            f"{out} holds a run with other settings ({', '.join(changed)}). Choose a new folder,"
            " or go on regardless with --resume_from_checkpoint FOLDER."
        )


def checkpoint_to_resume(out: Path) -> str | None:
    """Not one from the last step: `Trainer` would take another step from there."""
    steps = {
        state["global_step"]: str(folder)
        for folder, state in checkpoints(out).items()
        if state["global_step"] < state["max_steps"]
    }
    return steps[max(steps)] if steps else None


def write_receipt(out: Path, run: dict) -> None:
    with staged(out) as folder:
        (folder / RECEIPT).write_text(json.dumps(run, indent=2))
