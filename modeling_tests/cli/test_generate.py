import json
import os
import subprocess

import jsonschema
import pytest
from transformers import AutoModelForCausalLM

from ..helpers import (
    assistant,
    command,
    read_lines,
    run_python,
    start_command,
    system,
    user,
    wait_until,
    write_lines,
)

SAMPLING = ["--temperature", 1, "--seed", 3]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def prompts(tmp_path):
    return write_lines(
        tmp_path / "data", [{"id": i, "prompt": f"ab {i}" * (1 + i % 7)} for i in range(120)]
    )


def test_records_keep_their_order_and_fields_and_get_chats_answers(
    tiny_folder, tokenizer, tmp_path, out
):
    chat = [system("s"), user("ab"), assistant("cd"), user("ef")]
    rows = [
        {"prompt": "1" * 200, "tags": ["你"]},
        {"prompt": "1" * 300},
        {"messages": chat},
        {"Prompt": "a", "response": "old"},
    ]
    command("generate", tiny_folder, write_lines(tmp_path / "data", rows), out, "--max-batch", 2)
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)

    def answered(messages):
        return {"response": model.chat(tokenizer, messages), "finish_reason": "length"}

    error = "Record 2: its prompt has 302 tokens, and the context holds 256."
    assert read_lines(out) == [
        rows[0] | answered([user("1" * 200)]),
        rows[1] | {"response": None, "finish_reason": "error", "error": error},
        rows[2] | answered(chat),
        {"Prompt": "a", "original_response": "old"} | answered([user("a")]),
    ]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out.jsonl"]


def test_answers_follow_a_schema(tiny_folder, prompts, tmp_path, out):
    fields = {"类别": {"enum": ["甲", "乙"]}, "n": {"type": "integer", "minimum": 0, "maximum": 99}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    command(
        "generate",
        tiny_folder,
        prompts,
        out,
        "--json-schema",
        file,
        "--max-new-tokens",
        99,
        *SAMPLING,
    )
    for line in read_lines(out):
        jsonschema.validate(json.loads(line["response"]), schema)
    assert len({line["response"] for line in read_lines(out)}) > 20


def test_killed_and_run_again_it_repeats_and_loses_nothing(
    tiny_folder, prompts, tmp_path, out, capsys
):
    options = ["--max-new-tokens", 100, "--max-batch", 2, *SAMPLING]
    with start_command(
        "generate", tiny_folder, prompts, out, *options, stderr=subprocess.DEVNULL
    ) as run:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 9)
        run.kill()
    assert len(out.read_bytes().splitlines()) < 120
    out.write_bytes(out.read_bytes()[:-5])
    with pytest.raises(SystemExit, match=r"other settings \(seed\)"):
        command("generate", tiny_folder, prompts, out, *options, "--seed", 4)
    command("generate", tiny_folder, prompts, out, *options, "--max-batch", 9)
    assert "Continuing after" in capsys.readouterr().err
    command("generate", tiny_folder, prompts, tmp_path / "whole", *options)
    assert out.read_bytes() == (tmp_path / "whole").read_bytes()
    command("generate", tiny_folder, prompts, out, *options)
    assert "Nothing was changed" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["my notes", "my notes\n", '{"id": 0}\n'])
def test_another_file_is_not_overwritten(tiny_folder, prompts, out, text):
    out.write_text(text)
    with pytest.raises(SystemExit, match="holds something else"):
        command("generate", tiny_folder, prompts, out)
    assert out.read_text() == text


def test_two_processes_share_the_file(tiny_folder, prompts, tmp_path, out):
    launch = (
        "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29618"
    )
    line = ["-m", "baichuan_hf", "generate", tiny_folder, prompts, out, *SAMPLING]
    run_python(*launch.split(), *line, env=os.environ | {"OMP_NUM_THREADS": "1"})
    command("generate", tiny_folder, prompts, tmp_path / "alone", *SAMPLING)
    assert out.read_bytes() == (tmp_path / "alone").read_bytes()
