"""`baichuan-hf evaluate`."""

import gc
import json
import math
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.exams import Exam, is_exam
from ..data.files import ExampleFile
from ..data.labels import tokenize_file
from ..data.passages import Passage, Questions, labelled, windows
from ..generation.scoring import Head, Scores, hidden_states, take_head
from ..model.files import staged
from ..weights.location import check_apart
from .console import progress, report
from .models import Checkpoint

# These describe MODEL alone. The other options hold for both models.
ONLY_FOR_MODEL = ("quantize", "revision", "base")
COUNTS = ("tokens", "questions")
MEASURES = ("loss", "perplexity", "accuracy", "mean_subject_accuracy", "kl", "top1_agreement")


def predictions(
    checkpoint: Checkpoint, passages: list[Passage]
) -> Iterator[tuple[Head, np.ndarray, Tensor]]:
    model = checkpoint.load()
    head, total = take_head(model), sum(len(passage.places) for passage in passages)
    with progress(Path(checkpoint.options.model).name, "prediction", total=total) as bar:
        for indices, hidden in hidden_states(model, passages, bar.update):
            yield head, indices, hidden


@torch.no_grad()
def score(checkpoint: Checkpoint, other: Checkpoint | None, passages: list[Passage]) -> Scores:
    """The other model runs first, and leaves only its head and, on disk, its hidden states."""
    scores = Scores(np.concatenate([passage.targets for passage in passages]))
    with tempfile.TemporaryFile() as file:
        rows, other_head = np.zeros(len(scores.targets), np.int64), None
        row_bytes = 4 * other.config.hidden_size if other else 0
        for other_head, indices, hidden in predictions(other, passages) if other else ():  # noqa: B007
            rows[indices] = file.tell() // row_bytes + np.arange(len(indices))
            file.write(hidden.numpy().tobytes())
        gc.collect()
        for head, indices, hidden in predictions(checkpoint, passages):
            reference = None
            if other_head is not None:
                data = bytearray()
                for row in rows[indices].tolist():
                    file.seek(row * row_bytes)
                    data += file.read(row_bytes)
                states = torch.frombuffer(data, dtype=torch.float32).view(len(indices), -1)
                reference = other_head.logprobs(states)
            scores.add(indices, head.logprobs(hidden), reference)
    if not (np.isfinite(scores.logprobs).all() and np.isfinite(scores.kl).all()):
        raise RuntimeError("The model's outputs hold NaN or infinity. Try --dtype float32.")
    return scores


def mean(name: str, values: np.ndarray, sizes: list[int] | None = None) -> dict:
    """The mean and its standard error. Values within a passage are not independent, so given the
    passages' `sizes`, and more than one of them, the error is taken between passages."""
    values = values.astype(np.float64).ravel()
    counts = np.array(sizes if sizes and len(sizes) > 1 else [1] * len(values))
    deviations = np.add.reduceat(values - values.mean(), counts.cumsum() - counts)
    groups, error = len(counts), None
    if groups > 1:
        error = math.sqrt(np.square(deviations).sum() * groups / (groups - 1)) / len(values)
    return {name: values.mean().item(), f"{name}_stderr": error}


def language_results(logprobs: np.ndarray, sizes: list[int]) -> dict:
    results = {"tokens": len(logprobs)} | mean("loss", -logprobs, sizes)
    perplexity, error = math.exp(min(results["loss"], 700)), results["loss_stderr"]
    return results | {"perplexity": perplexity, "perplexity_stderr": error and perplexity * error}


def exam_results(exam: Exam, choices: np.ndarray) -> dict:
    answers = [q.answer for subject in exam.subjects.values() for q in subject.questions]
    ends = np.cumsum([len(subject.questions) for subject in exam.subjects.values()])
    parts = np.split(is_right := choices == answers, ends[:-1])
    subjects = {
        name: {"questions": len(part)} | mean("accuracy", part)
        for name, part in zip(exam.subjects, parts, strict=True)
    }
    by_subject = np.mean([subject["accuracy"] for subject in subjects.values()]).item()
    overall = {"questions": len(answers)} | mean("accuracy", is_right)
    return overall | {"mean_subject_accuracy": by_subject, "subjects": subjects}


def figure(results: dict, name: str) -> str:
    value, error = results[name], results.get(f"{name}_stderr")
    if isinstance(value, int):
        return str(value)
    digits = 6 if name == "kl" else 4
    return f"{value:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def print_table(results: dict) -> None:
    subjects = results.get("subjects", {})
    rows = {
        f"{name} ({own['questions']})": figure(own, "accuracy") for name, own in subjects.items()
    }
    rows |= {name: figure(results, name) for name in COUNTS + MEASURES if name in results}
    other = results.get("against", {})
    rows |= {f"other's {name}": figure(other, name) for name in MEASURES if name in other}
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def comparable(options: Namespace, checkpoint: Checkpoint) -> Checkpoint | None:
    if options.against is None:
        return None
    changes = dict.fromkeys(ONLY_FOR_MODEL) | {"model": options.against}
    other = Checkpoint(Namespace(**vars(options) | changes))
    has_same_size = other.config.vocab_size == checkpoint.config.vocab_size
    if not has_same_size or other.tokenizer.get_vocab() != checkpoint.tokenizer.get_vocab():
        raise ValueError(f"{options.model} and {options.against} have different vocabularies.")
    return other


def run(options: Namespace) -> None:
    path, encoding, is_text = options.data, options.encoding, options.data.suffix.lower() == ".txt"
    exam = file = None
    if not is_text and is_exam(path, encoding):
        exam = Exam(path, options.dev, options.shots, encoding, options.skip_bad_records)
    elif options.shots or options.dev:
        raise ValueError(
            f"--shots and --dev are for multiple-choice questions, which {path} lacks."
        )
    elif not is_text:
        file = ExampleFile(path, encoding, options.skip_bad_records)
    if options.dev and not options.shots:
        raise ValueError("--dev has no effect without --shots.")
    report(*(exam.notes if exam else file.notes if file else ()))
    checkpoint = Checkpoint(options)
    other, config = comparable(options, checkpoint), checkpoint.config
    if options.json:
        inputs = [path, options.chat_template, *(exam.files if exam else ())]
        inputs += checkpoint.location.files() + (other.location.files() if other else [])
        check_apart(inputs, options.json)

    reading = (checkpoint.prompter, options.max_length or config.context_length, config.vocab_size)
    if exam:
        passages = (questions := Questions(exam, options.shots, *reading)).passages
        if questions.shortened:
            report(f"{questions.shortened} prompts have fewer examples, to fit.")
    elif file:
        rows, notes = tokenize_file(file, *reading)
        passages = labelled(rows)
        report(*notes)
    else:
        passages = windows(path, encoding, *reading)
    scores, sizes = score(checkpoint, other, passages), [len(each.places) for each in passages]

    def results_of(logprobs: np.ndarray) -> dict:
        if exam:
            return exam_results(exam, questions.choices(logprobs))
        return language_results(logprobs, sizes)

    results = results_of(scores.logprobs)
    if other:
        results |= mean("kl", scores.kl, sizes) | mean("top1_agreement", scores.agrees, sizes)
        results["against"] = results_of(scores.other_logprobs)
    print_table(results)
    if options.json:
        text = json.dumps(results, indent=2, ensure_ascii=False)
        with staged(options.json.parent) as folder:
            (folder / options.json.name).write_text(text, "utf-8")
