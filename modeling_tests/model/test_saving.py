"""A saved folder: what it holds, what it replaces, and what it can do without the package."""

import json
import os
import re
import shutil
import stat

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baichuan_hf import BaichuanForCausalLM

from ..helpers import (
    SAVED,
    assert_close,
    contents,
    logits,
    random_ids,
    run_python,
    saved,
    tiny_model,
    user,
)

WITHOUT_PACKAGE = """
import json, sys, torch
for name in ("baichuan_hf", "sentencepiece", "wrapt", "numba", "triton"):
    sys.modules[name] = None
"""
OPEN = """
import transformers
def load(kind, folder):
    return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=True)
"""


def run_in(folder, code):
    env = os.environ | {"HF_MODULES_CACHE": str(folder / "modules")}
    return run_python("-c", code, cwd=folder, env=env)


def test_the_saved_code_is_small_and_plain(tiny_folder):
    texts = [file.read_text() for file in tiny_folder.glob("*.py")]
    assert 0 < len(texts) <= 12
    assert sum(text.count("\n") for text in texts) <= 2000
    assert not re.search(r"numba|triton|torch\._", "".join(texts), re.IGNORECASE)


def test_without_the_package_it_chats_trains_and_saves_again(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("BAICHUAN_FAST", "0")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), [user("abc </s>")]
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    tokenizer.save_pretrained(tmp_path / "saved")
    code = f"""
for folder in ("saved", "again"):
    model, tokenizer = load("AutoModelForCausalLM", folder), load("AutoTokenizer", folder)
    model.save_pretrained("again"), tokenizer.save_pretrained("again")
assert load("AutoModelForSequenceClassification", "again").score
answers = [model.chat(tokenizer, {messages}), list(model.chat(tokenizer, {messages}, True))[-1]]
ids = torch.tensor({random_ids(1, 9).tolist()})
model(ids, labels=ids).loss.backward()
print(json.dumps([answers, model.model.norm.weight.grad.tolist()]))
"""
    answers, gradient = json.loads(run_in(tmp_path, WITHOUT_PACKAGE + OPEN + code))
    assert answers == [model.chat(tokenizer, messages)] * 2
    model(random_ids(1, 9), labels=random_ids(1, 9)).loss.backward()
    assert_close(torch.tensor(gradient), model.model.norm.weight.grad, 1e-6)
    first, second = (
        {file.name: file.read_text() for file in (tmp_path / name).glob("*.py")}
        for name in ("saved", "again")
    )
    assert first == second


@pytest.mark.parametrize("start", [WITHOUT_PACKAGE, "import torch"], ids=["alone", "handed over"])
def test_any_number_of_folders_load_in_one_process(tmp_path, monkeypatch, start):
    monkeypatch.setenv("BAICHUAN_FAST", "0" if start == WITHOUT_PACKAGE else "1")
    models = {
        "a": tiny_model().quantize(4),
        "b": tiny_model("alibi"),
        "c": tiny_model().quantize(8),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    code = f"""
ids, results = torch.tensor({random_ids(2, 24).tolist()}), []
for name in "abcba":
    model = load("AutoModelForCausalLM", name)
    with torch.no_grad():
        results.append(model(ids).logits)
    print(type(model).__module__.split(".")[0])
torch.save(results, "logits")
"""
    owners = set(run_in(tmp_path, start + OPEN + code).split())
    assert owners == {"transformers_modules" if start == WITHOUT_PACKAGE else "baichuan_hf"}
    for name, got in zip("abcba", torch.load(tmp_path / "logits"), strict=True):
        assert got.equal(logits(models[name]))


def test_saving_over_the_source_replaces_it_whole(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("disk full")

    old, new = tiny_model(), tiny_model("alibi", seed=1)
    mapped = BaichuanForCausalLM.from_pretrained(saved(tmp_path, old))
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr("transformers.modeling_utils.safe_save_file", fail)
        new.save_pretrained(tmp_path)
    assert contents(tmp_path) == before

    new.save_pretrained(tmp_path, max_shard_size="100KB")
    assert logits(BaichuanForCausalLM.from_pretrained(tmp_path)).equal(logits(new))
    assert logits(mapped).equal(logits(old))


def test_saving_into_a_published_folder_removes_its_old_weights(folder):
    tiny_model().save_pretrained(folder)
    assert [file.name for file in folder.glob("*model*.[bs]*")] == ["model.safetensors"]
    assert (folder / "tokenizer.model").exists()


@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB")])
def test_a_variant_replaces_only_its_own_files(tmp_path, sizes):
    tiny_model(seed=5).save_pretrained(tmp_path)
    for seed, size in enumerate(sizes):
        tiny_model(seed=seed).save_pretrained(tmp_path, variant="ema", max_shard_size=size)
    for seed, variant in ((1, "ema"), (5, None)):
        loaded = BaichuanForCausalLM.from_pretrained(tmp_path, variant=variant)
        assert logits(loaded).equal(logits(tiny_model(seed=seed)))


def test_the_users_own_code_is_left_alone(tmp_path, tokenizer):
    names = ("loss.py", "config.py", "chat.py", "modeling_baichuan.py")
    for name in names:
        (tmp_path / name).write_text("mine")
    saved(tmp_path, tiny_model(), tokenizer)
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}


@pytest.mark.parametrize("part", ["model", "tokenizer"])
def test_the_copies_of_format_1_are_removed(tmp_path, part):
    shutil.copytree(SAVED / "finetune-format-1" / "merged", folder := tmp_path / "old")
    for name in ("modeling_baichuan", "configuration_baichuan", "tokenization_baichuan", "simd"):
        mark = "# A copy of a baichuan-hf source file, saved with this model.\n"
        (folder / f"{name}.py").write_text(mark + "raise RuntimeError")
    (folder / "loss.py").write_text("mine")
    kind = AutoModelForCausalLM if part == "model" else AutoTokenizer
    kind.from_pretrained(folder).save_pretrained(folder)
    assert [f.name for f in folder.glob("*.py") if "baichuan_hf_" not in f.name] == ["loss.py"]
    code = 'print(len(load("AutoTokenizer", "old")), load("AutoModel", "old").config.vocab_size)'
    assert run_in(tmp_path, WITHOUT_PACKAGE + OPEN + code) == "272 272\n"


def test_all_files_get_the_same_permissions(tiny_folder):
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tiny_folder.iterdir()}) == 1
