import io
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import baichuan_hf
from baichuan_hf.cli.main import build_parser
from baichuan_hf.cli.models import Checkpoint

from ..helpers import assistant, command, edit_json, saved, start_command, tiny_model, user


@pytest.fixture
def answer(tiny_folder, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    return lambda *messages, **settings: model.chat(tokenizer, messages, **settings)


def test_the_readmes_first_command_answers_with_nothing_else_on_its_streams(smol):
    pipes = dict.fromkeys(("stdout", "stderr", "stdin"), subprocess.PIPE)
    out, notes = start_command(
        "chat", smol, "--prompt", "What is the capital of France?", **pipes
    ).communicate()
    assert out.startswith("The capital of France is Paris.")
    assert "it/s" not in notes


def test_help_and_version_import_no_torch():
    for option, shown in (("--version", baichuan_hf.__version__), ("--help", "evaluate")):
        env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        out, imports = start_command(
            option, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env
        ).communicate()
        assert shown in out
        assert "argparse" in imports
        assert "torch" not in imports


@pytest.mark.parametrize(
    ("options", "text"), [([], "12\n34"), (["--prompt", "ab"], "ab\n\n12\n34")]
)
def test_piped_text_is_one_message(tiny_folder, answer, monkeypatch, capsys, options, text):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff12\r\n34\n"))
    command("chat", tiny_folder, *options)
    assert capsys.readouterr().out == answer(user(text)) + "\n"


def test_in_a_terminal(tiny_folder, tokenizer, answer):
    pexpect = pytest.importorskip("pexpect")
    spy = f"""
import sys
from baichuan_hf.cli import chat, main
show = chat.show
chat.show = lambda reply: print("asked", reply.prompt) or show(reply)
main.run(["chat", "{tiny_folder}"])
"""
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    terminal = pexpect.spawn(sys.executable, ["-c", spy], env=env, encoding="utf-8", timeout=120)

    def enter(keys, expected):
        terminal.expect_exact("\x1b[?2004h")  # a new prompt turns on bracketed paste
        terminal.send(keys)
        terminal.expect_exact(expected)

    def asked(*messages):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        return f"asked {ids}"

    enter("/help\r", "start again")
    enter("half a line\x03", "\x1b[?2004l")
    enter("\x1b[200~ab\rcd\x1b[201~\r", asked(user("ab\ncd")))
    terminal.expect("tokens/s")
    enter("1" * 300 + "\r", "302 tokens")
    enter("ef\r", asked(user("ab\ncd"), assistant(answer(user("ab\ncd"))), user("ef")))
    enter("/clear\r", "\x1b[?2004l")
    enter("ef\r", asked(user("ef")))
    enter("\x04", pexpect.EOF)
    assert terminal.wait() == 0


def test_sampling_options(tiny_folder, answer, capsys):
    torch.manual_seed(7)
    want = answer(user("ab"), do_sample=True, temperature=1.5, top_p=0.9, top_k=20)
    command(
        "chat",
        tiny_folder,
        *[
            "--prompt",
            "ab",
            "--temperature",
            "1.5",
            "--top-p",
            "0.9",
            "--top-k",
            "20",
            "--seed",
            "7",
        ],
    )
    assert capsys.readouterr().out == want + "\n" != answer(user("ab")) + "\n"
    with pytest.raises(SystemExit, match="--top-k has no effect on greedy search"):
        command("chat", tiny_folder, "--prompt", "ab", "--greedy", "--top-k", 3)


def test_greedy_gives_no_warning_about_the_models_sampling_settings(tokenizer, tmp_path):
    model = tiny_model()
    model.generation_config.update(
        do_sample=True, temperature=0.3, top_k=5, top_p=0.85, user_token_id=195
    )
    line = [
        "chat",
        saved(tmp_path, model, tokenizer),
        "--prompt",
        "ab",
        "--greedy",
        "--max-new-tokens",
        3,
    ]
    _, notes = start_command(
        *line, **dict.fromkeys(("stdout", "stderr", "stdin"), subprocess.PIPE)
    ).communicate()
    assert "flag" not in notes
    assert "temperature" not in notes


def test_another_chat_format(tiny_folder, tokenizer, tmp_path, capsys):
    command("chat", tiny_folder, "--prompt", "ab")
    assert "names no chat format" in capsys.readouterr().err
    template = "{% for m in messages %}<问>：{{ m.content }}\n{% endfor %}<答>："
    (file := tmp_path / "format.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    command("chat", tiny_folder, "--prompt", "ab", "--chat-template", file)
    ids = torch.tensor([tokenizer.encode("<问>：ab\n<答>：")])
    want = AutoModelForCausalLM.from_pretrained(tiny_folder).generate(
        ids, return_dict_in_generate=False
    )
    out, notes = capsys.readouterr()
    assert (
        out.replace("\ufffd", "")
        == tokenizer.decode(want[0, ids.shape[1] :], True).replace("\ufffd", "") + "\n"
    )
    assert "names no chat format" not in notes
    file.write_text("{% if %}")
    with pytest.raises(SystemExit, match="not a working chat template"):
        command("chat", tiny_folder, "--prompt", "ab", "--chat-template", file)


@pytest.fixture
def with_gpu(monkeypatch, tmp_path):
    """The choices that a command makes for a model of `dtype`, as if there were a GPU."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)

    def checkpoint(dtype, *options, has_bfloat16=True):
        monkeypatch.setattr(
            "torch.cuda.is_bf16_supported", lambda including_emulation: has_bfloat16
        )
        tiny_model().config.save_pretrained(tmp_path)
        edit_json(tmp_path / "config.json", dtype=dtype)
        return Checkpoint(build_parser().parse_args(["chat", str(tmp_path), *options]))

    return checkpoint


def test_quantized_weights_stay_where_their_kernels_are(with_gpu, monkeypatch, capsys):
    assert with_gpu("float16").device() == "auto"
    assert with_gpu("float16", "--quantize", "4").device() == "cpu"
    assert "Running on the CPU" in capsys.readouterr().err
    assert with_gpu("float16", "--quantize", "4", "--device", "cuda").device() == "cuda"
    monkeypatch.setenv("BAICHUAN_FAST", "gpu")
    assert with_gpu("float16", "--quantize", "4").device() == "auto"


def test_a_gpu_keeps_the_saved_type_if_it_has_it(with_gpu):
    assert with_gpu("float16").dtype(is_on_cuda=True) == "auto"
    assert with_gpu("bfloat16").dtype(is_on_cuda=True) == "auto"
    assert with_gpu("bfloat16", has_bfloat16=False).dtype(is_on_cuda=True) == "float16"
