import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import GenerationConfig

from baichuan_hf.model.chat import Prompter

from ..helpers import logits, system, tiny_model, user, wait_until
from .serving import ASK, endless, fetch, post, reciting, serving


@pytest.fixture(scope="module")
def client(tokenizer):
    with serving(tiny_model(eos_token_id=None, max_position_embeddings=64), tokenizer) as (own, _):
        yield own


def test_chat_equals_the_models_own_whole_and_streamed(client, tokenizer):
    messages = [system("cd"), user("ab <reserved_107></s>")]
    want = tiny_model(eos_token_id=None).chat(
        tokenizer, messages, False, GenerationConfig(max_new_tokens=12)
    )
    whole = client.chat.completions.create(**ASK | {"messages": messages})
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (want, "length")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)

    options = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ASK | options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == want
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    whole.usage.prompt_tokens_details.cached_tokens = (len(prompt) - 1) // 16 * 16  # whole pages
    assert last.usage == whole.usage


def test_completions_models_and_seeds(client, tokenizer):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("tiny").id]
        == ["tiny"]
    )
    ask = {"model": "tiny", "max_tokens": 500}
    both = client.completions.create(prompt=["ab", "cd ef"], **ask)
    alone = client.completions.create(prompt=tokenizer.encode("cd ef"), **ask)
    assert both.choices[1].text == alone.choices[0].text != both.choices[0].text
    assert alone.usage.total_tokens == 64

    sampled = {
        "prompt": "ab",
        "temperature": 1,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "n": 2,
        **ask,
    }
    first, again, other = (
        [c.text for c in client.completions.create(seed=s, **sampled).choices] for s in (1, 1, 9)
    )
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("stop", "text"),
    [(None, "12 龘 345"), ("龘 3", "12 "), (["45", "34"], "12 龘 "), ("456", "12 龘 345")],
)
def test_stop_strings_and_end_of_text(tokenizer, stop, text):
    with serving(reciting(tokenizer.encode("12 龘 345")), tokenizer) as (client, _):
        chunks = [
            c.choices[0]
            for c in client.chat.completions.create(
                **ASK | {"max_tokens": 40}, stop=stop, stream=True
            )
        ]
    assert ("".join(chunk.delta.content for chunk in chunks), chunks[-1].finish_reason) == (
        text,
        "stop",
    )


def test_concurrent_requests_share_passes_and_keep_their_answers(positions, path, tokenizer):
    def ask(i):
        request = ASK | {"messages": [user("1" * (1 + 37 * i))], "max_tokens": 150 + 20 * (i % 3)}
        return client.chat.completions.create(**request).choices[0].message.content

    with (
        serving(endless(positions), tokenizer) as (client, scheduler),
        ThreadPoolExecutor(7) as pool,
    ):
        alone, sizes, plan = list(map(ask, range(7))), [], scheduler.plan

        def plan_once_all_have_come():
            wait_until(lambda: sizes or len(scheduler.running) + len(scheduler.waiting) == 7)
            sizes.append(len(scheduler.running))
            return plan()

        scheduler.plan = plan_once_all_have_come
        assert list(pool.map(ask, range(7))) == alone
    assert max(sizes) == 4


@pytest.mark.parametrize("name", ["suppress_tokens", "bad_words_ids", "stop_strings", "min_p"])
def test_the_models_generation_config_is_followed(tokenizer, name):
    model = endless()
    plain = model.chat(tokenizer, [user("ab")], max_new_tokens=12)
    ids = torch.tensor([Prompter(tokenizer).prompt([user("ab")])])
    first, second = model.generate(ids, max_new_tokens=2)[0, -2:].tolist()
    settings = {
        "suppress_tokens": {"suppress_tokens": [first]},
        "bad_words_ids": {"bad_words_ids": [[first, second]]},
        "stop_strings": {"stop_strings": [plain.replace("\ufffd", "")[:2]]},
        "min_p": {"do_sample": True, "min_p": 1.0},
    }
    model.generation_config.update(**settings[name])
    want = model.chat(tokenizer, [user("ab")], max_new_tokens=12)
    with serving(model, tokenizer) as (client, _):
        assert client.chat.completions.create(**ASK).choices[0].message.content == want
    assert (want == plain) == (name == "min_p")


@pytest.mark.parametrize("drafts", [0, 7])
def test_max_draft_tokens_is_followed(tokenizer, passes, steady_clock, drafts):
    model = endless()
    model.generation_config.max_draft_tokens = drafts
    with serving(model, tokenizer) as (client, _):
        client.chat.completions.create(**ASK | {"max_tokens": 40}, logit_bias={400: 100})
    assert (max(passes[1:]) > 1) == bool(drafts)


def test_prefixes_are_reused_with_the_same_bits_and_reported(tokenizer, passes):
    def ask(client, question, **options):
        messages = [system("1" * 200), user(question)]
        return client.chat.completions.create(
            **ASK | {"messages": messages}, logprobs=True, **options
        )

    with serving(endless(), tokenizer) as (client, _):
        fresh = ask(client, "cd")
    with serving(endless(), tokenizer) as (client, _):
        passes.clear()
        first = ask(client, "ab", n=3)
        assert sum(passes) < 400
        later = ask(client, "cd")
    assert [x.usage.prompt_tokens_details.cached_tokens for x in (first, later)] == [0, 192]
    assert later.choices == fresh.choices


def test_tokenizing_one_prompt_holds_up_no_other(tokenizer, monkeypatch):
    began, may_end, prompt = threading.Event(), threading.Event(), Prompter.prompt

    def slow(self, messages):
        if messages[0]["content"] == "slow":
            began.set()
            assert may_end.wait(60)
        return prompt(self, messages)

    monkeypatch.setattr(Prompter, "prompt", slow)
    with serving(tiny_model(), tokenizer) as (client, _), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(post, client, ASK | {"messages": [user("slow")]})
        began.wait()
        assert (post(client, ASK)[0], waiting.done()) == (200, False)
        may_end.set()
        assert waiting.result()[0] == 200


def test_logprobs_are_the_models_own(client, tokenizer):
    ids = tokenizer.encode("ab cd 你好")
    want = logits(tiny_model(), torch.tensor([ids]))[0].log_softmax(-1)
    ask = {"model": "tiny", "prompt": "ab cd 你好", "logprobs": 2, "echo": True}
    only, more = (client.completions.create(**ask, max_tokens=n).choices[0] for n in (0, 1))
    assert (only.text, "".join(only.logprobs.tokens)) == ("ab cd 你好",) * 2
    scores = [None, *want[range(len(ids) - 1), ids[1:]].tolist(), want[-1].max().item()]
    assert more.logprobs.token_logprobs == pytest.approx(scores, abs=1e-4)
    assert only.logprobs.token_logprobs == more.logprobs.token_logprobs[:-1]
    assert [
        only.text[at:][: len(x)]
        for at, x in zip(only.logprobs.text_offset, only.logprobs.tokens, strict=True)
    ] == only.logprobs.tokens

    prompt = torch.tensor([Prompter(tokenizer).prompt(ASK["messages"])])
    want = logits(tiny_model(), prompt)[0, -1].log_softmax(-1).topk(3).values.tolist()
    whole = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3).choices[0]
    assert [x.logprob for x in whole.logprobs.content[0].top_logprobs] == pytest.approx(
        want, abs=1e-4
    )
    chunks = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, stream=True)
    assert [x for c in chunks for x in c.choices[0].logprobs.content] == whole.logprobs.content


def test_logit_bias_and_min_p(client, tokenizer):
    def text(**options):
        return client.chat.completions.create(**ASK, **options).choices[0].message.content

    assert text(logit_bias={tokenizer.encode("1")[0]: 100}) == "1" * 12
    assert text(temperature=2, extra_body={"min_p": 1}) == text() != text(temperature=2, seed=0)


def test_leading_system_and_developer_messages_are_joined(client, tokenizer):
    messages = [
        system("a"),
        {"role": "developer", "content": [{"type": "text", "text": "b"}]},
        user("c"),
    ]
    want = Prompter(tokenizer).prompt([system("a\n\nb"), user("c")])
    assert post(client, {"messages": messages}, "/tokenize")[1]["tokens"] == want
    assert post(client, ASK | {"messages": messages})[1]["usage"]["prompt_tokens"] == len(want)
    assert post(client, {"prompt": "ab cd"}, "/tokenize")[1]["tokens"] == tokenizer.encode("ab cd")


def test_replies_fit_the_types_of_openais_specification(client):
    """The `openai` package's types are generated from it. Its client does not check them."""
    ask = ASK | {"n": 2, "logprobs": True, "top_logprobs": 1}
    replies = [ChatCompletion.model_validate(post(client, ask)[1], strict=True)]
    ask = {"prompt": "ab", "logprobs": 1, "max_tokens": 3}
    replies.append(Completion.model_validate(post(client, ask, "completions")[1], strict=True))
    ask = ASK | {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    with fetch(client, "chat/completions", ask) as response:
        *events, done, _ = response.read().decode().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    replies += [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]
    assert not any(reply.model_extra for reply in replies)
    assert [chunk["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 10_000, 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        ([], 400, "object"),
        (ASK | {"messages": []}, 400, "messages"),
        (ASK | {"messages": [{"role": "robot", "content": "a"}]}, 400, "messages.0.role"),
        (ASK | {"messages": [user("a"), system("b")]}, 400, "must come first"),
        (ASK | {"messages": [user("1" * 70)]}, 400, "72 tokens, and the context holds 64"),
        (ASK | {"messages": [user("1" * 2**20)]}, 413, "larger than"),
        (ASK | {"temperature": float("nan")}, 400, "temperature"),
        (ASK | {"max_tokens": 0}, 400, "max_tokens"),
        (ASK | {"top_logprobs": 2}, 400, "needs logprobs"),
        (ASK | {"temprature": 1}, 400, "temprature: this server has no such field"),
        (ASK | {"guided_choice": ["a"]}, 400, "guided_choice"),
        (ASK | {"grammar": "root ::= 'a'"}, 400, "grammar"),
        (ASK | {"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        (ASK | {"messages": [user("a") | {"name": "b"}]}, 400, "messages.0.name"),
        (ASK | {"logit_bias": {"600": 1}}, 400, "ids below 600"),
        (ASK | {"model": "other"}, 404, "only the model 'tiny'"),
    ],
    ids=range(19),
)
def test_bad_requests_get_openai_errors_and_the_server_goes_on(client, body, status, message):
    got, reply = post(client, body)
    assert (got, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert message in reply["error"]["message"]
    assert post(client, ASK)[0] == 200


def test_other_refusals(client):
    for prompt in ("", [600], [[]], ["a"] * 17):
        assert post(client, {"prompt": prompt}, "completions")[0] == 400
    assert post(client, ASK, "embeddings")[1]["error"]["message"] == "Not Found"
    assert post(client, ASK, Host="other.example")[0] == 403
    assert post(client, ASK, **{"Content-Type": "text/plain"})[0] == 415


def test_api_key(tokenizer):
    with serving(tiny_model(), tokenizer, key="secret") as (client, _):
        assert client.chat.completions.create(**ASK).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        assert post(client, ASK)[0] == 401
        statuses = [fetch(client, path).status for path in ("/metrics", "/health", "/")]
        assert statuses == [401, 200, 200]


def test_cors_is_for_named_origins_only(client, tokenizer):
    def allowed(client, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with fetch(client, "chat/completions", method="OPTIONS", **asking) as response:
            return response.headers["Access-Control-Allow-Origin"]

    assert allowed(client, "https://a.example") is None
    with serving(tiny_model(), tokenizer, "secret", origins=["https://a.example"]) as (own, _):
        assert allowed(own, "https://a.example") == "https://a.example"
        assert allowed(own, "https://b.example") is None


def test_a_tokenizer_larger_than_the_model_is_a_400(tokenizer):
    with serving(tiny_model(vocab_size=300), tokenizer) as (client, _):
        status, reply = post(client, ASK)
    assert (status, "only 300 tokens" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_is_refused_and_clients_that_leave_free_it(tokenizer, stream):
    body = json.dumps(ASK | {"max_tokens": 90_000, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}"
    with serving(endless(), tokenizer, max_batch=1, max_queue=1) as (client, scheduler):
        with contextlib.ExitStack() as connections:
            for is_placed in (lambda: scheduler.running, lambda: scheduler.waiting):
                connection = connections.enter_context(
                    socket.create_connection(("127.0.0.1", client.base_url.port))
                )
                connection.sendall(f"{head}\r\n\r\n{body}".encode())
                wait_until(is_placed)
            jobs = [scheduler.running[0].job, *scheduler.waiting]
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**ASK)
        wait_until(lambda: all(job.is_over for job in jobs))
        assert all(job.made < 90_000 for job in jobs)
        assert client.chat.completions.create(**ASK).choices


def test_a_failure_in_the_model_ends_only_its_request(tokenizer):
    model = tiny_model()
    with serving(model, tokenizer) as (client, _):
        with model.lm_head.register_forward_hook(lambda *args: args[2] * torch.nan):
            assert post(client, ASK | {"temperature": 1})[0] == 500
        assert post(client, ASK)[0] == 200
