"""Times the commands that read files: python -m scripts.benchmark_files [PART ...]

The part `exam` needs lm-evaluation-harness. Loading the model counts for every contender.
"""

import contextlib
import csv
import io
import json
import random
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from baichuan_hf.cli.main import run
from baichuan_hf.data.exams import Exam
from baichuan_hf.data.files import ExampleFile
from baichuan_hf.data.labels import tokenize_file
from baichuan_hf.model.chat import Prompter

from .benchmark_serving import SUBJECTS
from .measuring import (
    LARGE,
    SMALL,
    WORK,
    apart,
    peak_memory,
    print_header,
    print_row,
    prose,
    run_parts,
    seconds,
)

BUDGET, SHOTS = 64, 5
FORMS = ("What is {} made of?", "Name one use of {}.", "Describe the history of {}.", "Is {} old?")


def write_lines(path: Path, records: list[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def mixed_prompts() -> list[str]:
    """Questions with short and long answers, and every fourth a passage to summarize."""
    rng = random.Random(0)
    return [
        rng.choice(FORMS).format(rng.choice(SUBJECTS.split())) + f" (Question {i}.)"
        if i % 4
        else f"Summarize in a sentence: {prose(rng.randrange(100, 600), 700 * i)}"
        for i in range(200)
    ]


def llama_answers(batch: int) -> None:
    """Sorted by length, so that batches have little padding."""
    model = LlamaForCausalLM.from_pretrained(LARGE)
    tokenizer = AutoTokenizer.from_pretrained(LARGE, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in sorted(mixed_prompts(), key=len)]
    for start in range(0, len(chats), batch):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        model.generate(**inputs, max_new_tokens=BUDGET, do_sample=False)


def generate() -> None:
    print_header("200 prompts, SmolLM2-1.7B", "seconds")
    data = write_lines(WORK / "prompts.jsonl", [{"prompt": text} for text in mixed_prompts()])
    (out := WORK / "answers.jsonl").unlink(missing_ok=True)
    line = ["generate", LARGE, str(data), str(out), "--greedy", "--max-new-tokens", str(BUDGET)]
    print_row("baichuan-hf generate", seconds(lambda: run(line)))
    for batch in (25, 50):
        print_row(f"Llama, batches of {batch}", seconds(lambda batch=batch: llama_answers(batch)))


def write_exam(folder: Path) -> Path:
    """Two subjects of 25 questions in MMLU's layout, whose texts are passages of prose."""
    rng = random.Random(0)

    def text(length: int) -> str:
        return " ".join(prose(length, rng.randrange(100_000)).split())

    for subject in ("syntax", "semantics"):
        for split, count in (("dev", SHOTS), ("test", 25)):
            rows = [
                [text(160), *(text(30) for _ in "ABCD"), rng.choice("ABCD")] for _ in range(count)
            ]
            (folder / split).mkdir(parents=True, exist_ok=True)
            with (folder / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(rows)
    return folder


def exam() -> None:
    import lm_eval

    print_header("50 questions, 5 shots, SmolLM2-1.7B", "seconds", "accuracy")
    folder, results = write_exam(WORK / "exam"), WORK / "results.json"
    with contextlib.redirect_stdout(io.StringIO()):
        line = ["evaluate", LARGE, str(folder), "--shots", str(SHOTS), "--json", str(results)]
        own = seconds(lambda: run(line))
    print_row("baichuan-hf evaluate", own, str(json.loads(results.read_text())["accuracy"]))
    rows = [
        {"text": subject.prompt(question, SHOTS, False)[0], "label": question.answer}
        for subject in Exam(folder, None, SHOTS, None, False).subjects.values()
        for question in subject.questions
    ]
    files = {"data_files": {"test": str(write_lines(WORK / "exam.jsonl", rows))}}
    task = {"task": "exam", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": list("ABCD"), "doc_to_target": "label"}
    for batch in (1, 8):
        start, options = time.perf_counter(), {"pretrained": LARGE, "dtype": torch.bfloat16}
        scores = lm_eval.simple_evaluate(
            "hf", options, [dict(task)], batch_size=batch, device="cpu"
        )
        accuracy = str(scores["results"]["exam"]["acc,none"])
        print_row(f"harness with Llama, batches of {batch}", time.perf_counter() - start, accuracy)


def read_records(path: Path) -> None:
    prompter = Prompter(AutoTokenizer.from_pretrained(SMALL))
    with peak_memory() as peak:
        start = time.perf_counter()
        rows, _ = tokenize_file(ExampleFile(path), prompter, 4096, len(prompter.tokenizer))
        sizes = (path.stat().st_size, len(rows.numbers) * rows.numbers.itemsize, peak())
    print_row(f"{len(rows):,}", time.perf_counter() - start, *(size / 1e6 for size in sizes))


def records() -> None:
    print_header("records", "seconds", "file, MB", "ids and labels, MB", "peak, MB")
    text = prose(200_000)
    for count in (10_000, 100_000):
        rows = [
            {"instruction": text[i : i + 200], "output": f"{i} {text[-i - 500 :][:400]}"}
            for i in range(count)
        ]
        (path := WORK / "records.json").write_text(json.dumps(rows))
        apart(read_records, path)


if __name__ == "__main__":
    run_parts(__doc__, generate, exam, records)
