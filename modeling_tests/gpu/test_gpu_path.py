"""The GPU path: on CUDA where there is one, and otherwise as far as a CPU can show."""

import contextlib
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensor, FakeTensorMode

from baichuan_hf.gpu import graph, operations
from baichuan_hf.model.attention import AttentionMetadata, eager_attention
from baichuan_hf.training.loss import TiledLoss

from ..helpers import ROOT, assert_close, normal, random_ids, run_python, tiny_model
from ..kernels.test_products import quantized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def graphs(monkeypatch):
    """Switches the path on, and counts the graphs that it compiles. A CPU runs them as traced."""
    monkeypatch.setenv("BAICHUAN_FAST", "gpu")
    if DEVICE == "cpu":
        monkeypatch.setattr(graph, "COMPILE_OPTIONS", {"backend": "eager"})
    torch._dynamo.reset()
    stats = torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    return lambda: stats["unique_graphs"] - before


@settings(max_examples=12)
@given(
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(1, 70) | st.just(1100),
    st.sampled_from([4, 8]),
)
def test_triton_product(rows, outputs, width, bits):
    pytest.importorskip("triton")
    from baichuan_hf.gpu.triton_kernels import quantized_product

    blocks, x = quantized(normal(outputs, width), bits), normal(rows, width)
    x = x.flip(1)  # else it may equal the weight, and their product outgrow float32's precision
    got = quantized_product(x.to(DEVICE), blocks._replace(data=blocks.data.to(DEVICE)))
    assert_close(got.cpu(), x.double() @ blocks().double().T)


@pytest.mark.slow
def test_triton_kernels_compile_for_a100_and_h100():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    out = run_python(ROOT / "modeling_tests" / "gpu" / "compile_triton.py", env=env)
    assert out.count("sm_80") == out.count("sm_90") == 4


def on_fake_device(model, device):
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, x in table.items():
                if x is not None:
                    fake = torch.empty(x.shape, dtype=x.dtype, device=device)
                    table[name] = fake.requires_grad_(x.requires_grad)
    return model


@pytest.mark.parametrize("device", ["cuda:0", "meta"])
@pytest.mark.parametrize("bits", [None, 4])
def test_no_tensor_is_left_on_the_cpu(positions, bits, device, monkeypatch):
    """Fake tensors have no data, and torch refuses to mix their devices.

    Autograd needs a real GPU even for fake ones, so the backward pass uses the meta device.
    """
    if device != "meta" and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch, though no GPU")
    monkeypatch.setattr(FakeTensor, "__bool__", lambda _: False)  # so there is padding
    if device == "meta":  # which has no autocast
        monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    model = tiny_model(positions, num_key_value_heads=2, z_loss_weight=0.1, use_cache=False)
    model = model.quantize(bits) if bits else model
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(device == "meta"):
        model, ids = (
            on_fake_device(model, device),
            torch.zeros(2, 9, dtype=torch.long, device=device),
        )
        head = model.lm_head.stored if bits else model.lm_head.weight
        terms = TiledLoss.apply(model.model(ids)[0].flatten(0, 1), head, ids.flatten(), not bits)
        loss = model(ids, torch.ones_like(ids), labels=ids).loss + sum(terms).sum()
        if device == "meta":
            loss.backward()
            assert model.model.norm.weight.grad.is_meta
        with torch.no_grad():
            cache, mask = model(ids, use_cache=True).past_key_values, ids.new_ones(2, 10)
            step = model(ids[:, :1], mask, past_key_values=cache).logits
        assert str(loss.device) == str(step.device) == device


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["alibi", "padded", "packed"])
def test_flex_attention(kind):
    offset, keys = 0 if kind == "packed" else 20, torch.arange(150, device=DEVICE)
    query = normal(2, 4, 150 - offset, 16).to(DEVICE)
    (key, value) = normal(2, 2, 2, 150, 16).to(DEVICE)
    metadata = AttentionMetadata(
        offset,
        is_token=(keys % 7 != torch.tensor([[0], [3]], device=DEVICE))
        if kind == "padded"
        else None,
        examples=keys[None] // 60 if kind == "packed" else None,
        slopes=normal(4).abs().to(DEVICE),
    )
    wrap = operations.compiled if DEVICE == "cuda" else lambda function: function
    assert_close(
        operations.flex(query, key, value, metadata, wrap),
        eager_attention(query, key, value, metadata)[0],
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
        assert_close(*(x.past_key_values[1][1][:, :, 3:] for x in (got, want)))  # past the padding
    assert graphs() == 1


def test_sampling_from_the_graph_keeps_the_distribution(graphs):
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
    assert graphs() == 1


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
