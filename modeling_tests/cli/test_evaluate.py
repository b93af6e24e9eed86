import csv
import json
import math
import random

import pyarrow
import pytest
import torch
import torch.nn.functional as F
from pyarrow import parquet
from transformers import AutoModelForCausalLM

from ..helpers import assistant, command, logits, saved, tiny_model, user, write_lines

CHATS = [[user(f"ab {i}" * 9), assistant("cd " * (1 + 9 * i))] for i in range(6)]
HEAD = "The following are multiple choice questions (with answers) about {}.\n\n"


@pytest.fixture
def model(tiny_folder):
    return AutoModelForCausalLM.from_pretrained(tiny_folder)


@pytest.fixture
def evaluate(tiny_folder, tmp_path):
    def run(*args, model=tiny_folder):
        command("evaluate", model, *args, "--json", tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return run


def answer_logprobs(model, tokenizer):
    """For each token of the answers, and its end token: the model's distribution, and the token."""
    rows, targets = [], []
    for chat in CHATS:
        row = tokenizer.apply_chat_template(
            chat, return_tensors="pt", return_assistant_tokens_mask=True
        )
        is_answer = row.assistant_masks[0, 1:].bool()
        rows.append(logits(model, row.input_ids)[0, :-1][is_answer].log_softmax(-1))
        targets.append(row.input_ids[0, 1:][is_answer])
    return torch.cat(rows), torch.cat(targets)


def test_loss_and_divergence_equal_a_direct_computation(
    evaluate, model, tokenizer, tmp_path, path, capsys
):
    other = tiny_model("alibi", seed=1)
    data = write_lines(tmp_path / "data", [{"messages": chat} for chat in CHATS])
    got = evaluate(data, "--against", saved(tmp_path / "other", other, tokenizer))
    (ours, targets), (theirs, _) = (answer_logprobs(each, tokenizer) for each in (model, other))
    loss = F.nll_loss(ours, targets).item()
    want = {"tokens": len(targets), "loss": loss, "perplexity": math.exp(loss)}
    want["kl"] = F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    want["top1_agreement"] = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    assert {name: got[name] for name in want} == pytest.approx(want, rel=1e-5)
    assert got["against"]["loss"] == pytest.approx(F.nll_loss(theirs, targets).item(), rel=1e-5)
    assert f"{loss:.4f} ± {got['loss_stderr']:.4f}" in capsys.readouterr().out


def test_a_quantized_model_against_its_original(evaluate, tiny_folder, tmp_path):
    data = write_lines(tmp_path / "data", [{"messages": chat} for chat in CHATS])
    same, eight, four = (
        evaluate(data, "--against", tiny_folder, *options)
        for options in ([], ["--quantize", 8], ["--quantize", 4])
    )
    assert (same["kl"], same["top1_agreement"]) == (0, 1)
    assert 0 < eight["kl"] < four["kl"] / 10


def test_a_text_is_read_in_windows(evaluate, model, tokenizer, tmp_path):
    text = "".join(f"ab {i} 你好\n" for i in range(90))
    (tmp_path / "book.TXT").write_text(text, "gb18030", newline="\r\n")
    got = evaluate(tmp_path / "book.TXT", "--encoding", "gb18030")
    windows = torch.tensor([tokenizer.encode(text)]).split(256, dim=1)
    count = sum(ids.shape[1] - 1 for ids in windows)
    loss = sum(model(ids, labels=ids, num_items_in_batch=count).loss.item() for ids in windows)
    assert len(windows) > 2
    assert (got["tokens"], got["loss"]) == (count, pytest.approx(loss, rel=1e-5))


def questions(count, seed, word="ab"):
    rng = random.Random(seed)
    return [
        [f"{word} {rng.randrange(999)}", *map(str, rng.sample(range(99), 4)), rng.choice("ABCD")]
        for _ in range(count)
    ]


def write_exam(folder, layout, subjects):
    """`subjects` maps each name to its development and test questions."""
    for name, sets in subjects.items():
        for split, rows in zip(("dev", "val" if layout == "ceval" else "test"), sets, strict=True):
            if layout == "parquet":
                (folder / name).mkdir(parents=True, exist_ok=True)
                table = [
                    {"question": r[0], "choices": r[1:5], "answer": "ABCD".index(r[5])}
                    for r in rows
                ]
                parquet.write_table(
                    pyarrow.Table.from_pylist(table),
                    folder / name / f"{split}-00000-of-00001.parquet",
                )
                continue
            header = {
                "ceval": ["id", "question", *"ABCD", "answer"],
                "cmmlu": ["", "Question", *"ABCD", "Answer"],
            }
            rows = (
                rows
                if layout == "mmlu"
                else [header[layout], *([i, *row] for i, row in enumerate(rows))]
            )
            (folder / split).mkdir(parents=True, exist_ok=True)
            stem = name if layout == "cmmlu" else f"{name}_{split}"
            with (folder / split / f"{stem}.csv").open(
                "w", encoding="utf-8-sig", newline=""
            ) as file:
                csv.writer(file).writerows(rows)
    return folder


def asked(row, cue):
    return "\n".join(
        [row[0], *(f"{x}. {text}" for x, text in zip("ABCD", row[1:5], strict=True)), cue]
    )


@pytest.fixture
def long_folder(tokenizer, tmp_path):
    return saved(tmp_path / "long", tiny_model(initializer_range=0.5), tokenizer)


@pytest.mark.parametrize("layout", ["ceval", "cmmlu", "mmlu", "parquet"])
def test_exams_in_each_layout(evaluate, long_folder, tokenizer, tmp_path, layout, passes):
    subjects = {
        name: (questions(3, i, "你好"), questions(20 + i, 9 + i, "你好"))
        for i, name in enumerate(("law", "art"))
    }
    got = evaluate(write_exam(tmp_path / "exam", layout, subjects), "--shots", 2, model=long_folder)
    model, letters, right, read = (
        AutoModelForCausalLM.from_pretrained(long_folder),
        tokenizer.encode("ABCD"),
        {},
        0,
    )
    for name, (dev, test) in subjects.items():
        start = f"以下是中国关于{name}考试的单项选择题，请选出其中的正确答案。\n\n"
        start += "".join(f"{asked(row, '答案：')}{row[5]}\n" for row in dev[:2])
        prompts = [torch.tensor([tokenizer.encode(start + asked(row, "答案："))]) for row in test]
        chosen = ["ABCD"[logits(model, ids)[0, -1, letters].argmax()] for ids in prompts]
        right[name] = sum(letter == row[5] for letter, row in zip(chosen, test, strict=True))
        read += sum(ids.shape[1] for ids in prompts)
        assert got["subjects"][name]["accuracy"] == right[name] / len(test)
    assert got["accuracy"] == sum(right.values()) / 41
    assert 0 < sum(passes) < read / 2


def test_accuracy_equals_that_of_lm_evaluation_harness(evaluate, smol, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    dev, test = questions(2, 0, "Which is nearest to"), questions(40, 1, "Which is nearest to")
    exam = write_exam(tmp_path / "exam", "mmlu", {"easy_sums": (dev, test)})
    got = evaluate(exam, "--shots", 2, "--dtype", "float32", model=smol)
    start = HEAD.format("easy sums") + "".join(
        f"{asked(row, 'Answer:')} {row[5]}\n\n" for row in dev
    )
    rows = [{"text": start + asked(row, "Answer:"), "label": "ABCD".index(row[5])} for row in test]
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_lines(tmp_path / "sums.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    want = lm_eval.simple_evaluate(
        "hf", {"pretrained": smol, "dtype": "float32"}, [task], device="cpu"
    )
    want = want["results"]["sums"]
    assert (got["accuracy"], got["accuracy_stderr"]) == pytest.approx(
        (want["acc,none"], want["acc_stderr,none"])
    )


def test_refusals(evaluate, tmp_path):
    exam = write_exam(tmp_path / "exam", "ceval", {"law": (questions(1, 0), questions(3, 1))})
    data = write_lines(tmp_path / "data", [{"text": "ab cd"}])
    other = saved(tmp_path / "other", tiny_model(vocab_size=700))
    for args, message in (
        ([exam, "--shots", 2], "development set has 1"),
        ([data, "--shots", 2], "for multiple-choice questions"),
        ([data, "--against", other], "different vocabularies"),
    ):
        with pytest.raises(SystemExit, match=message):
            evaluate(*args)
