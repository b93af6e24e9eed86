"""The publisher's numbers, on seeded checkpoints."""

import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ..helpers import EXPECTED, SMALL_CASES, assert_close

WIDE_CASES = [
    pytest.param(f"baichuan2-{size}-wide", marks=pytest.mark.slow) for size in ("7b", "13b")
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def load(request, checkpoint, path, monkeypatch):
    if request.param == "cuda" and os.environ["BAICHUAN_FAST"] == "1":
        monkeypatch.setenv("BAICHUAN_FAST", "gpu")

    def load(case, dtype=torch.float32, **options):
        model = AutoModelForCausalLM.from_pretrained(checkpoint(case), dtype=dtype, **options)
        return model.to(request.param), load_file(EXPECTED / f"{case}.safetensors", request.param)

    return load


@pytest.mark.parametrize("case", [*SMALL_CASES, *WIDE_CASES])
@torch.no_grad()
def test_forward_and_greedy(load, case):
    model, want = load(case)
    for backend in ("eager", "sdpa"):
        model.set_attn_implementation(backend)
        out = model(want["input_ids"], output_hidden_states=True)
        assert_close(out.logits[..., ::251], want["logits"])
        assert_close(out.logits.logsumexp(-1), want["logsumexp"])
        assert_close(out.hidden_states[-1][:, -1], want["last_hidden_state"])
    ids = want["greedy_ids"]
    assert model.generate(ids[:, :16], max_length=ids.shape[1], do_sample=False).equal(ids)


@pytest.mark.parametrize("case", SMALL_CASES)
@torch.no_grad()
def test_left_padding(load, case):
    model, want = load(case)
    mask = want["padded_attention_mask"]
    logits = model(want["padded_input_ids"], mask, (mask.cumsum(-1) - 1).clamp_min(0)).logits
    assert_close(logits[:, -1, ::251], want["padded_last_logits"])


@pytest.mark.parametrize("case", SMALL_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.15)])
@torch.no_grad()
def test_past_the_configured_length(load, case, dtype, tolerance):
    model, want = load(case, dtype)
    logits = model(want["long_input_ids"], logits_to_keep=8).logits
    assert_close(logits[..., ::251], want["long_last_logits"], tolerance)


@pytest.mark.parametrize(
    ("case", "prefix"),
    [*((case, "") for case in SMALL_CASES), ("baichuan2-7b", "z_"), ("baichuan2-13b", "z_")],
)
def test_loss_and_gradients(load, case, prefix):
    model, want = load(case, z_loss_weight=2e-4 if prefix else 0)
    ids = want["input_ids"]
    loss = model.train()(ids, labels=ids if prefix else want["labels"]).loss
    loss.backward()
    assert_close(loss, want[prefix + "loss"].squeeze())
    gradients = {
        "w_pack": model.model.layers[0].self_attn.W_pack.weight.grad[::37],
        "norm": model.model.norm.weight.grad,
        "lm_head": model.lm_head.weight.grad[ids[0, -4:]],
    }
    for name, gradient in gradients.items():
        assert_close(gradient, want[f"{prefix}grad_{name}"], 1e-5)
