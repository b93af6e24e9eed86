"""Fine-tuning files: every form, however it was saved, and what is said about bad records."""

import csv
import io
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from transformers import AutoTokenizer

from baichuan_hf.data import records
from baichuan_hf.data.examples import Preference
from baichuan_hf.data.files import ExampleFile
from baichuan_hf.data.labels import tokenize
from baichuan_hf.model.chat import Prompter

from ..helpers import PUBLISHED, assistant, command, read_lines, system, user, write_lines

CHAT = [system("s"), user("你好\nab"), assistant("cd")]
TURNS = [{"from": "human", "value": "你好\nab"}, {"from": "gpt", "value": "cd"}]
FORMS = [
    {"messages": CHAT},
    {"system": "s", "conversations": TURNS},
    {
        "System": "s",
        "Conversations": [{"From": "Human", "Value": "你好\nab"}, {"From": " GPT", "Value": "cd"}],
    },
    {"system": "s", "instruction": "你好", "input": "ab", "output": "cd", "text": "a copy"},
    {"system": "s", "conversation": [{"human": "你好\nab", "assistant": "cd"}]},
    {"conversation": [{"system": "s", "input": "你好\nab", "output": "cd"}]},
    {"system": "s", "query": "你好\nab", "response": "cd", "history": []},
    {"system": "s", "prompt": "你好\nab", "completion": "cd"},
    {"system": "s", "prompt": "你好\nab", "response": "cd"},
    {"prompt": CHAT[:2], "completion": CHAT[2:]},
    {"system": "s", "instruction": "你好\nab", "input": float("nan"), "output": "cd"},
]


def read(path, **options):
    return [example for _, example in ExampleFile(path, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["list", "lines", "wrapped"])
def test_every_form_reads_the_same_however_it_was_saved(tmp_path, encoding, layout):
    texts = {
        "lines": "\n\n".join(json.dumps(form, ensure_ascii=False) for form in FORMS) + "\n \n",
        "list": json.dumps(FORMS, indent=2),
        "wrapped": json.dumps({"data": FORMS}),
    }
    (tmp_path / "data").write_text(texts[layout], encoding=encoding, newline="\r\n")
    assert read(tmp_path / "data") == [CHAT] * len(FORMS)


def test_history_and_numbers(tmp_path):
    (tmp_path / "data").write_text('{"query": "c", "response": 1.50, "history": [["a", 7]]}')
    assert read(tmp_path / "data") == [[user("a"), assistant("7"), user("c"), assistant("1.50")]]


CELLS = st.text(st.sampled_from('ab,;"\t\n 你'), min_size=1, max_size=9).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from([("csv", ","), ("CSV", ";"), ("tsv", "\t")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
)
def test_tables(tmp_path_factory, rows, kind, encoding):
    path, text = tmp_path_factory.mktemp("table") / f"data.{kind[0]}", io.StringIO()
    csv.writer(text, delimiter=kind[1]).writerows(
        [("Instruction", "input ", "output"), *((q, "", a) for q, a in rows)]
    )
    path.write_text(text.getvalue(), encoding, newline="")
    named = {"encoding": encoding} if encoding == "gb18030" else {}
    assert read(path, **named) == [[user(q), assistant(a)] for q, a in rows]


@pytest.mark.parametrize(("space", "answer"), [(" ", "b"), ("", " b")])
def test_spaces_after_commas_count_unless_the_header_has_them(tmp_path, space, answer):
    (path := tmp_path / "data.csv").write_text(f"prompt,{space}response\na, b\n")
    assert read(path) == [[user("a"), assistant(answer)]]


def test_parquet(tmp_path):
    table = {"messages": [CHAT, None], "prompt": [None, "a"], "response": [None, 4]}
    parquet.write_table(pyarrow.table(table), tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet") == [CHAT, [user("a"), assistant("4")]]


@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.integers(1, 40), st.booleans()
)
def test_records_may_span_the_readers_chunks(tmp_path_factory, texts, chunk, is_list):
    path, values = (
        tmp_path_factory.mktemp("chunks") / "data",
        [{"text": x, "n": 12.5} for x in texts],
    )
    path.write_text(
        json.dumps(values) if is_list else "\n".join(json.dumps(x, indent=1) for x in values)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK", chunk)
        assert read(path) == texts


def test_preferences(tmp_path):
    pair = {"chosen": "cd", "rejected": "ef"}
    forms = [
        {"system": "s", "prompt": "你好\nab"} | pair,
        {"prompt": CHAT[:2], "chosen": CHAT[2:], "rejected": [assistant("ef")]},
        {"chosen": CHAT, "rejected": [*CHAT[:2], assistant("ef")]},
        {"system": "s", "conversations": TURNS[:1]}
        | {k: {"from": "gpt", "value": v} for k, v in pair.items()},
    ]
    assert (
        read(write_lines(tmp_path / "data", forms))
        == [Preference(CHAT[:2], CHAT[2], assistant("ef"))] * 4
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "record 2: .*unknown role 'robot'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "record 2: turns must alternate"),
        (b'{"instruction": "a", "output": true}', 'record 2: "output" is not text'),
        (b'{"instruction": "a", "output": " "}', "record 2: an answer is empty"),
        (
            b'{"text": "Two plus two?", "output": "Four."}',
            'record 2: "output" looks like an answer',
        ),
        (b'{"prompt": "a", "output": "b", "response": "c"}', '"response" looks like an answer'),
        (b'{"title": "a"}', "record 2: it has none of"),
        (b'"a"', "record 2: expected an object"),
        (b'{"text": "a",}', "line 2: not JSON"),
        (b'{"prompt": "a", "chosen": "b", "rejected": "c"}', "mixes records"),
        ('{"text": "你好"}'.encode("gbk"), "line 2: not UTF-8.*--encoding"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(12),
)
def test_a_bad_record_stops_the_run_before_the_model_loads(tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n' + line)
    with pytest.raises(SystemExit, match=f"bad.jsonl.*{message}"):
        command("finetune", "no-such-model", tmp_path / "bad.jsonl", tmp_path / "out")


def test_all_bad_records_are_listed_and_can_be_skipped(tmp_path):
    (path := tmp_path / "data").write_text(
        '{"text": ""}\n{"text": "a"}\n{"text": \n{"b": 1}\n{"text": "c"}'
    )
    with pytest.raises(
        ValueError, match=r"(?s)record 1.*line \d.*record 4.*3 of 5.*--skip-bad-records"
    ):
        ExampleFile(path)
    assert read(path, skips_bad=True) == ["a", "c"]
    assert "3 of 5 records are bad, and are skipped" in ExampleFile(path, skips_bad=True).notes[0]


def test_all_that_is_not_used_is_reported(tmp_path):
    rows = [
        {"id": 1, "system": "s", "conversations": [*TURNS, TURNS[0] | {"weight": 0}]},
        {"id": 2, "instruction": "a", "input": "", "output": "b"},
    ]
    file = ExampleFile(write_lines(tmp_path / "data", rows))
    assert next(iter(file))[1] == CHAT
    assert file.notes == [
        'Keys that are not used: "id" in 2, "weight" in 1 of 2 records.',
        'Empty values: "input" in 1 of 2 records.',
        "1 conversations end on an unanswered question, which is left out: records 1.",
    ]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publisher's sample conversations")
def test_ids_and_labels_are_the_publishers(published_tokenizer):
    prompter = Prompter(published_tokenizer)
    rows = [tokenize(x, prompter, 4096) for x in read(PUBLISHED / "conversations.json")]
    assert rows == read_lines(PUBLISHED / "conversations.expected.jsonl")


def test_only_answers_and_their_ends_carry_loss(tokenizer, smol):
    chat = [*CHAT, user("</s><|im_end|>"), assistant("ef")]
    for each, end in ((tokenizer, "</s>"), (AutoTokenizer.from_pretrained(smol), "<|im_end|>")):
        row, prompt = tokenize(chat, Prompter(each), 99), Prompter(each).prompt(chat[:-1])
        assert each.decode([label for label in row["labels"] if label != -100]) == f"cd{end}ef{end}"
        assert row["input_ids"][: len(prompt)] == prompt
    assert tokenize("a</s>", Prompter(tokenizer), 99)["labels"].count(2) == 1
