"""The GPU path: on CUDA where there is one, and otherwise as far as a CPU can show."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baichuan_hf import gpu_operations, graph
from baichuan_hf.attention import Scope, eager_attention
from baichuan_hf.blocks import QuantizedMatrix
from baichuan_hf.rounding import Rounder

from .helpers import assert_close, random_ids, tiny_model
from .test_kernels import normal

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def graphs(monkeypatch):
    """Switches the path on. Without CUDA, it notes each traced graph and runs it as it is."""
    traced = []
    monkeypatch.setenv("BAICHUAN_FAST", "gpu")
    if DEVICE == "cpu":
        monkeypatch.setattr(
            graph, "COMPILE_OPTIONS", {"backend": lambda g, _: traced.append(g) or g}
        )
    torch._dynamo.reset()
    return traced


@settings(max_examples=12)
@given(
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(1, 70) | st.just(1100),
    st.sampled_from([4, 8]),
)
def test_triton_product(rows, outputs, width, bits):
    pytest.importorskip("triton")
    from baichuan_hf.kernels_triton import quantized_product

    blocks, x = (
        Rounder(lambda _: normal(outputs, width), None)("matrix", bits),
        normal(rows, width),
    )
    x = x.flip(1)  # else it may equal the weight, and their product outgrow float32's precision
    want = x.double() @ QuantizedMatrix(blocks, (outputs, width), torch.float32)[:].double().T
    assert_close(quantized_product(x.to(DEVICE), blocks.to(DEVICE), outputs).cpu(), want)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["alibi", "padded", "packed"])
def test_flex_attention(kind):
    offset, keys = 0 if kind == "packed" else 20, torch.arange(150, device=DEVICE)
    query, (key, value) = (
        normal(2, 4, 150 - offset, 16).to(DEVICE),
        normal(2, 2, 2, 150, 16).to(DEVICE),
    )
    scope = Scope(
        offset,
        is_token=(keys % 7 != torch.tensor([[0], [3]], device=DEVICE))
        if kind == "padded"
        else None,
        examples=keys[None] // 60 if kind == "packed" else None,
        slopes=normal(4).abs().to(DEVICE),
    )
    wrap = gpu_operations.compiled if DEVICE == "cuda" else lambda function: function
    assert_close(
        gpu_operations.flex(query, key, value, scope, wrap),
        eager_attention(query, key, value, scope)[0],
    )


def test_one_graph_serves_every_prompt_and_length(positions, graphs, monkeypatch):
    model = tiny_model(positions, num_key_value_heads=2).to(DEVICE)
    for length, count in ((5, 30), (41, 3), (9, 17)):
        ids = random_ids(2, length).to(DEVICE)
        mask = (torch.arange(length) >= torch.tensor([[0], [3]])).long().to(DEVICE)
        options = {
            "max_new_tokens": count,
            "repetition_penalty": 1.3,
            "return_dict_in_generate": True,
        }
        got = model.generate(ids, attention_mask=mask, **options)
        with monkeypatch.context() as patch:
            patch.setenv("BAICHUAN_FAST", "0")
            want = model.generate(ids, attention_mask=mask, **options)
        assert got.sequences.equal(want.sequences)
        assert_close(got.past_key_values[1][1], want.past_key_values[1][1])
    assert len(graphs) == (DEVICE == "cpu")


def test_sampling_inside_the_graph_keeps_the_distribution(graphs):
    from scipy.stats import chisquare

    model = tiny_model(vocab_size=6, num_hidden_layers=1, eos_token_id=None).to(DEVICE)
    ids, settings = torch.tensor([[3, 4]] * 64, device=DEVICE), {"top_k": 4, "temperature": 2.0}
    torch.manual_seed(0)
    drawn = torch.cat(
        [model.generate(ids, max_new_tokens=2, do_sample=True, **settings) for _ in range(12)]
    )
    with torch.no_grad():
        top = model(drawn[:, :-1]).logits[:, -1].topk(4)
    counts = (top.indices == drawn[:, -1:]).sum(0).double().cpu()
    expected = (top.values.double() / 2).softmax(-1).sum(0).cpu()
    assert chisquare(counts, expected).pvalue > 0.001
    assert len(graphs) == (DEVICE == "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_model_in_the_graph(bits, graphs, monkeypatch):
    model, ids = tiny_model().quantize(bits).cuda(), random_ids(1, 20).cuda()
    got = model.generate(ids, max_new_tokens=20)
    monkeypatch.setenv("BAICHUAN_FAST", "0")
    assert got.equal(model.generate(ids, max_new_tokens=20))


@pytest.mark.gpu
def test_fused_training_has_the_plain_gradients(positions, monkeypatch):
    ids, places, gradients = random_ids(1, 600).cuda(), (torch.arange(600) % 250)[None].cuda(), []
    for switch in ("gpu", "0"):
        monkeypatch.setenv("BAICHUAN_FAST", switch)
        model = tiny_model(positions, hidden_size=96).cuda().train()
        loss = model(ids, position_ids=places, labels=ids).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
