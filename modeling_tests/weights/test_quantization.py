import copy
import json
import os
from pydoc_data.topics import topics

import gguf
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    TorchAoConfig,
)

from baichuan_hf import BaichuanForCausalLM, BaichuanQuantizationConfig

from ..helpers import (
    SAVED,
    assert_close,
    command,
    divergence,
    edit_json,
    logits,
    random_ids,
    saved,
    tiny_model,
)

IDS = random_ids(2, 24)


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param


def decoded(model):
    """A float model with the values that the quantized one stores."""
    config = copy.deepcopy(model.config)
    config.normalize_head = config.tie_word_embeddings = False
    del config.quantization_config
    twin = BaichuanForCausalLM(config).eval()
    names = [name.removesuffix(".weight") for name in twin.state_dict()]
    twin.load_state_dict({f"{name}.weight": model.get_submodule(name).weight[:] for name in names})
    return twin


def test_quantized_model_is_small_close_and_generates(positions, bits, path):
    original, model = tiny_model(positions), tiny_model(positions, eos_token_id=None)
    assert model.quantize(bits) is model
    assert model.get_memory_footprint() < original.get_memory_footprint() * (bits + 4) / 32
    assert divergence(model, original) < {8: 1e-3, 4: 0.05}[bits]
    assert divergence(model, decoded(model)) < (
        1e-3 if os.environ["BAICHUAN_FAST"] == "1" else 1e-6
    )
    assert_close(model.get_output_embeddings().weight.norm(dim=1), torch.ones(600), 0.01)
    out = model.generate(
        IDS[:1], max_new_tokens=20, output_logits=True, return_dict_in_generate=True
    )
    assert_close(
        torch.stack(out.logits, 1), model(out.sequences[:, :-1], logits_to_keep=20).logits, 0.15
    )


@given(st.integers(0, 50), st.sampled_from([1e-3, 0.02, 30]))
def test_4_bits_round_better_than_q4_0(seed, size):
    model = tiny_model(seed=seed, hidden_size=96, initializer_range=size)
    weight = model.model.layers[0].mlp.up_proj.weight.detach()
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = model.quantize(4).model.layers[0].mlp.up_proj.weight[:]
    assert F.mse_loss(ours, weight) < 0.85 * F.mse_loss(theirs, weight)


@pytest.mark.slow
@torch.no_grad()
def test_quality_on_a_trained_model(smol):
    ids = AutoTokenizer.from_pretrained(smol)(topics["assignment"], return_tensors="pt").input_ids
    ids, kind = ids[:, :512], gguf.GGMLQuantizationType.Q4_0
    theirs = BaichuanForCausalLM.from_pretrained(smol, dtype=torch.float32)
    original = copy.deepcopy(theirs)
    for weight in (w for w in theirs.model.layers.parameters() if w.ndim == 2):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    eight, four = (divergence(copy.deepcopy(original).quantize(n), original, ids) for n in (8, 4))
    assert eight < 0.005
    assert four < 0.6 * divergence(theirs, original, ids)


@pytest.mark.parametrize("tied", [False, True])
def test_every_route_gives_the_same_model_and_it_reloads(tmp_path, bits, tied):
    tiny_model(
        dtype=torch.bfloat16, num_hidden_layers=8, normalize_head=not tied, tie_word_embeddings=tied
    ).save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float").quantize(bits)
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=BaichuanQuantizationConfig(bits)
    )
    model.save_pretrained(tmp_path / "a")
    loaded.save_pretrained(tmp_path / "b")
    command("convert", str(tmp_path / "float"), str(tmp_path / "c"), "--quantize", str(bits))
    command("convert", str(tmp_path / "c"), str(tmp_path / "d"))
    for other in (
        loaded,
        copy.deepcopy(model),
        *(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in "abcd"),
    ):
        assert logits(other).equal(logits(model))
        assert (other.lm_head.blocks is other.model.embed_tokens.blocks) == tied
    assert AutoModel.from_pretrained(tmp_path / "a")(IDS)[0].equal(model.model(IDS)[0])


@pytest.mark.parametrize("name", ["float", "8-bit-format-1", "4-bit-format-1", "nf4-format-2"])
def test_folders_from_earlier_releases_open(name, monkeypatch):
    monkeypatch.setenv("BAICHUAN_FAST", "0")
    want = json.loads((SAVED / name / "expected.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(SAVED / name)
    assert_close(model(torch.tensor([want["ids"]])).logits[0, -1], torch.tensor(want["logits"]))


def test_clear_errors(tmp_path):
    with pytest.raises(ValueError, match="bits must be 8 or 4, not 3"):
        tiny_model().quantize(3)
    model = tiny_model().quantize(8)
    with pytest.raises(ValueError, match="quantized already"):
        model.quantize(4)
    with pytest.raises(ValueError, match="before quantizing"):
        model.resize_token_embeddings(700)
    with pytest.raises(ValueError, match="the model has only 600 tokens"):
        model(torch.tensor([[600]]))
    model.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="quantized already"):
        command("convert", str(tmp_path), str(tmp_path / "out"), "--quantize", "4")
    edit_json(
        tmp_path / "config.json",
        quantization_config={"quant_method": "baichuan", "format_version": 3, "new": 1},
    )
    with pytest.raises(ValueError, match="format 3.*Upgrade"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weight_is_named_and_the_model_left_whole(bits, value):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = value
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        model.quantize(bits)
    assert model.state_dict().keys() == tiny_model().state_dict().keys()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_over_a_quantized_base_has_the_right_gradients(bits, path, checkpointing):
    base, gradients = tiny_model().quantize(bits), []
    for model in (decoded(base), base):
        torch.manual_seed(0)
        tuned = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        ).train()
        if checkpointing:
            tuned.gradient_checkpointing_enable()
        tuned(IDS, labels=IDS).loss.backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in tuned.parameters() if w.requires_grad])
        )
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    assert error < (0.05 if os.environ["BAICHUAN_FAST"] == "1" else 1e-4)
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="merge it into the unquantized model"):
            tuned.merge_and_unload(safe_merge=safe)


def test_finetune_chat_and_convert_with_quantize(tiny_folder, tmp_path, capsys):
    (tmp_path / "data").write_text('{"instruction": "ab", "output": "cd"}')
    out = str(tmp_path / "out")
    options = ["--learning_rate", "0.01", "--max_steps", "40", "--use_cpu"]
    command("finetune", str(tiny_folder), str(tmp_path / "data"), out, "--quantize", "4", *options)
    command("convert", out, str(tmp_path / "merged"), "--quantize", "8")
    for source in ([out, "--quantize", "4"], [str(tmp_path / "merged")]):
        capsys.readouterr()
        command("chat", *source, "--prompt", "ab")
        assert capsys.readouterr().out == "cd\n"


def other_quantizer(name):
    if name == "torchao":
        return TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    pytest.importorskip("bitsandbytes")
    return BitsAndBytesConfig(**{name: True})


@pytest.mark.parametrize("name", ["load_in_8bit", "load_in_4bit", "torchao"])
def test_other_quantizers_work_as_for_llama(tmp_path, name):
    # With AVX-512, bitsandbytes takes only sizes that divide by 32 and by its block of 64.
    original = tiny_model(
        hidden_size=64, num_attention_heads=4, intermediate_size=128, eos_token_id=None
    )
    folder = saved(tmp_path / "float", original)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=other_quantizer(name))
    assert type(model.model.layers[0].self_attn.W_pack.weight) is not torch.nn.Parameter
    if name != "torchao":
        model.save_pretrained(tmp_path / "saved")
    assert 0 < divergence(model, original) < (0.2 if "4" in name else 0.01)
    assert model.generate(IDS, max_new_tokens=12).shape == (2, 36)
    if name != "torchao":  # configs of 2023 and early 2024 have no keys that start with "_"
        file = tmp_path / "saved" / "config.json"
        settings = json.loads(file.read_text())["quantization_config"]
        for kept in (settings, {key: x for key, x in settings.items() if key[0] != "_"}):
            edit_json(file, quantization_config=kept)
            assert_close(logits(AutoModelForCausalLM.from_pretrained(file.parent)), logits(model))
