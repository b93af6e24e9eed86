"""A sequence's logits have the same bits however it is batched, cut into chunks or cached."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from baichuan_hf.generation.jobs import Scoring
from baichuan_hf.generation.scheduler import Scheduler
from baichuan_hf.kernels.dispatch import most_kernel_rows
from baichuan_hf.model.cache import CACHE_NAME

from ..helpers import random_ids, tiny_model

KINDS = [torch.float32, torch.bfloat16, torch.float16, 8, 4]
LENGTHS = st.lists(st.integers(1, 40) | st.integers(200, 300), min_size=1, max_size=5)


@pytest.fixture(scope="module", params=KINDS, ids=str)
def models(request):
    is_quantized = request.param in (8, 4)
    if most_kernel_rows(None if is_quantized else request.param) < math.inf:
        pytest.skip("on this processor, torch multiplies many rows of this type")

    @functools.cache
    def model(positions):
        sizes = {"hidden_size": 64, "num_attention_heads": 2, "eos_token_id": None}
        made = tiny_model(positions, torch.bfloat16 if is_quantized else request.param, **sizes)
        return made.quantize(request.param) if is_quantized else made

    return st.sampled_from(["rotary", "alibi"]).map(model)


def generated(model, ids, count=4, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    out = model.generate(
        ids, max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(out.logits, 1), out


@settings(max_examples=12)
@given(LENGTHS, st.sampled_from([1, 13]), st.none() | st.integers(1, 70), st.data())
def test_in_any_batch_and_any_chunks(models, lengths, copies, chunk, data):
    model, prompts = data.draw(models), [random_ids(1, n, seed=n) for n in lengths]
    ids = torch.cat([F.pad(x, (max(lengths) - x.shape[1], 0)) for x in prompts] * copies)
    together, _ = generated(model, ids, attention_mask=(ids > 0).long(), prefill_chunk_size=chunk)
    assert together.equal(torch.cat([generated(model, x)[0] for x in prompts] * copies))


@settings(max_examples=12)
@given(LENGTHS, st.data())
def test_with_a_kept_cache_or_a_new_one(models, lengths, data):
    model, ids, kept = data.draw(models), random_ids(1, 0), {}
    for length in lengths:
        ids = torch.cat((ids, random_ids(1, length)), dim=1)
        got, out = generated(model, ids, **kept)
        assert got.equal(generated(model, ids)[0])
        ids, kept = out.sequences, {CACHE_NAME: out.past_key_values}


@settings(max_examples=12)
@given(LENGTHS, st.integers(1, 5), st.data())
def test_in_the_scheduler_with_shared_starts(models, lengths, max_batch, data):
    model, start, results = data.draw(models), random_ids(70).tolist(), {}
    assume(len(set(lengths)) == len(lengths))
    prompts = {n: start[: 2 * n] + random_ids(n, seed=n).tolist() for n in lengths}

    def job(name):
        ids = prompts[name]
        return Scoring(ids, len(ids) - 1, lambda logits, _: results.update({name: logits.clone()}))

    list(Scheduler(model, max_batch).run(map(job, prompts)))
    for name, ids in prompts.items():
        assert results[name].equal(generated(model, torch.tensor([ids]), 1)[0][0])
