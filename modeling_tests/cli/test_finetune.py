import json
import math
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baichuan_hf.cli import finetune

from ..helpers import (
    SAVED,
    assert_close,
    assistant,
    command,
    contents,
    logits,
    saved,
    start_command,
    tiny_model,
    user,
    wait_until,
    write_lines,
)

FAST = ["--use_cpu", "--learning_rate", "0.01"]
ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def data(tmp_path):
    rows = [{"messages": [user(f"ab {i}"), assistant("cd " * (1 + i % 5))]} for i in range(16)]
    return write_lines(tmp_path / "data.json", rows)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def logged(out, key):
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def test_long_examples_are_reported(tiny_folder, tmp_path, out, capsys):
    rows = [{"text": "1"}, {"text": "1" * 30}, {"instruction": "1" * 30, "output": "1"}]
    command(
        "finetune",
        tiny_folder,
        write_lines(tmp_path / "data", rows),
        out,
        "--max-length",
        20,
        *FAST,
    )
    notes = capsys.readouterr().err
    assert "1 of 3 examples exceed 20 tokens and were cut to that length: records 2." in notes
    assert "left out, as no answer fits: records 3." in notes


@pytest.mark.parametrize("mode", [[], ["--full"]], ids=["lora", "full"])
def test_chat_and_convert_take_the_output(tiny_folder, data, tmp_path, out, mode, capsys):
    command("finetune", tiny_folder, data, out, "--eval-split", 0.25, *mode, *FAST)
    first, *_, last = logged(out, "eval_loss")
    assert last < first
    command("convert", out, merged := tmp_path / "merged")
    assert_close(*(logits(AutoModelForCausalLM.from_pretrained(x)) for x in (out, merged)))
    answers = []
    for folder in (out, merged, tiny_folder):
        capsys.readouterr()
        command("chat", folder, "--prompt", "ab 1")
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]

    with pytest.raises(SystemExit, match="other settings"):
        command("finetune", tiny_folder, data, out)
    with pytest.raises(SystemExit, match="holds something else"):
        command("finetune", tiny_folder, data, merged)


def test_a_short_run_leaves_a_curve_a_plot_and_a_card(tiny_folder, data, out):
    options = ["--eval-data", data, "--lora-alpha", 5, "--lora-dropout", 0.1]
    command("finetune", tiny_folder, data, out, *options, *FAST)
    assert (len(logged(out, "loss")), len(logged(out, "eval_loss"))) == (12, 3)
    settings = json.loads((out / "adapter_config.json").read_text())
    assert (settings["lora_alpha"], settings["lora_dropout"]) == (5, 0.1)
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    card = (out / "README.md").read_text()
    assert f"| last evaluation loss | {logged(out, 'eval_loss')[-1]:.4f} |" in card
    assert "More Information Needed" not in card
    assert str(tiny_folder) not in card


def test_an_adapter_is_tuned_further(tiny_folder, data, tmp_path, out):
    command("finetune", tiny_folder, data, out, *FAST)
    command("finetune", out, data, tmp_path / "more", *FAST)
    assert logged(tmp_path / "more", "loss")[0] < logged(out, "loss")[0] - 1
    with pytest.raises(SystemExit, match="--lora-rank is for a new adapter"):
        command("finetune", out, data, tmp_path / "other", "--lora-rank", 4)


@pytest.mark.parametrize("mode", [[], ["--full"], ["--quantize", 8]], ids=str)
def test_preferences_train_by_dpo(tiny_folder, tmp_path, out, mode, capsys):
    rows = [{"prompt": f"ab {i}", "chosen": "cd", "rejected": "ef ef"} for i in range(8)]
    data = write_lines(tmp_path / "data", rows)
    command("finetune", tiny_folder, data, out, *mode, "--eval-data", data, *FAST)
    losses = logged(out, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.01)
    assert losses[-1] < 0.3
    results = []
    for folder in (tiny_folder, out):
        command("evaluate", folder, data, "--json", tmp_path / "result")
        results.append(json.loads((tmp_path / "result").read_text()))
    assert results[1]["loss"] < results[0]["loss"]
    if not mode:  # the sum of the chosen answers' log-probabilities, as TRL found it
        want = -results[1]["loss"] * results[1]["tokens"] / len(rows)
        assert logged(out, "eval_logps/chosen")[-1] == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--do_train false --do_eval true", "finetune only trains"),
        ("--do_eval true --eval-split 0", "No example is held out"),
        ("--full --lora-rank 4", "--full trains none"),
        ("--full --quantize 8", "Quantized weights cannot be tuned"),
        ("--lora-targets q_proj", "q_proj, which the model lacks"),
        ("--context 999", "cannot record that its base needs YaRN"),
        ("--output_dir elsewhere", "OUT is the output folder"),
    ],
)
def test_options_that_would_be_ignored_are_refused(tiny_folder, data, out, options, message):
    with pytest.raises(SystemExit, match=message):
        command("finetune", tiny_folder, data, out, *options.split())
    assert not list(out.glob("*"))


def test_a_finished_run_is_left_as_it_is(tiny_folder, data, out, capsys):
    line = ["finetune", tiny_folder, data, out, "--max_steps", 4, *FAST]
    command(*line)
    before = contents(out)
    command(*line)
    assert "Nothing was changed" in capsys.readouterr().err
    assert contents(out) == before

    (out / "trainer_state.json").unlink()  # as if it was killed after its last checkpoint
    command(*line)
    assert (out / ADAPTER).read_bytes() == before[out / ADAPTER]


def test_a_run_does_not_resume_on_other_weights(tiny_folder, data, tmp_path, out):
    shutil.copytree(tiny_folder, base := tmp_path / "base")
    command(*(line := ["finetune", base, data, out, "--max_steps", 4, *FAST]))
    (out / "trainer_state.json").unlink()
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.norm.weight.data = model.model.norm.weight * 2
    model.save_pretrained(base)
    with pytest.raises(SystemExit, match=r"other settings \(weights\)"):
        command(*line)


def test_a_run_that_failed_at_once_does_not_block_its_folder(tiny_folder, data, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("transformers.Trainer.training_step", lambda *_: 1 / 0)
        command("finetune", tiny_folder, data, out, *FAST)
    command("finetune", tiny_folder, data, out, "--lora-rank", 2, "--max_steps", 1, *FAST)
    assert (out / ADAPTER).exists()


def test_killed_and_resumed_it_ends_the_same(tiny_folder, data, tmp_path, capsys):
    def line(out):
        return ["finetune", tiny_folder, data, tmp_path / out, "--max_steps", 100, *FAST]

    with start_command(*line("killed"), stdout=subprocess.DEVNULL) as run:
        wait_until(
            lambda: run.poll() is not None or (tmp_path / "killed" / "checkpoint-30").exists()
        )
        run.kill()
    assert not (tmp_path / "killed" / ADAPTER).exists()
    command(*line("killed"))
    assert "Resuming from" in capsys.readouterr().err
    command(*line("whole"))
    adapters = [load_file(tmp_path / out / ADAPTER) for out in ("killed", "whole")]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)


def test_a_run_of_format_1_opens_resumes_and_converts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(SAVED / "finetune-format-1", folder := tmp_path / "old"))
    want = json.loads((folder / "expected.json").read_text())
    for name, stamp in json.loads((folder / "merged" / "conversion.json").read_text()).items():
        if (folder / "merged" / name).exists():  # Git does not keep the files' times
            os.utime(folder / "merged" / name, ns=(stamp, stamp))

    def check():
        command("convert", "run", "merged")
        got = logits(AutoModelForCausalLM.from_pretrained("merged"), torch.tensor([want["ids"]]))
        assert_close(got[0, -1], torch.tensor(want["logits"]))

    check()
    line = "base data.jsonl run --lora-rank 2 --use_cpu --learning_rate 0.01"
    line += " --max_steps 6 --save_steps 3"
    command("finetune", *line.split())
    assert "Nothing was changed" in capsys.readouterr().err
    for name in (ADAPTER, "trainer_state.json"):
        (folder / "run" / name).unlink()
    command("finetune", *line.split())
    assert "Resuming from run/checkpoint-3" in capsys.readouterr().err
    check()


def test_several_gpus_without_a_launcher_use_one(tiny_folder, data, out, monkeypatch, capsys):
    finished = finetune.Arguments.finished

    def with_two_gpus(*args):
        arguments = finished(*args)
        arguments._n_gpu = 2
        return arguments

    monkeypatch.setattr(finetune.Arguments, "finished", with_two_gpus)
    command("finetune", tiny_folder, data, out, *FAST)
    assert "Using one of 2 GPUs" in capsys.readouterr().err
    assert len(logged(out, "loss")) == 12


def test_a_save_that_writes_nothing_is_an_error(tiny_folder, data, out, monkeypatch):
    monkeypatch.setattr("transformers.Trainer.save_model", lambda *args, **kwargs: None)
    with pytest.raises(SystemExit, match="Trainer saved no weights"):
        command("finetune", tiny_folder, data, out, "--save_strategy", "no", *FAST)


def test_a_tokenizer_larger_than_the_model_is_named(tokenizer, data, tmp_path, out):
    with pytest.raises(SystemExit, match="the model has only 300 tokens"):
        command(
            "finetune", saved(tmp_path / "base", tiny_model(vocab_size=300), tokenizer), data, out
        )
