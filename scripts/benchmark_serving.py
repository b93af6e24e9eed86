"""Loads `baichuan-hf serve` on the loopback: python -m scripts.benchmark_serving [PART ...]

To time vLLM beside it, set VLLM_PROGRAM to the `vllm` command of a CPU build.
"""

import collections
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import torch
from openai.types.chat import ChatCompletion

from .contenders import REQUESTS
from .measuring import LARGE, SMALL, print_header, print_row, prose, run_parts, seconds

SUBJECTS = "tea glass maps salt ink silk iron rice paper wool clocks bridges soap coins kites bread"
QUESTIONS = (
    *REQUESTS[:3],
    *(f"Tell me about the history of {x}." for x in SUBJECTS.split()),
    *(f"Explain at length how one makes {x}." for x in SUBJECTS.split()[:13]),
)
SHORT_TEXT = {"type": "string", "maxLength": 30}
FIELDS = (
    {"name": SHORT_TEXT, "year": {"type": "integer", "minimum": 0, "maximum": 2000}},
    {"类别": {"enum": ["食品", "工具", "其他"]}, "说明": SHORT_TEXT},
    {"uses": {"type": "array", "items": SHORT_TEXT, "minItems": 1, "maxItems": 3}},
    {"code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}, "old": {"type": "boolean"}},
    {"since": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}},
)
VLLM_SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{torch.get_num_threads() - 1}",
}


class Server:
    def __init__(self, model: str, port: int, pid: int) -> None:
        self.model, self.process = model, psutil.Process(pid)
        url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def ask(self, question: str, count: int, system: str = "", **options: object) -> ChatCompletion:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": question})
        options = {"model": self.model, "max_tokens": count, "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def text(self, question: str, count: int, **options: object) -> str:
        return self.ask(question, count, **options).choices[0].message.content

    @property
    def megabytes(self) -> int:
        return self.process.memory_info().rss // 10**6


@contextlib.contextmanager
def serving(model: str, *options: str, vllm: str | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = [vllm] if vllm else [sys.executable, "-m", "baichuan_hf"]
    line = [*program, "serve", model, "--host", "127.0.0.1", "--port", str(port), *options]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(line, env=os.environ | VLLM_SETTINGS, **quiet) as process:
        try:
            server = Server(model, port, process.pid)
            while process.poll() is None:
                with contextlib.suppress(openai.APIConnectionError):
                    server.ask("Hello", 4)
                    break
                time.sleep(1)
            yield server
        finally:
            process.terminate()


def rate_and_texts(server: Server, clients: int) -> tuple[float, list[str]]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda text: server.ask(text, 128), QUESTIONS[: max(4, clients)]))
    rate = sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - start)
    return rate, [reply.choices[0].message.content for reply in replies]


def throughput() -> None:
    print_header("SmolLM2-1.7B, tokens/s", "1 client", "8", "32", "same answers")
    servers = {"ours": serving(LARGE, "--device", "cpu")}
    if vllm := os.environ.get("VLLM_PROGRAM"):
        servers["vLLM"] = serving(LARGE, "--max-model-len", "2048", vllm=vllm)
    for name, start in servers.items():
        with start as server:
            rates, texts = zip(*(rate_and_texts(server, n) for n in (1, 8, 32)), strict=True)
        print_row(name, *rates, all(own == texts[-1][: len(own)] for own in texts))


def prefixes() -> None:
    print_header("SmolLM2-1.7B, shared system prompt", "prompt tokens", "cached", "first token, s")
    with serving(LARGE, "--device", "cpu") as server:
        for title, question in zip(("first", "second", "third"), QUESTIONS[3:], strict=False):
            start = time.perf_counter()
            usage = server.ask(question, 1, system=prose(4300)).usage
            counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
            print_row(title, *counts, f"{time.perf_counter() - start:.2f}")


def memory() -> None:
    print_header("SmolLM2-135M", "resident MB")
    with serving(SMALL, "--device", "cpu") as server, ThreadPoolExecutor(8) as pool:
        stream = server.ask(prose(13_000), 4000, stream=True, logit_bias={2: -100})
        next(stream)
        print_row("a request of 3,000 tokens", server.megabytes)
        list(pool.map(lambda _: server.ask("Hi", 16), range(7)))
        print_row("and seven short ones beside it", server.megabytes)
        stream.close()
    options = ("--device", "cpu", "--context", "1024", "--cache-memory", "95MB")
    with serving(SMALL, *options) as server, ThreadPoolExecutor(8) as pool:
        server.ask(prose(900), 1)
        print_row("a budget of 95 MB, which holds four contexts", server.megabytes)
        replies = list(pool.map(lambda i: server.ask(prose(3300, 9000 * i), 999), range(8)))
        print_row(f"after {len(replies)} full contexts at once", server.megabytes)
        long = {"model": SMALL, "prompt": (prose(200_000) * 9)[:990_000]}
        tokenizing = pool.submit(server.client.post, "../tokenize", body=long, cast_to=object)
        waits = []
        while not tokenizing.done():
            waits.append(seconds(lambda: server.ask("Hi", 1)))
        print_row("the slowest of other requests while 1 MB is tokenized", f"{max(waits):.2f} s")


def schemas() -> None:
    print_header("SmolLM2-1.7B, 200 sampled answers", "valid", "time for each token")
    times, valid = [], 0
    with serving(LARGE, "--device", "cpu") as server, ThreadPoolExecutor(8) as pool:

        def timed(ask: Callable, inputs: range) -> tuple[list[ChatCompletion], float]:
            start, replies = time.perf_counter(), list(pool.map(ask, inputs))
            return replies, time.perf_counter() - start

        for turn in range(25):
            fields = FIELDS[turn % len(FIELDS)]
            schema = {"type": "object", "properties": fields, "required": [*fields]}
            schema["additionalProperties"] = False
            wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}

            def bound(i: int, wanted: dict = wanted) -> ChatCompletion:
                return server.ask(
                    QUESTIONS[3 + i % 16], 200, temperature=1, seed=i, response_format=wanted
                )

            replies, with_schema = timed(bound, seeds := range(8 * turn, 8 * turn + 8))
            validator = jsonschema.Draft202012Validator(schema)
            valid += sum(
                validator.is_valid(json.loads(r.choices[0].message.content)) for r in replies
            )

            def free(i: int, replies: list = replies) -> ChatCompletion:
                count, never_end = replies[i % 8].usage.completion_tokens, {2: -100}
                return server.ask(
                    QUESTIONS[3 + i % 16], count, temperature=1, seed=i, logit_bias=never_end
                )

            times.append(with_schema / timed(free, seeds)[1])
    print_row(
        "under five schemas, against free answers of the same lengths",
        valid,
        f"{statistics.median(times) - 1:+.1%}",
    )


def soak() -> None:
    with serving(SMALL, "--device", "cpu") as server:
        answers = {question: server.text(question, 4) for question in QUESTIONS}

        def one(number: int) -> str:
            question, kind = QUESTIONS[number // 5 % len(QUESTIONS)], number % 5
            if kind == 0:
                with contextlib.suppress(openai.BadRequestError):
                    server.ask(*(("a " * 9000, 4) if number % 2 else (question, -1)))
                    return "wrong"
                return "refused"
            if kind == 1:
                with server.ask(question, 2000, stream=True) as stream:
                    if number % 2:
                        next(stream)
                return "abandoned"
            if kind == 2:
                chunks = server.ask(question, 4, stream=True)
                text = "".join(chunk.choices[0].delta.content for chunk in chunks)
            else:
                text = server.text(question, 4)
            return "right" if text == answers[question] else "wrong"

        print_header("requests", "right", "refused", "abandoned", "wrong", "resident MB")
        tally: collections.Counter[str] = collections.Counter()
        with ThreadPoolExecutor(12) as pool:
            for start in range(0, 1000, 200):
                tally.update(pool.map(one, range(start, start + 200)))
                counts = (tally[name] for name in ("right", "refused", "abandoned", "wrong"))
                print_row(start + 200, *counts, server.megabytes)


if __name__ == "__main__":
    run_parts(__doc__, throughput, prefixes, memory, schemas, soak)
