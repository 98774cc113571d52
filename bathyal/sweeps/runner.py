"""Run trials concurrently in one directory, log their progress and write results.csv."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from bathyal.config import StopConfig
from bathyal.driver.display import Display, format_duration
from bathyal.driver.signals import StopSignals
from bathyal.errors import InputError, Stopped, TrainingError
from bathyal.runs.names import METRICS, SWEEP
from bathyal.runs.progress import Summary
from bathyal.storage.directory_store import DirectoryStore
from bathyal.storage.paths import make_absolute, pin_working_directory
from bathyal.storage.store import Location, Store, convert_store_errors, open_store
from bathyal.sweeps.table import format_csv
from bathyal.sweeps.trials import (
    Row,
    Trial,
    execute_trial,
    is_over_budget,
    make_failure_row,
    read_previous_result,
)
from bathyal.sweeps.workers import WorkerPool
from bathyal.utils.machine import count_usable_cores
from bathyal.utils.streams import ignore_output_errors
from bathyal.utils.timing import read_active_seconds

if TYPE_CHECKING:
    from bathyal.distributed.tasks import RayTaskPool

RESULTS_FILE = "results.csv"
_EMPTY_RESULT = dict.fromkeys([*Summary.model_fields, "mean_return", "run", "error"])
_POLL_SECONDS, _PROGRESS_SECONDS, _TABLE_WRITE_SECONDS = 0.2, 30.0, 2.0
_TAIL_BYTES = 1 << 16
_MAX_LISTED_RUNS = 4  # per progress line


class SweepRunner:
    def __init__(
        self,
        store: Store,
        jobs: int | None,
        address: str | None,
        display: Display,
        stack: ExitStack,
    ) -> None:
        self.store = store
        self.log_message = display.log_message
        self._jobs = jobs
        self._address = address
        self._stack = stack
        self._pool: WorkerPool | RayTaskPool | None = None
        self._trials: dict[str, Trial] = {}  # by run path, relative to the store
        self._results: dict[str, Row] = {}
        self._last_log_at = self._last_write_at = read_active_seconds()

    @property
    def rows(self) -> list[Row]:
        """One row per trial submitted so far, all with the same columns."""
        labels = {key: None for trial in self._trials.values() for key in trial.labels}
        return [labels | self._build_row(run) for run in self._trials]

    def get_run_location(self, run: str) -> str:
        return f"{self.store.location}/{run}"

    def run_trials(self, trials: Sequence[Trial]) -> list[Row]:
        """Return one row per trial, in order. Trials that already have a result are skipped."""
        runs = [self._choose_directory(trial) for trial in trials]
        new_trials = {
            run: trial for run, trial in zip(runs, trials, strict=True) if run not in self._trials
        }
        for run, trial in new_trials.items():
            if result := read_previous_result(trial, self.get_run_location(run)):
                self._results[run] = result
        queued = deque(run for run in new_trials if run not in self._results)
        if queued and not self._results:
            _require_valid_trial([new_trials[run] for run in queued], self._address)
        self._trials |= new_trials
        try:
            if queued:
                self._write_table()
                self._run_queue(queued)
        finally:
            self._write_table()
        return list(map(self._build_row, runs))

    def _choose_directory(self, trial: Trial) -> str:
        """If the existing run exceeds the budget of `trial`, use a separate directory."""
        run = f"runs/{trial.get_directory_name()}"
        shorter_run = f"{run}-{trial.describe_budget()}"
        if run in self._trials or read_previous_result(trial, self.get_run_location(run)):
            return run
        return shorter_run if is_over_budget(trial, self.get_run_location(run)) else run

    def _run_queue(self, queued: deque[str]) -> None:
        pool = self._pool = self._pool or self._open_pool([self._trials[run] for run in queued])
        done_count = len(self._results)
        self.log_message(
            f"{len(queued):,} to run, {pool.jobs} at a time"
            + f"; {done_count:,} done" * bool(done_count)
        )
        running: dict[Future, str] = {}
        while queued or running:
            while queued and len(running) < pool.jobs:
                run = queued.popleft()
                arguments = self._trials[run], self.get_run_location(run), self._address
                running[pool.submit(_execute_in_sweep, self.store.location, *arguments)] = run
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                self._record_result(running.pop(future), future)
            if running and read_active_seconds() - self._last_log_at > _PROGRESS_SECONDS:
                self._log_progress(
                    "; ".join(
                        map(self._describe_progress, list(running.values())[:_MAX_LISTED_RUNS])
                    )
                )

    def _open_pool(self, trials: Sequence[Trial]) -> "WorkerPool | RayTaskPool":
        overrides = [trial.get_overrides() for trial in trials]
        actor_count = max(
            _coerce_count(layer.get("actors", {}).get("count")) for layer in overrides
        )
        process_count = actor_count + 2 if actor_count else 1  # actors, one learner and one shard
        is_exclusive = any(layer.get("env", {}).get("single_instance") for layer in overrides)
        jobs = 1 if is_exclusive else self._jobs
        if not self._address:
            jobs = jobs or max(1, min(count_usable_cores() // process_count, len(trials)))
            return self._stack.enter_context(closing(WorkerPool(jobs)))
        from bathyal.distributed.tasks import RayTaskPool  # a local sweep never imports Ray

        needs_gpu = any(
            "cuda" in str(layer.get("learner", {}).get("device")) for layer in overrides
        )
        return self._stack.enter_context(
            closing(RayTaskPool(self._address, jobs, process_count, needs_gpu))
        )

    def _record_result(self, run: str, future: Future) -> None:
        try:
            result = future.result()
        except TrainingError as error:
            result = make_failure_row(str(error))
        self._results[run] = result
        self._log_progress(f"{self._trials[run].title}: {describe_result(result)}")
        if (
            read_active_seconds() - self._last_write_at
            > _TABLE_WRITE_SECONDS + len(self._trials) / 1000
        ):
            self._write_table()

    def _log_progress(self, text: str) -> None:
        self._last_log_at = read_active_seconds()
        self.log_message(f"[{len(self._results):,}/{len(self._trials):,}] {text}")

    def _describe_progress(self, run: str) -> str:
        with suppress(OSError, IndexError, ValueError):
            line = json.loads(
                self.store.read_tail(f"{run}/{METRICS}", _TAIL_BYTES).splitlines()[-1]
            )
            steps, seconds = line["env_steps"], format_duration(line["seconds"])
            return f"{self._trials[run].title} is at {steps:,} steps ({seconds})"
        return f"{self._trials[run].title} is starting"

    def _build_row(self, run: str) -> Row:
        result = self._results.get(run, {"status": "pending"})
        return self._trials[run].labels | _EMPTY_RESULT | result | {"run": run}

    def _write_table(self) -> None:
        self._last_write_at = read_active_seconds()
        with convert_store_errors(self.store):
            self.store.write(RESULTS_FILE, format_csv(self.rows))


@contextmanager
def open_sweep_runner(
    out: Location,
    jobs: int | None,
    address: str | None,
    quiet: bool,
    output_names: Sequence[str] = (),
) -> Iterator[SweepRunner]:
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, got {jobs}")
    store = open_store(out)
    if isinstance(store, DirectoryStore):  # cluster nodes have different working directories
        store = DirectoryStore(make_absolute(store.location))
    try:
        with StopSignals(owns_process=False), ExitStack() as stack:
            stack.enter_context(ignore_output_errors())
            stack.enter_context(pin_working_directory())
            with convert_store_errors(store):
                outputs = _validate_outputs(store, out, {RESULTS_FILE, *output_names})
                stack.enter_context(store.acquire_lock())
                store.write(SWEEP, json.dumps({"format": 1, "outputs": outputs}).encode() + b"\n")
            yield SweepRunner(store, jobs, address, Display(StopConfig(), quiet), stack)
    except Stopped as stop:  # closing the pool has waited for its runs to save
        raise Stopped(stop.signal, f"Stopped. To resume, repeat with --out {out}") from None


def _validate_outputs(store: Store, out: Location, names: set[str]) -> list[str]:
    """Raise if `names` would overwrite a file that no sweep wrote. Return all sweep outputs."""
    sweep_files = set[str]()
    with suppress(FileNotFoundError, TypeError, ValueError):
        marker = dict(json.loads(store.read(SWEEP)))
        if marker.keys() <= {"format", "outputs"} and marker.get("format") == 1:
            sweep_files = {SWEEP, *marker.get("outputs", names)}  # older markers lack "outputs"
    for name in filter(store.is_name_taken, sorted({SWEEP, *names} - sweep_files)):
        raise InputError(f"{out} contains a {name} that no sweep wrote; choose another --out")
    return sorted((sweep_files | names) - {SWEEP})


def _execute_in_sweep(sweep_location: Location, *arguments: Any) -> Row:
    if not open_store(sweep_location).has_file(SWEEP):
        return make_failure_row(
            f"a node cannot access {sweep_location}: set --out to a URL or a shared directory"
        )
    return execute_trial(*arguments)


def describe_result(result: Row) -> str:
    if result["status"] == "failed":
        lines = result["error"].splitlines() or [""]
        return f"FAILED: {' ... '.join(dict.fromkeys((lines[0], lines[-1])))}"
    duration = f"in {format_duration(result['seconds'])}"
    if result["solved_at_episode"]:
        return f"solved at episode {result['solved_at_episode']:,} {duration}"
    score = "" if result["mean_return"] is None else f", return {result['mean_return']:.4g}"
    return f"{result['env_steps']:,} steps {duration}{score}"


def _require_valid_trial(trials: Sequence[Trial], address: str | None) -> None:
    """Raise InputError if every trial is invalid. Otherwise only the invalid trials will fail."""
    errors = []
    for trial in (trial for trial in trials if trial.labels["seed"] == trials[0].labels["seed"]):
        try:
            trial.prepare_setup(None, address)
        except InputError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _coerce_count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0
