"""The published `-4bits` releases. bitsandbytes makes the codes, and decodes them to judge by."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from baichuan_hf import BaichuanQuantizationConfig

from ..helpers import assert_close, command, divergence, logits, random_ids, saved, tiny_model

functional = pytest.importorskip("bitsandbytes.functional")
SIZES = {"hidden_size": 192, "intermediate_size": 128}


def publish(folder, model, layout="list"):
    """Writes `model` as the publisher did, and gives it the exactly decoded weights."""
    stored = {}
    for name, weight in model.named_parameters():
        if "_proj" not in name and "W_pack" not in name:
            stored[name] = weight
            continue
        codes, state = functional.quantize_4bit(
            weight.data, blocksize=64, compress_statistics=True, quant_type="nf4"
        )
        outer = [state.state2.absmax, state.state2.code, 256, False, torch.float32, None, None]
        nested = [state.offset, outer]
        as_list = [state.absmax, weight.shape, weight.dtype, 64, nested, "nf4", state.code]
        layouts = {"list": as_list, "list of 0.39": as_list[:6], "object": state}
        stored |= {f"{name}.data": codes, f"{name}.quant_state": layouts[layout]}
        weight.data = functional.dequantize_4bit(codes, state)
    folder.mkdir()
    torch.save(stored, folder / "pytorch_model.bin")
    claim = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = model.config.to_diff_dict() | {"quantization_config": claim, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def exact():
    return tiny_model(**SIZES)


@pytest.fixture
def release(tmp_path, exact, tokenizer):
    return saved(publish(tmp_path / "release", exact), tokenizer)


@pytest.mark.parametrize("layout", ["list", "list of 0.39", "object"])
def test_it_loads_at_4_bits_with_its_own_values(tmp_path, exact, layout, monkeypatch):
    monkeypatch.setenv("BAICHUAN_FAST", "0")
    model = AutoModelForCausalLM.from_pretrained(publish(tmp_path / "release", exact, layout))
    ours, theirs = (each.model.layers[1].mlp.up_proj for each in (model, exact))
    assert ours.blocks.nbytes * 8 == 4.5 * theirs.weight.numel()
    assert ours.weight[:].equal(theirs.weight)
    assert_close(logits(model), logits(exact))


def test_the_kernels_stay_as_close_as_those_of_8_bits(release, exact, passes):
    model = AutoModelForCausalLM.from_pretrained(release)
    eight = AutoModelForCausalLM.from_pretrained(
        release, quantization_config=BaichuanQuantizationConfig(8)
    )
    assert eight.model.layers[0].mlp.up_proj.stored.bits == 8
    assert divergence(model, exact) <= divergence(eight, exact) < 0.01
    model.generate(random_ids(1, 9), max_new_tokens=3)
    assert passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_takes_any_type_and_decodes_on_request(release, exact, dtype):
    assert AutoModelForCausalLM.from_pretrained(release, dtype=dtype).dtype == dtype
    decoded = AutoModelForCausalLM.from_pretrained(release, dtype=dtype, dequantize=True)
    torch.testing.assert_close(decoded.state_dict(), exact.to(dtype).state_dict(), atol=0, rtol=0)


def test_widths_that_do_not_fill_blocks_are_decoded(tmp_path):
    model = tiny_model(hidden_size=192, intermediate_size=96)
    assert_close(
        logits(AutoModelForCausalLM.from_pretrained(publish(tmp_path / "x", model))), logits(model)
    )


def test_it_saves_converts_and_reloads(release, exact, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(release)
    command("convert", release, tmp_path / "converted")
    for folder in (saved(tmp_path / "saved", model), tmp_path / "converted"):
        again = AutoModelForCausalLM.from_pretrained(folder)
        assert again.config.quantization_config.format_version == 2
        assert logits(again).equal(logits(model))
    command("convert", release, tmp_path / "llama", "--to", "llama")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "llama")), logits(exact))
    command("convert", release, tmp_path / "eight", "--quantize", 8)
    assert divergence(AutoModelForCausalLM.from_pretrained(tmp_path / "eight"), exact) < 0.01


def test_lora_has_the_gradients_that_it_has_on_the_decoded_weights(release, exact):
    ids, gradients = random_ids(2, 24), []
    for base in (exact, AutoModelForCausalLM.from_pretrained(release)):
        torch.manual_seed(0)
        tuned = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        tuned(ids, labels=ids).loss.backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in tuned.parameters() if w.requires_grad])
        )
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_the_commands_tune_and_chat_over_it(release, tmp_path, capsys):
    (tmp_path / "data").write_text('{"instruction": "ab", "output": "cd"}')
    options = ["--learning_rate", 0.01, "--max_steps", 40, "--use_cpu"]
    command("finetune", release, tmp_path / "data", tmp_path / "out", *options)
    command("convert", tmp_path / "out", tmp_path / "merged")
    for name in ("out", "merged"):
        capsys.readouterr()
        command("chat", tmp_path / name, "--prompt", "ab")
        assert capsys.readouterr().out == "cd\n"
