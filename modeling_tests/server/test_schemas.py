"""Answers in JSON."""

import json

import jsonschema
import pydantic
import pytest
from transformers import AutoTokenizer

from baichuan_hf import BaichuanForCausalLM

from ..helpers import tiny_model, user
from .serving import ASK, post, serving

SCHEMAS = [
    {"enum": ["是", "否", '龘 "🙂"', None]},
    {"type": "array", "items": {"type": "integer", "minimum": -9, "maximum": 99}, "maxItems": 4},
    {"type": "string", "pattern": "^[0-9]{3}-[你好]{2}$"},
    {
        "type": "object",
        "properties": {"姓名": {"type": "string", "maxLength": 6}, "已婚": {"type": "boolean"}},
        "required": ["姓名"],
        "additionalProperties": False,
    },
    {
        "anyOf": [{"$ref": "#/$defs/a"}, {"const": 1.5}],
        "$defs": {"a": {"type": "string", "format": "date"}},
    },
]


def following(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def test_sampled_answers_validate(tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    with serving(tiny_model(vocab_size=len(tokenizer)), tokenizer, max_batch=8) as (client, _):
        for schema in SCHEMAS:
            options = {"max_tokens": 200, "temperature": 1.5, "n": 8, "seed": 0} | following(schema)
            choices = client.chat.completions.create(**ASK | options).choices
            for choice in choices:
                jsonschema.validate(json.loads(choice.message.content), schema)
            assert {choice.finish_reason for choice in choices} == {"stop"}
            assert len({choice.message.content for choice in choices}) > 1


def test_fixed_text_may_take_whole_words(published_tokenizer):
    """Spelling a key byte by byte would put a real model off."""
    whole = published_tokenizer.encode("姓名")
    options = following({"const": {"姓名": 1}}) | {"logit_bias": {whole[0]: 100}, "logprobs": True}
    with serving(tiny_model(vocab_size=len(published_tokenizer)), published_tokenizer) as (
        client,
        _,
    ):
        choice = client.chat.completions.create(**ASK | options | {"max_tokens": 30}).choices[0]
    assert "姓名" in [entry.token for entry in choice.logprobs.content]


@pytest.mark.parametrize(
    "schema", [{"type": "array", "uniqueItems": True}, {"type": "word"}, {"$ref": "#/a"}], ids=str
)
def test_an_unsupported_schema_is_a_400(tokenizer, schema):
    with serving(tiny_model(), tokenizer) as (client, _):
        status, reply = post(client, ASK | following(schema))
    assert (status, "schema is not supported" in reply["error"]["message"]) == (400, True)


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_in_europe: bool


def test_langchain_and_json_objects_with_a_trained_model(smol):
    langchain = pytest.importorskip("langchain_openai")
    model, question = BaichuanForCausalLM.from_pretrained(smol), "What is the capital of France?"
    with serving(model, AutoTokenizer.from_pretrained(smol)) as (client, _):
        chat = langchain.ChatOpenAI(model="tiny", base_url=str(client.base_url), api_key="none")
        assert chat.with_structured_output(Capital).invoke(question).city == "Paris"
        options = {"messages": [user(f"{question} Answer in JSON.")], "max_tokens": 200}
        reply = client.chat.completions.create(
            **ASK | options, response_format={"type": "json_object"}
        )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
