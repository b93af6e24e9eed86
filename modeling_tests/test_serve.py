import contextlib
import json
import select
import shutil
import socket
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import uvicorn
from transformers import GenerationConfig

from baichuan_hf.tools.serve import build_app
from baichuan_hf.tools.service import Service

from .helpers import serve_command, system, tiny_model, user

ASK = {"model": "tiny", "messages": [user("ab")], "max_tokens": 12}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, tokenizer, key=None, max_batch=4, max_queue=64):
    service = Service("tiny", model, tokenizer, max_batch, max_queue)
    server = uvicorn.Server(
        uvicorn.Config(build_app(service, key), log_level="warning", timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(
                base_url=url, api_key=key or "none", max_retries=0, timeout=60
            ) as client:
                yield client, service.batcher
        finally:
            server.should_exit = True
            thread.join()
            service.batcher.close()


def endless(positions="rotary"):
    return tiny_model(positions, eos_token_id=None, max_position_embeddings=100_000)


def reciting(ids):
    """A model that answers every prompt with `ids`, a few a second, and then ends."""
    model = tiny_model()

    def recite(_, args, kwargs, output):
        if args[0].shape[1] > 1:
            recite.script = iter(ids)
        time.sleep(0.02)
        output.logits[:] = 0
        output.logits[..., next(recite.script, 2)] = 99

    model.register_forward_hook(recite, with_kwargs=True)
    return model


@pytest.fixture(scope="module")
def client(tokenizer):
    with serving(tiny_model(eos_token_id=None, max_position_embeddings=64), tokenizer) as (
        client,
        _,
    ):
        yield client


def post(client, body, path="chat/completions", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        f"{client.base_url}{path}", data, {"Content-Type": "application/json"} | headers
    )
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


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

    with serving(endless(positions), tokenizer) as (client, batcher), ThreadPoolExecutor(7) as pool:
        alone, sizes, advance = list(map(ask, range(7))), [], batcher.advance
        batcher.advance = lambda: sizes.append(len(batcher.running)) or advance()
        assert list(pool.map(ask, range(7))) == alone
    assert max(sizes) == 4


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
        (ASK | {"logprobs": True}, 400, "logprobs is not supported"),
        (ASK | {"model": "other"}, 404, "only the model 'tiny'"),
    ],
    ids=range(13),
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
        assert post(client, {"data": ["ab", []]}, "../gradio_api/queue/join")[0] == 401


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_is_refused_and_clients_that_leave_free_it(tokenizer, stream):
    body = json.dumps(ASK | {"max_tokens": 90_000, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}"
    with serving(endless(), tokenizer, max_batch=1, max_queue=1) as (client, batcher):
        with contextlib.ExitStack() as connections:
            for is_placed in (lambda: batcher.running, lambda: batcher.waiting):
                connection = connections.enter_context(
                    socket.create_connection(("127.0.0.1", client.base_url.port))
                )
                connection.sendall(f"{head}\r\n\r\n{body}".encode())
                wait_until(is_placed)
            jobs = [batcher.running[0].job, *batcher.waiting]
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


def test_the_command_serves_on_loopback(tiny_folder):
    with serve_command(tiny_folder, "--quantize", "8") as (url, _):
        assert url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        assert client.chat.completions.create(
            **ASK | {"model": str(tiny_folder)}
        ).usage.total_tokens


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_streams_and_an_answer_can_neither_run_code_nor_fetch(tokenizer):
    playwright = pytest.importorskip("playwright.sync_api")
    with socket.create_server(("127.0.0.1", 0)) as other_host:
        image = f"http://127.0.0.1:{other_host.getsockname()[1]}/a.png"
        text = f'**ab** <img src=x onerror="window.ran=1"> ![a]({image}) cd ef done'
        model = reciting(tokenizer.encode(text))
        with serving(model, tokenizer) as (client, _), playwright.sync_playwright() as run:
            page = run.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{client.base_url.port}")
            answers, seen = page.get_by_test_id("bot"), set()
            for turn in range(2):
                page.get_by_role("textbox").fill("ab")
                page.get_by_role("textbox").press("Enter")
                wait_until(lambda n=turn: seen.add(x := answers.nth(n).inner_text()) or "done" in x)
                page.wait_for_selector("button.submit-button")
            assert len(seen) > 2
            assert answers.locator("strong").all_inner_texts() == ["ab", "ab"]
            assert page.evaluate("window.ran") is None
        assert select.select([other_host], [], [], 0)[0] == []
