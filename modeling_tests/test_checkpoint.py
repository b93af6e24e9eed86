import json
import os
import shutil

import pytest
import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    pipeline,
)

from baichuan_hf import BaichuanForCausalLM, BaichuanModel

from .helpers import assert_close, edit_json, random_ids, run_python, tiny_model, user

SHARD = "pytorch_model-00002-of-00003.bin"


@pytest.fixture
def folder(tmp_path, trained_tokenizer):
    """A small sharded checkpoint in the published layout, old code included."""
    from .reference.checkpoints import CASES, write

    case = CASES["baichuan-13b"] | {"config": CASES["baichuan-13b"]["config"] | {"vocab_size": 600}}
    shutil.copytree(trained_tokenizer(1), tmp_path / "published")
    return write(case, tmp_path / "published")


@pytest.mark.parametrize("trust", [None, False, True])
def test_published_folder_loads_and_its_code_never_runs(folder, trust):
    for auto in (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification):
        model = auto.from_pretrained(folder, trust_remote_code=trust, device_map="auto")
        assert type(model).__module__ == BaichuanModel.__module__
        assert model.dtype == torch.bfloat16
    generator = pipeline("text-generation", model=str(folder), trust_remote_code=trust)
    assert generator("abc", max_new_tokens=3)[0]["generated_text"].startswith("abc")
    assert (
        generator([user("abc")], max_new_tokens=3)[0]["generated_text"][-1]["role"] == "assistant"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_are_converted_piece_by_piece(folder, dtype, monkeypatch):
    monkeypatch.setattr("baichuan_hf.shards.BYTES_PER_READ", 300_000)
    want = {k: v.to(dtype) for file in folder.glob("*.bin") for k, v in torch.load(file).items()}
    got = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
    torch.testing.assert_close(dict(got), want, atol=0, rtol=0)


def test_saved_folder_opens_without_the_package(folder, tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    tokenizer.save_pretrained(tmp_path / "saved")
    code = """
import json, sys
for name in ("baichuan_hf", "sentencepiece", "wrapt"):
    sys.modules[name] = None
from transformers import *
for folder in ("saved", "again"):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model.save_pretrained("again"), tokenizer.save_pretrained("again")
assert AutoModelForSequenceClassification.from_pretrained("again", trust_remote_code=True).score
print(json.dumps(model.chat(tokenizer, [{"role": "user", "content": "abc </s>"}])))
""".replace(
        "import *", "import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer"
    )
    out = run_python(
        "-c", code, cwd=tmp_path, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    )
    assert json.loads(out) == model.chat(tokenizer, [user("abc </s>")])


def test_saving_over_the_source_replaces_it_whole(tmp_path, monkeypatch):
    old, new, ids = tiny_model(), tiny_model("alibi", seed=1), random_ids(1, 5)
    old.save_pretrained(tmp_path)
    mapped = BaichuanForCausalLM.from_pretrained(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr("transformers.modeling_utils.safe_save_file", fail)
        new.save_pretrained(tmp_path)
    assert_close(BaichuanForCausalLM.from_pretrained(tmp_path)(ids).logits, old(ids).logits)

    new.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_close(BaichuanForCausalLM.from_pretrained(tmp_path)(ids).logits, new(ids).logits)
    assert_close(mapped(ids).logits, old(ids).logits)


def test_saving_never_overwrites_the_users_own_code(tmp_path, tokenizer):
    (tmp_path / "prompts.py").write_text("mine")
    for each in (tiny_model(), tokenizer):
        with pytest.raises(OSError, match="would overwrite .*prompts.py"):
            each.save_pretrained(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def fail(*args, **kwargs):
    raise OSError("disk full")


def drop_head(folder):
    last = folder / "pytorch_model-00003-of-00003.bin"
    torch.save({k: v for k, v in torch.load(last).items() if k != "lm_head.weight"}, last)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SHARD).unlink(), SHARD),
        (lambda f: truncate(f / SHARD), f"{SHARD} is truncated"),
        (
            lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
            "Git LFS pointer",
        ),
        (lambda f: torch.save({"x": json.JSONEncoder()}, f / SHARD), "holds more than weights"),
        (drop_head, "lm_head.weight missing"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), r"layers\.2\..* missing"),
        (
            lambda f: edit_json(f / "config.json", num_hidden_layers=1),
            r"no place for model\.layers\.1",
        ),
        (
            lambda f: edit_json(f / "config.json", vocab_size=700),
            r"\[600, 320\] in the files.*\[700, 320\]",
        ),
        (
            lambda f: (f / "generation_config.json").write_text("{"),
            "generation_config.json is not valid JSON",
        ),
    ],
)
def test_damage_gets_one_clear_message(folder, tmp_path, damage, message):
    from baichuan_hf.tools.cli import main

    damage(folder)
    with pytest.raises((OSError, ValueError, RuntimeError), match=message):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(SystemExit, match=message):
        main(["convert", str(folder), str(tmp_path / "out")])


def test_truncated_safetensors(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    truncate(tmp_path / "model.safetensors")
    with pytest.raises(OSError, match="model.safetensors is truncated"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_fewer_layers_on_request(folder):
    assert len(AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1).model.layers) == 1


def test_use_cache_left_off_by_training(folder):
    edit_json(folder / "config.json", use_cache=False)
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.use_cache


def test_config_files_saved_on_windows(folder):
    (folder / "generation_config.json").write_text('{\n"max_new_tokens": 7\n}')
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(
            (folder / name).read_text(), encoding="utf-8-sig", newline="\r\n"
        )
    model = BaichuanForCausalLM.from_pretrained(folder)
    assert (model.config.hidden_size, model.generation_config.max_new_tokens) == (320, 7)
