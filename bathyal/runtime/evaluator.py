"""Evaluates during a run, in a low-priority process or else in the calling one."""

import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing

import torch

from bathyal.actors.rollouts import Evaluation
from bathyal.agents import make_agent
from bathyal.agents.weights import Weights
from bathyal.envs.watchdog import enforce_env_timeouts
from bathyal.errors import InputError, TrainingError, log_notice
from bathyal.runtime.protocol import EvaluationCompleted, InterruptCheck
from bathyal.settings.resolve import Setup
from bathyal.settings.resources import evaluates_in_background
from bathyal.utils.machine import count_usable_cores
from bathyal.utils.seeding import Stream, make_generator
from bathyal.utils.timing import read_active_seconds
from bathyal.utils.user_code import bind_user_code
from bathyal.utils.worker import WorkerProcess

_NICENESS = 10  # a tenth of a busy core; idle priority would starve on a busy machine
_ENV_CLOSE_SECONDS = 3.0


class Evaluator:
    def __init__(self, setup: Setup, threads: int) -> None:
        self._setup = setup
        self._threads = threads
        self._in_background = evaluates_in_background(setup.config)
        self._call_thread = ThreadPoolExecutor(1, "evaluator")
        self._worker: WorkerProcess | None = None
        self._job: tuple[Weights, int] | None = None
        self._result: Future[list[float] | Exception | None] | None = None
        self._evaluation: Evaluation | None = None

    def start_process(self) -> None:
        """Start the background process early, since it takes seconds to import torch."""
        if self._in_background and not self._worker:
            self._worker = WorkerProcess(threads=1)
            self._call_thread.submit(self._worker.call, _lower_priority)

    def start_evaluation(self, weights: Weights, number: int) -> None:
        self.start_process()
        self._close_evaluation()
        self._job = weights, number
        if self._worker:
            function = bind_user_code(_run_in_worker, self._setup.config.agent)
            self._result = self._call_thread.submit(
                self._worker.call, function, self._setup, *self._job
            )

    def poll_result(
        self, interrupted: InterruptCheck, timeout: float = 0
    ) -> EvaluationCompleted | None:
        """Return the result if it is ready. In this process, run until `interrupted`."""
        if not self._job:
            return None
        start, returns = read_active_seconds(), self._poll_worker(timeout)
        if not self._worker:
            job, self._job = self._job, None  # an evaluation that raises is not resumed
            self._evaluation = self._evaluation or _create_evaluation(
                self._setup, *job, self._threads
            )
            returns, self._job = self._evaluation.run_episodes(interrupted), job
        if returns is None:
            return None
        (weights, _), self._job = self._job, None
        self._close_evaluation()
        return EvaluationCompleted(weights, returns, read_active_seconds() - start)

    def close(self) -> None:
        self._close_evaluation()
        if self._worker:
            if self._result and not self._result.done():  # so that it closes its envs
                self._worker.request_stop()
                wait([self._result], _ENV_CLOSE_SECONDS)
            self._worker.kill()
            self._call_thread.shutdown()
            self._worker.join()
        self._worker, self._result, self._in_background = None, None, False

    def _poll_worker(self, timeout: float) -> list[float] | None:
        if not (self._result and wait([self._result], timeout).done):
            return None
        result = self._result.exception() or self._result.result()
        if not isinstance(result, BaseException):
            return result
        # The env may depend on this process. If it is at fault, it will raise here too.
        cause = str(result).strip().rpartition("\n")[2]
        log_notice(f"Evaluating in the training process, since the background one failed: {cause}")
        self.close()
        return None

    def _close_evaluation(self) -> None:
        if self._evaluation:
            self._evaluation.close()
        self._evaluation = None


def _create_evaluation(setup: Setup, weights: Weights, number: int, threads: int) -> Evaluation:
    config, source, task, _ = setup
    agent = make_agent(config.agent, task)
    agent.load_weights(weights.arrays)
    rng = make_generator(config.seed, Stream.EVALUATION, number)
    return Evaluation(agent, source, config.eval, rng, threads)


def _lower_priority() -> None:
    torch.set_num_threads(1)
    os.nice(_NICENESS)


def _run_in_worker(setup: Setup, weights: Weights, number: int) -> list[float] | Exception | None:
    threads = count_usable_cores()  # for the emulator, at the lowered priority
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            enforce_env_timeouts(setup.config.cluster),
            closing(_create_evaluation(setup, weights, number, threads)) as evaluation,
        ):
            return evaluation.run_episodes()
    except KeyboardInterrupt:
        return None
    except (InputError, TrainingError) as error:  # raising would print a traceback
        return error
