import json
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from baichuan_hf.prompts import Prompter
from baichuan_hf.tools.cli import main
from baichuan_hf.tools.data import read_examples, tokenize

from .helpers import (
    PUBLISHED,
    ROOT,
    assert_close,
    assistant,
    random_ids,
    read_lines,
    run_python,
    system,
    user,
)

CHAT = [system("s"), user("你好\nab"), assistant("cd")]
FORMS = [
    {"messages": CHAT},
    {
        "system": "s",
        "conversations": [{"from": "human", "value": "你好\nab"}, {"from": "gpt", "value": "cd"}],
    },
    {
        "System": "s",
        "Conversations": [{"From": "Human", "Value": "你好\nab"}, {"From": " GPT", "Value": "cd"}],
    },
    {"system": "s", "instruction": "你好", "input": "ab", "output": "cd", "text": "a copy"},
]
FAST = ["--use_cpu", "--learning_rate", "0.01", "--logging_steps", "1"]


@pytest.fixture
def data(tmp_path):
    rows = [{"messages": [user(f"ab {i}"), assistant("cd " * (1 + i % 5))]} for i in range(16)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    return tmp_path / "data.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["list", "lines"])
def test_every_form_reads_the_same_however_it_was_saved(tmp_path, encoding, layout):
    lines = "\n\n".join(json.dumps(form, ensure_ascii=False) for form in FORMS) + "\n \n"
    text = lines if layout == "lines" else json.dumps(FORMS, indent=2)
    (tmp_path / "data").write_text(text, encoding=encoding, newline="\r\n")
    assert read_examples(tmp_path / "data") == [CHAT] * len(FORMS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "record 2: .*unknown role 'robot'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "record 2: turns must alternate"),
        (b'{"instruction": "a", "output": 5}', 'record 2: "output" is not text'),
        (b'{"question": "a"}', "record 2: it has none of"),
        (b'"a"', "record 2: expected an object"),
        (b'{"text": "a",}', "line 2: not JSON"),
        ('{"text": "你好"}'.encode("gbk"), "line 2: not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_bad_record_stops_the_run_before_the_model_loads(tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(SystemExit, match=f"bad.jsonl.*{message}"):
        main(["finetune", "no-such-model", str(tmp_path / "bad.jsonl"), str(tmp_path / "out")])


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publisher's sample conversations")
def test_ids_and_labels_are_the_publishers(published_tokenizer):
    rows = [
        tokenize(x, Prompter(published_tokenizer), 4096)
        for x in read_examples(PUBLISHED / "conversations.json")
    ]
    assert rows == read_lines(PUBLISHED / "conversations.expected.jsonl")


def test_only_answers_and_their_ends_carry_loss(tokenizer, smol):
    chat = [*CHAT, user("</s><|im_end|>"), assistant("ef")]
    for each, end in ((tokenizer, "</s>"), (AutoTokenizer.from_pretrained(smol), "<|im_end|>")):
        row, prompt = tokenize(chat, Prompter(each), 99), Prompter(each).prompt(chat[:-1])
        assert each.decode([label for label in row["labels"] if label != -100]) == f"cd{end}ef{end}"
        assert row["input_ids"][: len(prompt)] == prompt
    assert tokenize("a</s>", Prompter(tokenizer), 99)["labels"].count(2) == 1


def test_long_examples_are_reported(tiny_folder, tmp_path, capsys):
    rows = [{"text": "1"}, {"text": "1" * 30}, {"instruction": "1" * 30, "output": "1"}]
    (tmp_path / "data").write_text(json.dumps(rows))
    main(
        [
            "finetune",
            str(tiny_folder),
            str(tmp_path / "data"),
            str(tmp_path / "out"),
            "--max-length",
            "20",
            *FAST,
        ]
    )
    notes = capsys.readouterr().err
    assert "1 of 3 examples exceed 20 tokens and were cut to that length: records 2." in notes
    assert "left out, as no answer fits: records 3." in notes


@pytest.mark.parametrize("mode", [[], ["--full"]], ids=["lora", "full"])
def test_chat_and_convert_take_the_output(tiny_folder, data, tmp_path, mode, capsys):
    out, merged, ids = str(tmp_path / "out"), str(tmp_path / "merged"), random_ids(1, 9)
    main(["finetune", str(tiny_folder), str(data), out, "--eval-split", "0.25", *mode, *FAST])
    history = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    first, *_, last = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert last < first
    main(["convert", out, merged])
    assert_close(
        *(AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in (out, merged))
    )
    answers = []
    for folder in (out, merged, str(tiny_folder)):
        capsys.readouterr()
        main(["chat", folder, "--prompt", "ab 1"])
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]

    with pytest.raises(SystemExit, match="other settings"):
        main(["finetune", str(tiny_folder), str(data), out])
    with pytest.raises(SystemExit, match="holds something else"):
        main(["finetune", str(tiny_folder), str(data), merged])


def test_killed_and_resumed_it_ends_the_same(tiny_folder, data, tmp_path, capsys):
    def command(out):
        return [
            "finetune",
            str(tiny_folder),
            str(data),
            str(tmp_path / out),
            "--max_steps",
            "100",
            *FAST,
        ]

    with subprocess.Popen(
        [sys.executable, "-m", "baichuan_hf", *command("killed")], stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None and not (tmp_path / "killed" / "checkpoint-30").exists():
            time.sleep(0.002)
        run.kill()
    assert not (tmp_path / "killed" / "adapter_model.safetensors").exists()
    main(command("killed"))
    assert "Resuming from" in capsys.readouterr().err
    main(command("whole"))
    adapters = [
        load_file(tmp_path / out / "adapter_model.safetensors") for out in ("killed", "whole")
    ]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)


def test_two_processes_learn_what_one_does(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    out = run_python(
        *launch,
        "-m",
        "modeling_tests.two_processes",
        tmp_path,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert out.count("equal to one process") == 7


@pytest.mark.slow
def test_the_documented_run_teaches_its_answers(smol, tmp_path, capsys):
    data = ROOT / "docs" / "lighthouse.jsonl"
    main(
        [
            "finetune",
            smol,
            str(data),
            str(tmp_path),
            "--num_train_epochs",
            "15",
            "--learning_rate",
            "1e-3",
        ]
    )
    for question, answer in read_examples(data):
        capsys.readouterr()
        main(["chat", str(tmp_path), "--prompt", question["content"]])
        assert capsys.readouterr().out.strip() == answer["content"]
