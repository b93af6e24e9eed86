import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ..helpers import command, saved, start_command, user, wait_until
from ..server.serving import ASK, endless, fetch, post


def metric(client, name, **labels):
    families = text_string_to_metric_families(fetch(client, "/metrics").read().decode())
    samples = (sample for family in families for sample in family.samples)
    return next(x.value for x in samples if (x.name, x.labels) == (f"baichuan_{name}", labels))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_it_serves_counts_logs_and_stops_cleanly(tokenizer, tmp_path, stop):
    options = [
        "--port",
        "0",
        "--quantize",
        "8",
        "--served-model-name",
        "tiny",
        "--cache-memory",
        "300MB",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    server = start_command("serve", saved(tmp_path, endless(), tokenizer), *options, **pipes)
    try:
        url = server.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        client.chat.completions.create(**ASK | {"messages": [user("a secret")]})
        assert fetch(client, "/health").status == 200
        assert metric(client, "tokens_total", kind="completion") == 12
        assert 299e6 < metric(client, "cache_limit_bytes") <= 300e6

        long = ASK | {"max_tokens": 99_000}
        with ThreadPoolExecutor(2) as pool:
            whole = pool.submit(post, client, long)
            streamed = pool.submit(list, client.chat.completions.create(**long, stream=True))
            wait_until(lambda: metric(client, "running") == 2)
            server.send_signal(stop)
        assert (whole.result()[0], whole.result()[1]["error"]["code"]) == (
            503,
            "server_shutting_down",
        )
        with pytest.raises(openai.APIError, match="shutting down"):
            streamed.result()
        log = server.communicate(timeout=60)[1]
    finally:
        server.kill()
    assert log.count("POST /v1/chat/completions") == 3
    assert "completion_tokens=12" in log
    assert "names no chat format" in log
    assert "secret" not in log
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cors-origin", "*"], "names one site"),
        (["--api-key", ""], "API key is empty"),
        (["--cache-memory", "9kB"], "Raise --cache-memory"),
    ],
)
def test_refusals(tiny_folder, options, message):
    with pytest.raises(SystemExit, match=message):
        command("serve", tiny_folder, "--port", 0, *options)
