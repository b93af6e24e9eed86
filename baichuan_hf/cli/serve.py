"""`baichuan-hf serve`."""

import logging
import os
import re
import socket
from argparse import Namespace

from ..generation.scheduler import Scheduler
from ..server.app import Server
from ..server.service import Service, logger
from .models import Checkpoint


def run(options: Namespace) -> None:
    key = os.environ.get("BAICHUAN_API_KEY") if options.api_key is None else options.api_key
    if key == "":
        raise ValueError("The API key is empty. Give one, or leave it out to serve without.")
    origins = [origin.rstrip("/").lower() for origin in options.cors_origin]
    for origin in origins:
        if not re.fullmatch(r"[a-z-]+://[^/*]+", origin):
            raise ValueError(
                f"--cors-origin names one site, as https://example.com does, not {origin}."
            )
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with socket.create_server((options.host, options.port), family=family) as listener:
        checkpoint, name = Checkpoint(options), options.served_model_name or options.model
        checkpoint.report_unnamed_markers()
        scheduler = Scheduler(checkpoint.load(), options.max_batch, options.cache_memory)
        service = Service(name, scheduler, checkpoint.tokenizer, options.max_queue)
        server = Server(service, key, options.host, origins)
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.setLevel(logging.INFO)
        print(f"Serving {name} at http://{options.host}:{listener.getsockname()[1]}", flush=True)
        server.run([listener])
