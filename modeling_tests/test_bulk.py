"""Large amounts of text take a kernel, and must give what the tokenizers library gives."""

import functools
import pickle

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from baichuan_hf.prompts import BREAK

from .texts import BITS, CONTROLS, TEXTS, both

FILLER = "The 3 hares, 三只兔子... " * 500
TRICKY = [*BITS, *CONTROLS, *BREAK, BREAK, "-->", "---", "<!--", "新词儿", "\x00", "é", "🦦", "𠀀"]
BATCHES = st.lists(
    st.lists(st.sampled_from(TRICKY) | st.text(max_size=3), max_size=12).map("".join), max_size=4
)


def busy(source, **options):
    tokenizer = AutoTokenizer.from_pretrained(source, **options)
    tokenizer([FILLER] * 200, verbose=False)
    return tokenizer


@functools.cache
def extended(source):
    tokenizer = busy(source)
    tokenizer.add_tokens(["新词儿", "a <", "b>a", "哈哈"])
    tokenizer.add_special_tokens({"extra_special_tokens": [".<", "12 "]})
    return tokenizer


shared = functools.cache(busy)


def took_the_kernel(result):
    return type(result.encodings) is not list


def stock(tokenizer, texts, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BAICHUAN_FAST", "0")
        result = tokenizer(texts, **options)
    assert not took_the_kernel(result)
    return result


@settings(max_examples=100)
@given(texts=st.lists(TEXTS, max_size=8))
@example(texts=["...", "", "<b>"])
def test_equal_to_sentencepiece(tokenizer_folder, texts):
    texts = [text for text in texts if not any(control in text for control in CONTROLS)]
    result = shared(tokenizer_folder)([*texts, FILLER], verbose=False)
    assert took_the_kernel(result)
    assert result.input_ids == both(tokenizer_folder)[1].encode([*texts, FILLER])


@settings(max_examples=100)
@given(texts=BATCHES)
@example(texts=["</s>...</s>", "a" * 5000])
@example(texts=[f"<{BREAK}s>", f".{BREAK}..", f"{BREAK[0]}{BREAK}{BREAK[1]}", BREAK])
def test_control_and_added_tokens(tokenizer_folder, texts):
    for tokenizer in (shared(tokenizer_folder), extended(tokenizer_folder)):
        assert took_the_kernel(tokenizer([FILLER], verbose=False))
        assert tokenizer([FILLER, *texts]).data == stock(tokenizer, [FILLER, *texts]).data


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "max_length": 9},
        {"truncation": True, "padding": "max_length", "max_length": 16, "return_tensors": "np"},
        {"padding": True, "pad_to_multiple_of": 7, "return_tensors": "pt"},
        {"padding": "max_length", "max_length": 5, "pad_to_multiple_of": 4},
        {"return_attention_mask": False, "add_special_tokens": False},
    ],
)
def test_options_and_offsets(trained_tokenizer, side, options):
    tokenizer = shared(trained_tokenizer(2), padding_side=side, truncation_side=side)
    texts = ["ab 你好</s>", "", FILLER]
    ours, theirs = tokenizer(texts, **options), stock(tokenizer, texts, **options)
    assert took_the_kernel(ours)
    assert repr(ours.data) == repr(theirs.data)
    for result in (ours, pickle.loads(pickle.dumps(ours))):
        assert [list(map(int, row)) for row in result.input_ids] == [
            e.ids for e in theirs.encodings
        ]
        assert (result.tokens(0), result[2].offsets) == (theirs.tokens(0), theirs[2].offsets)
        assert result.char_to_token(0, 3) == theirs.char_to_token(0, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["hares"]),
        lambda t: t.add_tokens([AddedToken("hares", lstrip=True)]),
        lambda t: setattr(t, "add_bos_token", True),
        lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.Lowercase()),
    ],
)
def test_a_changed_tokenizer_is_followed(trained_tokenizer, change):
    tokenizer, texts = busy(trained_tokenizer(2)), [f"{FILLER}</s>"]
    before = tokenizer(texts)
    change(tokenizer)
    assert before.data != tokenizer(texts).data == stock(tokenizer, texts).data
    with pytest.raises(RuntimeError, match="has changed since"):
        before.tokens()


@pytest.mark.parametrize(
    "option", ["split_special_tokens", "return_offsets_mapping", "return_special_tokens_mask"]
)
def test_other_options_are_left_to_the_library(trained_tokenizer, option):
    tokenizer, texts = shared(trained_tokenizer(2)), [f"{FILLER}</s>"]
    asked = tokenizer(texts, **{option: True}).data
    assert tokenizer(texts).data != asked == stock(tokenizer, texts, **{option: True}).data


def test_use_does_not_change_the_key_to_datasets_cache(trained_tokenizer):
    fresh = AutoTokenizer.from_pretrained(trained_tokenizer(2))
    assert pickle.dumps(busy(trained_tokenizer(2))) == pickle.dumps(fresh)
