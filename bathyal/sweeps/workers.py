"""A pool of local worker processes. A worker crash fails only the call that it was running."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from bathyal.utils.machine import count_usable_cores
from bathyal.utils.worker import WorkerProcess


class WorkerPool:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._threads = ThreadPoolExecutor(jobs, "worker")
        self._idle_workers: list[WorkerProcess] = []
        self._workers: list[WorkerProcess] = []

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Call `function(*arguments, jobs)`. The future raises TrainingError if the worker dies."""
        if not self._idle_workers:
            self._workers.append(WorkerProcess(max(1, count_usable_cores() // self.jobs)))
            self._idle_workers.append(self._workers[-1])
        return self._threads.submit(
            self._call_worker, self._idle_workers.pop(), function, *arguments, self.jobs
        )

    def close(self) -> None:
        """Stop the workers, and wait for active runs to save."""
        for worker in self._workers:
            worker.request_stop()
        self._threads.shutdown()
        for worker in self._workers:
            worker.join()

    def _call_worker(self, worker: WorkerProcess, *call: Any) -> Any:
        result = worker.call(*call)
        self._idle_workers.append(worker)
        return result
