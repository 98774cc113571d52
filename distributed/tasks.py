"""Runs the trials of a sweep as Ray tasks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray

from bathyal.config import ClusterConfig
from bathyal.distributed.client import Handle, connect
from bathyal.distributed.host import ProcessLost
from bathyal.distributed.nodes import list_alive_nodes, sum_resource
from bathyal.distributed.serialization import Payload, pack, unpack
from bathyal.errors import InputError, RayLostError, TrainingError
from bathyal.utils.machine import count_usable_cores, extend_import_path, get_import_path

_MAX_RETRIES = 3  # after a lost process or node; each resumes from the last checkpoint
_SAVE_TIMEOUT_SECONDS = 30


class RayTaskPool:
    """A serial run requests one CPU. A run with actors requests none, as its workers do so."""

    def __init__(self, address: str, jobs: int | None, process_count: int, needs_gpu: bool) -> None:
        with _translate_errors(), ExitStack() as stack:
            self._client = stack.enter_context(connect(address, ClusterConfig()))
            nodes = self._client.run(list_alive_nodes)
            max_jobs = int(sum(node.cpus for node in nodes)) // process_count
            if needs_gpu and not (
                max_jobs := min(max(max_jobs, 1), int(sum_resource(nodes, "GPU")))
            ):
                raise InputError("learner.device needs a GPU, and the cluster has none")
            self._stack = stack.pop_all()
        self.jobs = jobs or max(1, max_jobs)
        is_serial = process_count == 1
        self._options = {"num_cpus": int(is_serial), "num_gpus": int(is_serial and needs_gpu)}
        self._executor = ThreadPoolExecutor(self.jobs, "task")
        self._pending: dict[Future[Any], Handle] = {}

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """As `WorkerPool.submit`, with the node's core count as the last argument."""
        payload = pack((function, *arguments), ())
        with _translate_errors():
            reference = self._client.run(_submit_task, self._options, get_import_path(), payload)
        future = self._client.submit("the run", _get_reference, reference)
        self._pending[future] = reference
        return self._executor.submit(self._wait_for_result, future)

    def close(self) -> None:
        with self._stack:
            pending = self._pending.copy()
            with suppress(RayLostError):
                for reference in pending.values():
                    self._client.run(_cancel_task, reference)
            wait(pending, _SAVE_TIMEOUT_SECONDS)
            self._executor.shutdown(wait=False)

    def _wait_for_result(self, future: Future[Any]) -> Any:
        try:
            with _translate_errors():
                return future.result()
        finally:
            del self._pending[future]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ProcessLost as error:
        raise TrainingError(str(error)) from None
    except RayLostError as error:
        raise TrainingError(f"Ray was lost: {error}") from None


def _submit_task(options: dict[str, Any], import_path: Sequence[str], payload: Payload) -> Any:
    return _remote_task.options(**options, max_retries=_MAX_RETRIES).remote(import_path, payload)


def _get_reference(reference: Any) -> Any:
    return reference


def _cancel_task(reference: Any) -> None:
    ray.cancel(reference, recursive=False)  # as Ctrl-C, so the run saves


def _run_task(import_path: Sequence[str], payload: Payload) -> Payload:
    extend_import_path(import_path)
    function, *arguments = unpack(payload)
    return pack(function(*arguments, count_usable_cores()))


_remote_task: Any = ray.remote(_run_task)
