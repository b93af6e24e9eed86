"""The thread that runs the scheduler."""

import threading

from ..generation.jobs import Job
from ..generation.scheduler import Scheduler
from .schemas import ApiError


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", "server_shutting_down")


class Worker:
    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self.scheduler, self.max_queue = scheduler, max_queue
        self.changed, self.is_closed = threading.Condition(), False
        self.thread = threading.Thread(target=self.work, daemon=True)
        self.thread.start()

    @property
    def waiting(self) -> int:
        return sum(not job.is_over for job in list(self.scheduler.waiting))

    def submit(self, jobs: list[Job]) -> None:
        with self.changed:
            if self.is_closed:
                raise shutting_down()
            if self.waiting + len(jobs) > self.max_queue:
                raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
            self.scheduler.waiting.extend(jobs)
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify()
        self.thread.join()

    def work(self) -> None:
        scheduler = self.scheduler
        while True:
            with self.changed:
                self.changed.wait_for(
                    lambda: self.is_closed or scheduler.waiting or scheduler.running
                )
                if self.is_closed:
                    return
            scheduler.step()
