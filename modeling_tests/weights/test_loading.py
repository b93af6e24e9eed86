import gc
import json

import psutil
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    pipeline,
)

from baichuan_hf import BaichuanForCausalLM, BaichuanModel

from ..helpers import command, edit_json, logits, run_python, saved, tiny_model, user

SHARD = "pytorch_model-00002-of-00003.bin"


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
    monkeypatch.setattr("baichuan_hf.weights.shards.BYTES_PER_READ", 300_000)
    want = {k: v.to(dtype) for file in folder.glob("*.bin") for k, v in torch.load(file).items()}
    got = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
    torch.testing.assert_close(dict(got), want, atol=0, rtol=0)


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
    damage(folder)
    with pytest.raises((OSError, ValueError, RuntimeError), match=message):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(SystemExit, match=message):
        command("convert", folder, tmp_path / "out")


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


def test_sampling_settings_in_config_json_are_kept(folder):
    edit_json(folder / "config.json", do_sample=True, temperature=0.3, top_k=5)
    for kind in (AutoModelForCausalLM, BaichuanForCausalLM):
        settings = kind.from_pretrained(folder).generation_config
        assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.3, 5)


@pytest.mark.parametrize("has_file", [False, True])
@pytest.mark.parametrize("kind", [AutoModelForCausalLM, BaichuanForCausalLM])
def test_an_end_token_given_at_loading_is_used(folder, kind, has_file):
    if has_file:
        (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert kind.from_pretrained(folder, eos_token_id=195).generation_config.eos_token_id == 195


def test_skipping_code_that_was_asked_for_is_said_once(folder, tiny_folder):
    code = f"""
import sys, baichuan_hf, transformers
sys.stderr = sys.stdout
transformers.logging.get_logger().handlers[0].setStream(sys.stdout)
for folder, trust in (("{folder}", False), ("{tiny_folder}", True), *[("{folder}", True)] * 2):
    transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust)
    print("loaded")
"""
    said = ["is not run" in part for part in run_python("-c", code).split("loaded\n")]
    assert said == [False, False, True, False, False]


@pytest.mark.parametrize("kind", ["bin", "safetensors"])
def test_disable_mmap_leaves_no_file_mapped(folder, tmp_path, kind):
    mapped = BaichuanForCausalLM.from_pretrained(folder)
    want, source = logits(mapped), folder if kind == "bin" else saved(tmp_path / "new", mapped)
    del mapped
    gc.collect()
    for disable in (True, False):
        model = BaichuanForCausalLM.from_pretrained(source, disable_mmap=disable)
        is_mapped = any(str(source) in each.path for each in psutil.Process().memory_maps())
        assert is_mapped != disable
        assert logits(model).equal(want)


def test_files_as_older_tools_wrote_them(tmp_path):
    """Plain pickles, parameters, views into one flat buffer, and transposed storage."""
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    weights = model.state_dict()
    flat = torch.cat([x.flatten() for x in weights.values()]).split(
        [x.numel() for x in weights.values()]
    )
    for stored, is_zip in (
        (weights, False),
        (dict(model.named_parameters()), True),
        (
            {name: part.view_as(x) for (name, x), part in zip(weights.items(), flat, strict=True)},
            True,
        ),
        ({name: x.T.contiguous().T if x.ndim == 2 else x for name, x in weights.items()}, True),
    ):
        (tmp_path / "pytorch_model.bin").unlink(missing_ok=True)
        torch.save(stored, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
        for dtype in (torch.float32, torch.bfloat16):
            loaded = BaichuanForCausalLM.from_pretrained(tmp_path, dtype=dtype)
            assert logits(loaded).equal(logits(tiny_model(dtype=dtype)))


def test_config_files_saved_on_windows(folder):
    (folder / "generation_config.json").write_text('{\n"max_new_tokens": 7\n}')
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(
            (folder / name).read_text(), encoding="utf-8-sig", newline="\r\n"
        )
    model = BaichuanForCausalLM.from_pretrained(folder)
    assert (model.config.hidden_size, model.generation_config.max_new_tokens) == (320, 7)
