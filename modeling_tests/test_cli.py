import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baichuan_hf.tools.cli import main

from .helpers import assistant, run_python, user


def test_one_answer_from_a_llama_checkpoint(smol):
    out = run_python(
        "-m", "baichuan_hf", "chat", smol, "--prompt", "What is the capital of France?"
    )
    assert out.startswith("The capital of France is Paris.")


def test_terminal_chat_keeps_history(tiny_folder, monkeypatch, capsys):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_folder),
        AutoTokenizer.from_pretrained(tiny_folder),
    )
    first = model.chat(tokenizer, [user("ab")])
    second = model.chat(tokenizer, [user("ab"), assistant(first), user("cd")])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"ab\n{'1' * 300}\ncd\n/clear\nab\n"))
    main(["chat", str(tiny_folder), "--device", "cpu"])
    out, notes = capsys.readouterr()
    assert out == f"> {first}\n> > {second}\n> > {first}\n> \n"
    assert notes.count("tokens/s") == 3
    assert "302 tokens" in notes


def test_convert_writes_the_same_weights_in_shards(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("baichuan_hf.tools.convert.SHARD_BYTES", 10**6)
    main(["convert", str(checkpoint("baichuan-7b")), str(tmp_path)])
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    got, want = (
        AutoModelForCausalLM.from_pretrained(f).state_dict()
        for f in (tmp_path, checkpoint("baichuan-7b"))
    )
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_convert_replaces_only_its_own_untouched_output(tiny_folder, tmp_path):
    command = ["convert", str(tiny_folder), str(tmp_path)]
    main(command)
    main([*command, "--dtype", "float16"])
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float16
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"holds something else \(notes.txt\)"):
        main(command)


def test_interrupted_convert_leaves_the_old_output(tiny_folder, tmp_path, monkeypatch):
    command = ["convert", str(tiny_folder), str(tmp_path)]
    main(command)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("baichuan_hf.tools.convert.save_code", interrupt)
    with pytest.raises(SystemExit):
        main([*command, "--dtype", "float16"])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_wrong_folders(tmp_path):
    with pytest.raises(SystemExit, match="neither a folder nor a Hub id"):
        main(["chat", str(tmp_path / "nowhere")])
    with pytest.raises(SystemExit, match="config.json"):
        main(["chat", str(tmp_path)])
