"""Prometheus metrics, and a log line for each request. Neither holds a request's text."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .service import Service, logger


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = CollectorRegistry()
        common: dict = {"namespace": "baichuan", "registry": self.registry}
        self.requests = Counter("requests", "Finished requests.", ["route", "status"], **common)
        self.tokens = Counter("tokens", "Prompt, cached and completion tokens.", ["kind"], **common)
        buckets = [2.0**power for power in range(-5, 9)]
        self.first_text = Histogram(
            "first_text_seconds", "Time to the first text.", buckets=buckets, **common
        )
        scheduler = service.worker.scheduler
        pool, size = scheduler.pool, scheduler.page_bytes
        for name, meaning, read in (
            ("running", "Completions that share the passes.", lambda: len(scheduler.running)),
            ("waiting", "Completions in the queue.", lambda: service.worker.waiting),
            (
                "cache_used_bytes",
                "Cache in use.",
                lambda: (len(pool.users) - pool.available) * size,
            ),
            ("cache_kept_bytes", "Cache kept for reuse.", lambda: len(pool.idle) * size),
            ("cache_limit_bytes", "The cache's size.", lambda: len(pool.users) * size),
        ):
            Gauge(name, meaning, **common).set_function(read)


class Monitor:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, state = time.monotonic(), 499, scope.setdefault("state", {})

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            route = getattr(scope.get("route"), "path", "-")  # not the path, which is the client's
            line = f"{scope['method']} {route} {status} {time.monotonic() - started:.2f}s"
            self.metrics.requests.labels(route, status).inc()
            if answer := state.get("answer"):
                usage = answer.usage()
                for kind in ("prompt", "cached", "completion"):
                    count = (usage | usage["prompt_tokens_details"])[f"{kind}_tokens"]
                    self.metrics.tokens.labels(kind).inc(count)
                    line += f" {kind}_tokens={count}"
                if answer.first_text_at:
                    self.metrics.first_text.observe(answer.first_text_at - started)
            if route != "/markdown":  # the page asks for this several times a second
                logger.info(line)
