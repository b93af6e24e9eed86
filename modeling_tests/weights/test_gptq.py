"""GPTQ folders, through Transformers' own route."""

import importlib.util

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from ..helpers import command, divergence, edit_json, read_lines, tiny_model, user

GROUP = 32
needs_libraries = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("optimum", "gptqmodel"))), reason="needs gptqmodel"
)


def packed(codes):
    """Eight codes to a word, along the last axis, the first in the low bits."""
    return (codes.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


@pytest.fixture(params=["with biases", "without"])
def published(request, tmp_path, tokenizer):
    """A folder as AutoGPTQ wrote it in 2023, and a float model with the same weights."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model, tensors = tiny_model("alibi", torch.float16, initializer_range=0.05, **sizes), {}
    for name, weight in model.state_dict().items():
        if "_proj" not in name and "W_pack" not in name:
            tensors[name] = weight
            continue
        groups, stem = weight.unflatten(1, (-1, GROUP)), name.removesuffix("weight")
        scales = groups.abs().amax(-1, keepdim=True) / 7
        codes = (groups / scales).round() + 8
        groups.copy_((codes - 8) * scales)
        tensors[stem + "qweight"] = packed(codes.flatten(1)).T.contiguous()
        tensors[stem + "scales"] = scales[..., 0].T.contiguous()
        tensors[stem + "qzeros"] = packed(torch.full(scales[..., 0].T.shape, 8 - 1))
        tensors[stem + "g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
        if request.param == "with biases":
            tensors[stem + "bias"] = weight.new_zeros(len(weight))
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": True,
        "desc_act": False,
    }
    edit_json(tmp_path / "config.json", quantization_config=settings, dtype="float16")
    return tmp_path, model


@needs_libraries
@pytest.mark.slow
def test_it_loads_chats_and_is_measured(published, tokenizer, capsys):
    folder, exact = published
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert hasattr(model.model.layers[0].self_attn.W_pack, "qweight")
    assert divergence(model, exact) < 1e-4
    want = model.chat(tokenizer, [user("ab")], max_new_tokens=9)
    capsys.readouterr()
    command("chat", folder, "--prompt", "ab", "--max-new-tokens", 9)
    assert capsys.readouterr().out == want + "\n"
    (data := folder / "prompts.jsonl").write_text('{"prompt": "ab"}')
    command("generate", folder, data, folder / "answers.jsonl", "--max-new-tokens", 9)
    assert read_lines(folder / "answers.jsonl")[0]["response"] == want
    with pytest.raises(SystemExit, match="gptq cannot be converted"):
        command("convert", folder, folder.with_name("out"))


def test_missing_libraries_are_named(published, monkeypatch):
    monkeypatch.setattr("baichuan_hf.weights.loading.is_gptqmodel_available", lambda: False)
    with pytest.raises(SystemExit, match="pip install optimum gptqmodel"):
        command("chat", published[0], "--prompt", "ab")
