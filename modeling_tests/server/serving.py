"""A server in a thread of the test's own process, and models to put in it."""

import contextlib
import json
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

import openai

from baichuan_hf.generation.scheduler import Scheduler
from baichuan_hf.server.app import Server
from baichuan_hf.server.service import Service

from ..helpers import tiny_model, user

ASK = {"model": "tiny", "messages": [user("ab")], "max_tokens": 12}


@contextlib.contextmanager
def serving(model, tokenizer, key=None, max_batch=4, max_queue=64, origins=(), port=0):
    """Yields an `openai` client, and the server's scheduler."""
    scheduler = Scheduler(model, max_batch)
    server = Server(Service("tiny", scheduler, tokenizer, max_queue), key, origins=origins)
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0) as client:
                yield client, scheduler
        finally:
            server.should_exit = True
            thread.join()


def endless(positions="rotary"):
    return tiny_model(positions, eos_token_id=None, max_position_embeddings=100_000)


def reciting(ids, pause=0.02, **fields):
    """A model that answers every prompt with `ids`, slowly, and then ends."""
    model = tiny_model(**fields)

    def recite(_, args, output):
        if args[0].shape[1] > 1:
            recite.script = iter(ids)
        time.sleep(pause)
        output.logits[:] = 0
        output.logits[..., next(recite.script, 2)] = 99

    model.register_forward_hook(recite)
    return model


def fetch(client, path, body=None, method=None, **headers):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    url = urllib.parse.urljoin(str(client.base_url), path)
    headers = {"Content-Type": "application/json"} | headers
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method))
    except urllib.error.HTTPError as error:
        return error


def post(client, body, path="chat/completions", **headers):
    with fetch(client, path, body, **headers) as response:
        return response.status, json.load(response)
