"""The attention kernel against its plain twin."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baichuan_hf.kernels.tape import Run, Tape
from baichuan_hf.model.attention import AttentionMetadata, alibi_slopes, eager_attention

from ..helpers import assert_close, normal

# Each is compiled for itself: query heads to a key head, head size, and the cache's type.
FORMATS = [(1, 128, torch.bfloat16), (3, 24, torch.float16), (2, 7, torch.float32)]


def attend(processor, query, keys, values, slopes, slots=None):
    """`query` is `[tokens, heads, head_dim]`, for the sequence's last tokens."""
    tape, slots = Tape(len(query), processor), np.arange(keys.shape[2]) if slots is None else slots
    out = tape.attention(query[None].transpose(1, 2), keys, values, slopes)
    tape.run([Run(0, len(query), slots)])
    return out[0]


def by_the_book(query, keys, values, slopes):
    metadata = AttentionMetadata(keys.shape[2] - len(query), slopes=slopes)
    return eager_attention(query[None].transpose(1, 2), keys.float(), values.float(), metadata)[0][
        0
    ]


@pytest.mark.parametrize(("group", "size", "dtype"), FORMATS)
@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 60), st.integers(0, 90), st.booleans(), st.data())
def test_attention(processor, group, size, dtype, key_heads, tokens, earlier, has_slopes, data):
    length, heads = earlier + tokens, key_heads * group
    query = normal(tokens, heads, size).bfloat16().float()
    keys, values = normal(2, 1, key_heads, length + 5, size, dtype=dtype)
    slots = np.random.default_rng(length).permutation(length + 5)[:length]
    slopes = normal(heads).abs() if has_slopes else None
    got = attend(processor, query, keys, values, slopes, slots)
    assert_close(got, by_the_book(query, keys[:, :, slots], values[:, :, slots], slopes), 2e-5)
    row = data.draw(st.integers(0, tokens - 1))
    alone = attend(
        processor, query[row : row + 1], keys, values, slopes, slots[: earlier + row + 1]
    )
    assert alone[0].equal(got[row])


@pytest.mark.parametrize("tokens", [1, 40])
def test_alibi_skips_only_keys_that_cannot_matter(processor, tokens):
    heads, length, slopes = 4, 1500, alibi_slopes(40, "cpu")[[0, 3, 7, 31]]
    query = normal(tokens, heads, 128).bfloat16().float()
    keys, values = normal(2, 1, heads, length, 128, dtype=torch.bfloat16)
    got = attend(processor, query, keys, values, slopes)
    assert_close(got, by_the_book(query, keys, values, slopes), 2e-5)

    # A skipped value is never read, so even NaN there changes nothing.
    poisoned = values.clone()
    poisoned[:, :2, :500] = torch.nan
    assert attend(processor, query, keys, poisoned, slopes).equal(got)

    # One key in each block that is huge, but at a right angle to the queries, stops all skipping.
    query[..., 0], keys[..., 0] = 0, 0
    skipping = attend(processor, query, keys, values, slopes)
    keys[:, :, ::32, 0] = 1e5
    assert attend(processor, query, keys, values, slopes).equal(skipping)
    assert attend(processor, query, keys, poisoned, slopes).isnan().any()

    # A far key with a huge score outweighs its distance.
    keys[..., 0], keys[0, 0, 3] = 0, query[-1, 0] * 200
    got = attend(processor, query, keys, values, slopes)
    assert got[-1, 0].equal(values[0, 0, 3].float())
    assert_close(got[-1], by_the_book(query, keys, values, slopes)[-1], 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_is_rounded_into_the_cache_as_torch_rounds_it(dtype):
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    halfway = (exact + exact.roll(1)) / 2
    floats = torch.cat((exact, halfway, halfway * 1.0001, torch.full((128,), 1e30))).view(
        1, -1, 1, 128
    )
    keys, values = torch.zeros(2, *floats.shape, dtype=dtype)
    tape = Tape(1)
    tape.attention(torch.zeros_like(floats), keys, values, None, new=(floats, floats))
    tape.run([Run(0, 1, np.arange(1))])
    torch.testing.assert_close(values, floats.to(dtype), atol=0, rtol=0, equal_nan=True)
