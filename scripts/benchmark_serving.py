"""Loads `baichuan-hf serve` on this machine's loopback: python -m scripts.benchmark_serving

First one client against eight. Then 1,000 mixed requests, with malformed and abandoned ones.
"""

import collections
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

from modeling_tests.helpers import serve_command

from .contenders import REQUESTS
from .measuring import LARGE, SMALL, print_header, print_machine, print_row

QUESTIONS = (
    *REQUESTS[:3],
    *(f"Tell me about the history of {x}." for x in ("tea", "glass", "maps", "salt", "ink")),
)


@contextlib.contextmanager
def server(model: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    with serve_command(model, "--device", "cpu") as (url, pid):
        yield (
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
            psutil.Process(pid),
        )


def ask(client: openai.OpenAI, model: str, question: str, count: int, **options: object) -> object:
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=model, messages=messages, max_tokens=count, temperature=0, **options
    )


def throughput(model: str, count: int) -> None:
    rates, texts = [], []
    with server(model) as (client, _):
        ask(client, model, "Hello", 4)
        for clients in (1, 8):
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                replies = list(
                    pool.map(lambda question: ask(client, model, question, count), QUESTIONS)
                )
            rates.append(
                sum(r.usage.completion_tokens for r in replies) / (time.perf_counter() - start)
            )
            texts.append([reply.choices[0].message.content for reply in replies])
    print_row(model, *rates, f"{rates[1] / rates[0]:.2f}×", texts[0] == texts[1])


def soak() -> None:
    with server(SMALL) as (client, process):
        answers = {q: ask(client, SMALL, q, 4).choices[0].message.content for q in QUESTIONS}

        def one(number: int) -> str:
            question, kind = QUESTIONS[number // 5 % len(QUESTIONS)], number % 5
            if kind == 0:
                with contextlib.suppress(openai.BadRequestError):
                    ask(client, SMALL, *(("a " * 9000, 4) if number % 2 else (question, -1)))
                    return "wrong"
                return "refused"
            if kind == 1:
                with ask(client, SMALL, question, 2000, stream=True) as stream:
                    if number % 2:
                        next(stream)
                return "abandoned"
            if kind == 2:
                text = "".join(
                    c.choices[0].delta.content for c in ask(client, SMALL, question, 4, stream=True)
                )
            else:
                text = ask(client, SMALL, question, 4).choices[0].message.content
            return "right" if text == answers[question] else "wrong"

        print_header("requests", "right", "refused", "abandoned", "wrong", "resident MB")
        tally: collections.Counter[str] = collections.Counter()
        with ThreadPoolExecutor(12) as pool:
            for start in range(0, 1000, 200):
                tally.update(pool.map(one, range(start, start + 200)))
                counts = (tally[name] for name in ("right", "refused", "abandoned", "wrong"))
                print_row(start + 200, *counts, process.memory_info().rss // 10**6)


def main() -> None:
    print_machine()
    print_header("tokens/s, up to 192 each", "one client", "eight clients", "ratio", "same answers")
    for model in (SMALL, LARGE):
        throughput(model, 192)
    soak()


if __name__ == "__main__":
    main()
