"""Scaled rotary positions, against Transformers' Llama."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from baichuan_hf import BaichuanForCausalLM

from ..helpers import (
    ROPE_SCALINGS,
    assert_close,
    assistant,
    command,
    logits,
    random_ids,
    saved,
    scaled_llama,
    tiny_model,
    user,
)


@pytest.fixture(params=ROPE_SCALINGS)
def kind(request):
    return request.param


@pytest.fixture
def model(kind, tmp_path):
    return BaichuanForCausalLM.from_pretrained(saved(tmp_path / "llama", scaled_llama(kind)))


@pytest.mark.parametrize("length", [20, 100])
def test_logits_are_llamas(kind, model, length, path):
    ids = random_ids(2, length)
    assert_close(logits(model, ids), logits(scaled_llama(kind), ids))


@pytest.mark.parametrize("length", [20, 600])
def test_greedy_tokens_are_llamas_across_the_trained_length(kind, model, length, path):
    ids = random_ids(2, length)
    mask = (torch.arange(length) >= torch.tensor([[0], [5]])).long()
    for options in ({"inputs": ids[:1]}, {"inputs": ids, "attention_mask": mask}):
        got, want = (x.generate(**options, max_new_tokens=60) for x in (model, scaled_llama(kind)))
        assert got.equal(want)


def test_gradients_are_llamas(kind, model):
    ids, llama = random_ids(2, 70), scaled_llama(kind)
    for each in (model, llama):
        each(ids, labels=ids).loss.backward()
    assert_close(model.model.embed_tokens.weight.grad, llama.model.embed_tokens.weight.grad, 1e-5)


def test_it_holds_through_saving_and_the_llama_export(kind, model, tmp_path):
    command("convert", saved(tmp_path / "ours", model), tmp_path / "back", "--to", "llama")
    for name in ("ours", "back"):
        again, ids = AutoModelForCausalLM.from_pretrained(tmp_path / name), random_ids(1, 100)
        assert_close(logits(again, ids), logits(scaled_llama(kind), ids))


def test_a_chat_reuses_no_keys_that_dynamic_scaling_has_changed(tokenizer):
    def fresh():
        scaling = {"type": "dynamic", "factor": 8.0}
        return tiny_model(rope_scaling=scaling, max_position_embeddings=32, eos_token_id=None)

    model, messages = fresh(), []
    for turn in range(5):
        messages.append(user(f"{turn}" * 9))
        answer = model.chat(tokenizer, messages, max_new_tokens=8)
        assert answer == fresh().chat(tokenizer, messages, max_new_tokens=8)
        messages.append(assistant(answer))


def test_context_turns_on_yarn_only_where_it_is_needed(tmp_path, capsys):
    source = saved(tmp_path / "llama", scaled_llama("head_dim"))
    alibi = saved(tmp_path / "alibi", tiny_model("alibi", max_position_embeddings=32))
    for folder, length, kind in (
        (source, 16, "default"),
        (alibi, 128, "default"),
        (source, 128, "yarn"),
    ):
        command("convert", folder, tmp_path / "out", "--context", length)
        model = BaichuanForCausalLM.from_pretrained(tmp_path / "out")
        assert (model.config.model_max_length, model.config.rope["rope_type"]) == (length, kind)
        assert ("YaRN is on, with factor 4" in capsys.readouterr().err) == (kind == "yarn")
    ids = random_ids(1, 100)
    assert_close(logits(model, ids), logits(scaled_llama("yarn", head_dim=16), ids))
    with pytest.raises(SystemExit, match="linear rope_scaling reaches 32 tokens"):
        command(
            "convert", saved(source, scaled_llama("linear")), tmp_path / "out", "--context", 999
        )
