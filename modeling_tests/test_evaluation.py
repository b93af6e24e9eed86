"""lm-evaluation-harness, on a small task written for this test."""

import json

import pytest

from baichuan_hf.tools.cli import main

lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = [
    ("The capital of Italy is", ["Rome", "Oslo", "Lima"], 0),
    ("Bees make", ["wool", "honey", "glass"], 1),
    ("Seven times eight is", ["54", "58", "56"], 2),
    ("Frozen water is called", ["ice", "steam", "sand"], 0),
    ("The planet closest to the Sun is", ["Venus", "Mercury", "Mars"], 1),
    ("The number of legs on a spider is", ["six", "ten", "eight"], 2),
]


def test_converted_model_scores_as_llama_does(smol, tmp_path):
    rows = [{"question": q, "choices": choices, "label": label} for q, choices, label in QUESTIONS]
    (tmp_path / "facts.json").write_text(json.dumps(rows))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    main(["convert", smol, str(tmp_path / "converted")])
    ours, llama = (
        lm_eval.simple_evaluate(
            "hf", {"pretrained": name, "dtype": "float32"}, [dict(task)], device="cpu", batch_size=4
        )
        for name in (str(tmp_path / "converted"), smol)
    )
    assert ours["results"]["facts"]["acc,none"] == llama["results"]["facts"]["acc,none"] > 1 / 3
    got, want = (
        [p for s in run["samples"]["facts"] for p, _ in s["filtered_resps"]]
        for run in (ours, llama)
    )
    assert got == pytest.approx(want, abs=1e-3)
