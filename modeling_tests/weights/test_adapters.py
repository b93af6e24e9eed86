"""Whatever PEFT loads, the commands compute as PEFT does, or refuse by name."""

import shutil

import peft
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from baichuan_hf import BaichuanForSequenceClassification
from baichuan_hf.cli.main import build_parser
from baichuan_hf.cli.models import Checkpoint
from baichuan_hf.weights.adapters import MERGED_KINDS

from ..helpers import (
    assert_close,
    command,
    edit_json,
    logits,
    saved,
    tiny_llama,
    tiny_model,
    write_lines,
)

LAYERS = {"target_modules": ["W_pack", "down_proj"]}


def as_in_chat(*args):
    return Checkpoint(build_parser().parse_args(["chat", *map(str, args)])).load()


def tuned(folder, base, settings, change=lambda model: None, kind=AutoModelForCausalLM):
    """Saves a base and a random adapter for it. Returns PEFT's logits with that adapter."""
    change(model := kind.from_pretrained(saved(folder / "base", base)))
    model = get_peft_model(model, settings).eval()
    for weight in (w for w in model.parameters() if w.requires_grad):
        weight.data = weight.data + 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return logits(model)


def assert_commands_give(folder, want, *options):
    assert_close(logits(as_in_chat(folder / "adapter", *options)), want)
    command("convert", folder / "adapter", folder / "merged", *options)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(folder / "merged")), want)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        LAYERS | {"use_dora": True},
        LAYERS | {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"W_pack": 5}},
        LAYERS | {"layers_to_transform": [1]},
        LAYERS | {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
        {"target_modules": ["embed_tokens", "o_proj"]},
    ],
    ids=str,
)
def test_lora(tmp_path, options):
    assert_commands_give(tmp_path, tuned(tmp_path, tiny_model(), LoraConfig(**options)))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 3}},
        {"target_modules": ["q_proj", "k_proj", "v_proj"], "use_dora": True},
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_lora_trained_on_a_llama(tmp_path, options, is_tied):
    llama = tiny_llama(tie_word_embeddings=is_tied)
    assert_commands_give(tmp_path, tuned(tmp_path, llama, LoraConfig(**options)))


def test_finetune_on_a_llama_writes_an_adapter_that_llama_can_use(tmp_path, tokenizer):
    base, out = saved(tmp_path / "base", tiny_llama(), tokenizer), tmp_path / "adapter"
    data = write_lines(tmp_path / "data.jsonl", [{"text": "ab cd"}] * 4)
    command("finetune", base, data, out, "--use_cpu", "--learning_rate", 0.05, "--max_steps", 4)
    theirs = AutoPeftModelForCausalLM.from_pretrained(out)
    assert theirs.base_model.model.model.layers[0].self_attn.k_proj.lora_B.default.weight.any()
    assert_commands_give(tmp_path, logits(theirs))


@pytest.mark.parametrize("normalize", [False, True])
def test_a_resized_vocabulary_is_saved_with_the_adapter(tmp_path, normalize):
    def resize(model):
        model.resize_token_embeddings(640)

    base = tiny_model(normalize_head=normalize)
    want = tuned(tmp_path, base, LoraConfig(target_modules=["o_proj"]), resize)
    resize(base)
    assert_close(logits(PeftModel.from_pretrained(base, tmp_path / "adapter")), want)
    assert_commands_give(tmp_path, want)


OTHERS = {
    "ADALORA": lambda: peft.AdaLoraConfig(total_step=9, **LAYERS),
    "IA3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **LAYERS),
    "LOHA": lambda: peft.LoHaConfig(**LAYERS),
    "LOKR": lambda: peft.LoKrConfig(**LAYERS),
    "OFT": lambda: peft.OFTConfig(oft_block_size=2, **LAYERS),
    "VERA": lambda: peft.VeraConfig(r=8, **LAYERS),
    "LN_TUNING": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "TRAINABLE_TOKENS": lambda: peft.TrainableTokensConfig(token_indices=[*range(300)]),
    "trainable_token_indices": lambda: LoraConfig(trainable_token_indices=[*range(300)], **LAYERS),
    "target_parameters": lambda: LoraConfig(
        target_modules=[], target_parameters=["lm_head.weight"]
    ),
    "pissa": lambda: LoraConfig(init_lora_weights="pissa", **LAYERS),
    "olora": lambda: LoraConfig(init_lora_weights="olora", **LAYERS),
}


@pytest.mark.parametrize("name", sorted({*OTHERS, *MERGED_KINDS} - {"LORA"}))
def test_other_kinds_run_merged_and_are_refused_where_they_cannot_merge(tmp_path, name):
    want = tuned(tmp_path, tiny_model(), OTHERS[name]())
    assert (want - logits(tiny_model())).abs().max() > 1e-2
    assert_close(logits(as_in_chat(tmp_path / "adapter")), want)
    with pytest.raises(ValueError, match=f"{name}.*only plain LoRA"):
        as_in_chat(tmp_path / "adapter", "--quantize", 8)
    with pytest.raises(SystemExit, match=f"{name}.*only plain LoRA"):
        command("convert", tmp_path / "adapter", tmp_path / "merged")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PREFIX_TUNING"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (LoraConfig(lora_bias=True), "lora_bias"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("options", [[], ["--quantize", 8]], ids=str)
def test_what_is_not_known_to_be_right_is_refused(tmp_path, settings, name, options):
    base = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", tiny_model()))
    get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(SystemExit, match=name):
        command("chat", tmp_path / "adapter", "--prompt", "a", *options)


def test_a_classifier_keeps_its_score(tmp_path):
    base = tiny_model(kind=BaichuanForSequenceClassification, num_labels=3)
    kind = AutoModelForSequenceClassification
    want = tuned(tmp_path, base, LoraConfig(task_type="SEQ_CLS"), kind=kind)
    for source, expected in (("base", logits(base)), ("adapter", want)):
        command("convert", tmp_path / source, tmp_path / "out")
        assert_close(logits(kind.from_pretrained(tmp_path / "out")), expected)
    with pytest.raises(ValueError, match="is a classifier"):
        as_in_chat(tmp_path / "adapter")


def test_a_base_that_has_moved(tmp_path):
    want = tuned(tmp_path, tiny_model(), LoraConfig())
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(OSError, match="named by base_model_name_or_path in .*adapter_config.json"):
        as_in_chat(tmp_path / "adapter")
    assert_commands_give(tmp_path, want, "--base", tmp_path / "moved")
    with pytest.raises(ValueError, match="--base is for an adapter"):
        as_in_chat(tmp_path / "moved", "--base", tmp_path / "moved")


def test_missing_and_spare_tensors_are_named(tmp_path):
    tuned(tmp_path, tiny_model(), LoraConfig(**LAYERS))
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    whole = {name: x.clone() for name, x in load_file(file).items()}
    save_file({name: x for name, x in whole.items() if "1.mlp" not in name}, file)
    with pytest.raises(ValueError, match=r"lacks .*layers\.1\.mlp\.down_proj"):
        as_in_chat(file.parent)
    save_file(whole, file)
    edit_json(file.with_name("adapter_config.json"), target_modules=["W_pack"])
    with pytest.raises(ValueError, match="no place for .*down_proj"):
        as_in_chat(file.parent)
