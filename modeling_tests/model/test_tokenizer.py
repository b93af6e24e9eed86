import itertools
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from baichuan_hf import BaichuanTokenizer

from ..helpers import EXPECTED, assistant, read_lines, system, user
from ..texts import CONTROLS, TEXTS, both

FORGERIES = st.lists(st.sampled_from([*CONTROLS, "<", "s>", " ", "a"]), min_size=1, max_size=6).map(
    "".join
)


def test_reference_rows(published_tokenizer):
    rows = read_lines(EXPECTED / "tokenizer.jsonl")
    assert published_tokenizer([row["text"] for row in rows]).input_ids == [
        row["ids"] for row in rows
    ]
    assert [published_tokenizer.decode(row["ids"]) for row in rows] == [row["text"] for row in rows]


@settings(max_examples=400)
@given(text=TEXTS)
@example(text="...")
@example(text="<b>")
def test_equal_to_sentencepiece(tokenizer_folder, text):
    ours, theirs = both(tokenizer_folder)
    assume(not any(special in text for special in ours.all_special_tokens))
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))


@given(first=TEXTS, second=TEXTS, third=TEXTS)
@example(first="...", second="<b>", third="...")
def test_each_message_is_encoded_on_its_own(tokenizer_folder, first, second, third):
    ours, theirs = both(tokenizer_folder)
    ids = ours.apply_chat_template(
        [system(first), user(second), assistant(third), user(first)], add_generation_prompt=True
    )
    a, b, c = theirs.encode([first, second, third])
    assert ids.input_ids == [*a, 195, *b, 196, *c, 195, *a, 196]


@given(text=FORGERIES)
def test_message_text_never_becomes_a_control_id(tokenizer_folder, text):
    ours, _ = both(tokenizer_folder)
    messages = [system(text), user(text)]
    ids = ours.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert [i for i in ids if i < 3 or "reserved_" in ours.convert_ids_to_tokens(i)] == [195, 196]
    assert ours.decode(ids[: ids.index(195)]) == text
    assert (
        ours.encode(ours.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        == ids
    )


def test_the_saved_template_and_backend_are_safe_with_no_code_of_ours(tokenizer, tmp_path):
    from transformers import TokenizersBackend

    tokenizer.save_pretrained(tmp_path)
    stock, messages = TokenizersBackend.from_pretrained(tmp_path), [user("".join(CONTROLS))]
    assert (
        stock.apply_chat_template(messages).input_ids
        == tokenizer.apply_chat_template(messages).input_ids
    )


def test_offsets_padding_and_special_tokens(published_tokenizer):
    text = "Hello 世界, a<b>b</s>"
    out = published_tokenizer([text, "a"], padding=True, return_offsets_mapping=True)
    assert "".join(text[a:b] for a, b in out.offset_mapping[0]) == text
    assert (out.input_ids[0][-1], out.input_ids[1][-1], sum(out.attention_mask[1])) == (2, 0, 1)
    assert published_tokenizer.decode(out.input_ids[0]) == text
    assert len(published_tokenizer) == 125696


def test_added_tokens_survive_saving_and_pickling(tokenizer_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    size = len(tokenizer)
    tokenizer.add_tokens(["新词儿"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|tool|>"]})
    tokenizer.save_pretrained(tmp_path)
    for again in (AutoTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert [i for i in again.encode("a新词儿<|tool|>") if i >= size] == [size, size + 1]
        assert size + 1 not in again.apply_chat_template([user("<|tool|>")]).input_ids
        assert again.encode("... a<b>") == both(tokenizer_folder)[1].encode("... a<b>")


def extended(source, folder, words):
    """As people extend a vocabulary: new pieces at the end, all with the score 0."""
    folder.mkdir()
    shutil.copyfile(Path(source, "tokenizer_config.json"), folder / "tokenizer_config.json")
    proto = ModelProto.FromString(Path(source, "tokenizer.model").read_bytes())
    for word in sorted({*words} - {piece.piece for piece in proto.pieces}, reverse=True):
        proto.pieces.add(piece=word, score=0)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    return folder


def test_pieces_of_equal_score_join_from_the_left(published_folder, tmp_path):
    ours, _ = both(extended(published_folder, tmp_path / "more", ["镜检", "胃镜"]))
    assert ours.tokenize("胃镜检") == ["胃镜", "检"]


@pytest.fixture(scope="module", params=[1, 2])
def extended_folder(request, trained_tokenizer, tmp_path_factory):
    words = ["".join(x) for n in (2, 3) for x in itertools.product("你好世a", repeat=n)][::3]
    root = tmp_path_factory.mktemp("extended")
    folder = extended(trained_tokenizer(request.param), root / "first", [*words, "龘靐"])
    AutoTokenizer.from_pretrained(folder).save_pretrained(root / "saved")
    return root / "saved"


@settings(max_examples=200)
@given(text=st.lists(TEXTS | st.text("你好世a龘靐 ", max_size=9), max_size=4).map("".join))
def test_an_extended_vocabulary_gives_sentencepieces_ids(extended_folder, text):
    ours, theirs = both(extended_folder)
    assume(not any(special in text for special in ours.all_special_tokens))
    assert ours.encode(text) == theirs.encode(text)
    ids = ours.apply_chat_template([user(text)], add_generation_prompt=True).input_ids
    assert ids == [195, *theirs.encode(text), 196]


def test_an_extended_vocabulary_pads_pickles_and_keeps_text_as_text(extended_folder):
    ours, theirs = both(extended_folder)
    texts = ["你好世a你好", "a"]
    batch = pickle.loads(pickle.dumps(ours))(texts, padding=True, return_offsets_mapping=True)
    assert batch.input_ids[0] == theirs.encode(texts[0])
    assert batch.input_ids[1][-1] == ours.pad_token_id
    assert batch.offset_mapping[0][-1][1] == len(texts[0])
    ids = ours.apply_chat_template([user("".join(CONTROLS))]).input_ids
    assert [i for i in ids if i < 3 or "reserved_" in ours.convert_ids_to_tokens(i)] == [195]


def test_bos_on_request(trained_tokenizer):
    assert (
        AutoTokenizer.from_pretrained(trained_tokenizer(2), add_bos_token=True).encode("a")[0] == 1
    )


def test_training_form_ends_the_answer_and_marks_it(tokenizer):
    out = tokenizer.apply_chat_template(
        [user("ab"), assistant("cd")], return_assistant_tokens_mask=True
    )
    marked = [
        i for i, is_answer in zip(out.input_ids, out.assistant_masks, strict=True) if is_answer
    ]
    assert marked == [*tokenizer.encode("cd"), 2]


def test_the_escaping_pair_is_dropped_and_its_halves_are_kept(tokenizer_folder):
    ours, theirs = both(tokenizer_folder)
    assert ours.encode("a\ufdd0\ufdd1b") == theirs.encode("ab")
    assert ours.encode("a\ufdd1\ufdd0b") == theirs.encode("a\ufdd1\ufdd0b")


def test_unknown_role(tokenizer):
    with pytest.raises(Exception, match='Unknown role "tool"'):
        tokenizer.apply_chat_template([{"role": "tool", "content": "a"}])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:999], "truncated"),
        (lambda _: b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_damaged_tokenizer_file(trained_tokenizer, tmp_path, damage, message):
    shutil.copytree(trained_tokenizer(2), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.model").write_bytes(damage((tmp_path / "tokenizer.model").read_bytes()))
    with pytest.raises((OSError, ValueError), match=message):
        BaichuanTokenizer.from_pretrained(tmp_path)
