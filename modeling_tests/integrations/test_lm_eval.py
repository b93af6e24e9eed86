"""lm-evaluation-harness, on a small task written for this test."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..helpers import ROOT, logits, read_lines, run_python, write_lines
from ..server.serving import serving

lm_eval = pytest.importorskip("lm_eval")

ROWS = [
    {"question": f"ab {i} cd", "choices": ["ef", "你好", "12 3"], "label": i % 3} for i in range(6)
]


@pytest.fixture
def task(tmp_path):
    return {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(write_lines(tmp_path / "facts.jsonl", ROWS))}
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def assert_scores_are_the_models(samples, folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, want = AutoTokenizer.from_pretrained(folder), []
    for row in ROWS:
        for choice in row["choices"]:
            ids, start = (
                tokenizer.encode(f"{row['question']} {choice}"),
                len(tokenizer.encode(row["question"])),
            )
            logprobs = logits(model, torch.tensor([ids]))[0].log_softmax(-1)
            want.append(logprobs[range(start - 1, len(ids) - 1), ids[start:]].sum().item())
    got = [float(p) for sample in samples for p, _ in sample["filtered_resps"]]
    assert got == pytest.approx(want, abs=1e-3)


def test_the_manuals_command_on_a_published_folder(folder, task, tmp_path):
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    code = re.search(r'python -c "(.*lm_eval.*?)"', (ROOT / "docs" / "evaluation.md").read_text())[
        1
    ]
    options = (
        f"--model_args pretrained={folder},dtype=float32 --tasks facts --device cpu --log_samples"
    )
    run_python("-c", code, *options.split(), "--include_path", tmp_path, "--output_path", tmp_path)
    assert_scores_are_the_models(read_lines(next(tmp_path.rglob("samples_*"))), folder)


def test_scoring_through_the_server(tiny_folder, tokenizer, task):
    with serving(AutoModelForCausalLM.from_pretrained(tiny_folder), tokenizer) as (client, _):
        options = {"model": "tiny", "base_url": f"{client.base_url}completions", "batch_size": 4}
        options |= {"tokenizer": str(tiny_folder)}
        run = lm_eval.simple_evaluate("local-completions", options, [task])
    assert_scores_are_the_models(run["samples"]["facts"], tiny_folder)
