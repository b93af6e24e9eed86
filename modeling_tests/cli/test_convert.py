import os
import shutil
import stat
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ..helpers import command, contents, saved


def test_it_writes_the_same_weights_in_shards(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("baichuan_hf.cli.convert.SHARD_BYTES", 10**6)
    command("convert", source := checkpoint("baichuan-7b"), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    got, want = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (tmp_path, source))
    torch.testing.assert_close(got, want, atol=0, rtol=0)
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}) == 1


def test_it_replaces_only_its_own_untouched_output(tiny_folder, tmp_path):
    command("convert", tiny_folder, tmp_path)
    command("convert", tiny_folder, tmp_path, "--dtype", "float16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float16
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"holds something else \(notes.txt\)"):
        command("convert", tiny_folder, tmp_path)


@pytest.mark.parametrize("options", [["--quantize", 4], ["--to", "gguf"]], ids=str)
@pytest.mark.parametrize("route", ["itself", "link", "linked files", "hard links", "adapter"])
def test_it_never_replaces_what_it_reads(tiny_folder, tmp_path, route, options):
    command("convert", tiny_folder, out := tmp_path / "out")
    source = out if route == "itself" else tmp_path / "source"
    if route == "link":
        source.symlink_to(out)
    elif route == "adapter":
        saved(source, get_peft_model(AutoModelForCausalLM.from_pretrained(out), LoraConfig()))
    elif route != "itself":
        shutil.copytree(out, source, copy_function=os.link if "hard" in route else os.symlink)
    before = contents(out)
    with pytest.raises(SystemExit, match="which this command reads"):
        command("convert", source, out, *options)
    assert contents(out) == before


def test_no_other_command_replaces_what_it_reads(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, model := tmp_path / "model")
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    before = contents(tmp_path)
    for line in (
        ["generate", model, data, data],
        ["evaluate", model, data, "--json", data],
        ["evaluate", model, data, "--json", model / "config.json"],
        ["finetune", model, data, model, "--full", "--resume_from_checkpoint", model],
    ):
        with pytest.raises(SystemExit, match="which this command reads"):
            command(*line)
    assert contents(tmp_path) == before


def test_an_interrupted_run_leaves_the_old_output(tiny_folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command("convert", tiny_folder, tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("baichuan_hf.cli.convert.save_code", interrupt)
    with pytest.raises(SystemExit):
        command("convert", tiny_folder, tmp_path, "--dtype", "float16")
    assert contents(tmp_path) == before


def convert_apart(before, *args):
    code = "import os, resource, signal\nfrom baichuan_hf.cli import convert, main\n"
    code += f"{before}\nmain.main()"
    line = [sys.executable, "-c", code, "convert", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_what_a_killed_run_leaves_is_removed(tiny_folder, tmp_path, name):
    convert_apart(
        f"convert.write_shards = lambda *_: os.kill(os.getpid(), signal.{name})",
        tiny_folder,
        tmp_path,
    )
    assert bool(contents(tmp_path)) == (name == "SIGKILL")
    command("convert", tiny_folder, tmp_path)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_full_disk_gives_one_line_and_leaves_nothing(tiny_folder, tmp_path, name):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    result = convert_apart(limit, tiny_folder, tmp_path / name)
    assert result.stderr.splitlines()[-1].startswith(f"baichuan-hf: Cannot write to {tmp_path}")
    assert "Traceback" not in result.stderr
    assert not contents(tmp_path)


def test_wrong_folders(tmp_path):
    with pytest.raises(SystemExit, match="neither a folder nor a Hub id"):
        command("convert", tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(SystemExit, match="config.json"):
        command("convert", tmp_path, tmp_path / "out")
