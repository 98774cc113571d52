"""The training loop of both runtimes: starts jobs, handles their events, and saves."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bathyal.actors.actor import StepBudget
from bathyal.agents.base import Arrays
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.driver.display import Display
from bathyal.driver.schedule import EvaluationRequest, Schedule
from bathyal.driver.tracker import Tracker
from bathyal.errors import Stopped
from bathyal.learner.learner import ActorStats, LearnerState
from bathyal.replay.rate_limiter import RateLimiter
from bathyal.runs.checkpoints import RunState
from bathyal.runs.progress import Progress
from bathyal.runs.saver import Saver
from bathyal.runtime.protocol import (
    ChunkCollected,
    EvaluationCompleted,
    Event,
    LogMessage,
    ReplayResized,
    RunFailed,
    Runtime,
    StateFetched,
    UpdatesCompleted,
    WorkerLost,
    extract_actor_stats,
)
from bathyal.settings.resources import waits_for_evaluation
from bathyal.utils.timing import Stopwatch

Callback = Callable[[dict[str, float]], object]

_CALLBACK_SECONDS = 1.0
_SAVER_POLL_SECONDS = 0.05
_MAX_LEARNER_JOBS = 2  # one running and one queued, so the learner is never idle


class _PendingCheckpoint(NamedTuple):
    """The driver's state for a checkpoint, captured when the learner's state was requested."""

    progress: Progress
    best_weights: Weights | None
    visits: Arrays | None
    stopwatch: Stopwatch


class TrainingLoop:
    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        limiter: RateLimiter,
        tracker: Tracker,
        display: Display,
        saver: Saver,
        is_signalled: Callable[[], bool],
        callback: Callback | None = None,
    ) -> None:
        self.bottleneck: str | None = None
        self.saved_progress = tracker.progress.model_copy(deep=True)  # as last passed to the saver
        self._config = config
        self._runtime = runtime
        self._limiter = limiter
        self._tracker = tracker
        self._progress = tracker.progress
        self._display = display
        self._saver = saver
        self._is_signalled = is_signalled
        self._callback = callback
        self._last_callback_seconds = self._progress.seconds
        self.is_stopped_by_callback = False
        self._actor_stats = ActorStats()
        self._reserved_steps = self._learner_job_count = 0
        self._is_save_requested = False
        self._pending_checkpoint: _PendingCheckpoint | None = None
        self._failure: BaseException | None = None
        self._schedule = Schedule(config, self._progress)
        self._pending_evaluation: EvaluationRequest | None = None
        self._unsaved_evaluation: EvaluationCompleted | None = None
        self._was_ended_by_evaluation = False
        self._is_serial = not config.actors.count
        self._waits_for_evaluation = waits_for_evaluation(config)

    def run(self) -> None:
        try:
            self._run_jobs()
            self._save_and_wait()
            self._evaluate_last_weights()
            self._invoke_callback()
        except Exception as error:
            if self._failure is None:
                raise
            self._display.log_message(f"Could not save after the error below: {error}")
        if self._failure:
            raise self._failure

    def _run_jobs(self) -> None:
        tracker = self._tracker
        tracker.advance_clock(is_warm=False)
        while not (self._is_interrupted() or tracker.is_solved or self._is_budget_exhausted):
            self._saver.record_training()
            self._start_jobs()
            self._process_events()
        while (
            self._reserved_steps or self._learner_job_count or self._pending_checkpoint
        ) and not self._must_stop():
            self._process_events()
        self.bottleneck = tracker.describe_bottleneck()

    def _start_jobs(self) -> None:
        schedule = self._schedule
        self._is_save_requested |= schedule.is_timed_checkpoint_due and self._saver.is_idle()
        if self._is_save_requested:
            self._request_learner_state()
            if not self._is_serial:  # a timed save must not reorder a serial run's jobs
                self._start_collections()
        elif self._pending_evaluation and self._waits_for_evaluation:
            return
        elif schedule.is_at_multiple:
            self._handle_period_boundary()
        elif schedule.is_timed_evaluation_due and not self._pending_evaluation:
            self._start_evaluation()  # with no concurrent job, which could share its env
        else:
            self._start_collections()
            self._start_updates()

    def _handle_period_boundary(self) -> None:
        """With the actors paused, run the updates that are due, then evaluate or save."""
        if self._limiter.is_batch_due:
            self._start_updates()
        elif self._reserved_steps or self._learner_job_count or not self._runtime.has_learner:
            return
        elif self._schedule.is_counted_evaluation_due:
            self._start_evaluation()
        else:
            self._is_save_requested = self._saver.is_idle(timeout=_SAVER_POLL_SECONDS)

    def _evaluate_last_weights(self) -> None:
        """Finish the pending evaluations, then evaluate the final weights."""
        settings = self._config.eval

        def is_due() -> bool:
            if self._is_signalled() or self._failure or self._was_ended_by_evaluation:
                return False
            is_pending = self._pending_evaluation or self._schedule.is_counted_evaluation_due
            return bool(is_pending) or self._tracker.has_unevaluated_updates

        if not (settings.is_enabled and is_due()):
            return
        if self._unsaved_evaluation:
            self._handle_event(self._unsaved_evaluation)
        if is_due():
            self._display.log_message(
                "Saved. Evaluating the last weights, in episodes of up to "
                f"{settings.max_steps:,} steps (eval.max_steps). Ctrl-C skips this."
            )
        while is_due():
            self._start_evaluation()
            for event in self._runtime.wait_for_events(self._is_signalled):
                self._handle_event(event)
        if self._progress.evaluations > self.saved_progress.evaluations:
            self._save_and_wait()

    def _save_and_wait(self) -> None:
        """When `_must_stop()`, this waits neither for actors nor for a replacement learner."""
        # A pending checkpoint lacks the latest progress, so finish it and take another.
        while self._pending_checkpoint and self._runtime.has_learner:
            self._process_events()
        self._is_save_requested = True
        while self._is_save_requested and (self._runtime.has_learner or not self._must_stop()):
            self._request_learner_state()
            for event in self._runtime.wait_for_events(self._is_signalled):
                if isinstance(event, EvaluationCompleted) and (
                    self._pending_checkpoint or not self._is_save_requested
                ):
                    self._unsaved_evaluation = event  # too late for this checkpoint
                elif not (self._pending_checkpoint and isinstance(event, ChunkCollected)):
                    self._handle_event(event)
        if self._is_signalled():  # logged last, since a write to a full pipe blocks
            self._display.log_message("Saving. A second signal exits immediately.")
        self._saver.wait_until_saved()

    def _request_learner_state(self) -> None:
        """Only while the learner is idle, so that the counters match its state. Actors continue."""
        if self._runtime.has_learner and not (self._learner_job_count or self._pending_checkpoint):
            self._schedule.record_checkpoint()
            self._progress.incarnations = self._runtime.incarnations
            if self._was_ended_by_evaluation:  # the result is final, despite later updates
                self._progress.evaluated_learner_steps = self._progress.learner_steps
            progress, tracker = self._progress.model_copy(deep=True), self._tracker
            tracker.log_metrics()
            stopwatch, visits = Stopwatch(), tracker.exploration.pack_visits()
            self._pending_checkpoint = _PendingCheckpoint(
                progress, tracker.best_weights, visits, stopwatch
            )
            self._runtime.fetch_state(self._take_actor_stats())

    def _start_save(self, pending: _PendingCheckpoint, learner_state: LearnerState) -> None:
        shards = self._runtime.get_shard_sources(pending.progress.marks)
        state = RunState(pending.progress, learner_state, pending.best_weights, pending.visits)
        self._saver.start_save(state, shards)
        self.saved_progress, self._is_save_requested = pending.progress, False
        pending.stopwatch.record_lap("checkpoint")
        self._tracker.record_stage_times(pending.stopwatch.seconds)

    @property
    def _is_budget_exhausted(self) -> bool:
        """Whether the step or episode budget is used up, and no update is due."""
        return self._is_collection_finished and not self._limiter.is_batch_due

    @property
    def _is_collection_finished(self) -> bool:
        return self._tracker.steps_left <= 0 or self._tracker.episodes_left <= 0

    def _must_stop(self) -> bool:
        return self._is_signalled() or self.is_stopped_by_callback or self._failure is not None

    def _is_interrupted(self) -> bool:
        return self._must_stop() or self._tracker.is_out_of_time

    def _start_evaluation(self) -> None:
        if not self._pending_evaluation:
            self._pending_evaluation = self._schedule.start_evaluation()
            self._runtime.start_evaluation(self._progress.evaluations)

    def _start_collections(self) -> None:
        actors, tracker, schedule = self._config.actors, self._tracker, self._schedule
        max_steps = min(tracker.steps_left, schedule.steps_until_due)
        max_episodes = min(tracker.episodes_left, schedule.episodes_until_due)
        while (slot := self._runtime.find_idle_actor()) is not None:
            steps = min(max_steps - self._reserved_steps, actors.envs * actors.chunk_steps)
            steps = math.ceil(steps / actors.envs) * actors.envs
            if min(steps, max_episodes) <= 0 or not self._limiter.reserve_steps(steps):
                return
            self._reserved_steps += steps
            self._runtime.start_collection(
                slot, StepBudget(steps, self._progress.env_steps, max_episodes)
            )

    def _start_updates(self) -> None:
        while self._learner_job_count < _MAX_LEARNER_JOBS and self._runtime.has_learner:
            if not (
                batch_count := self._limiter.reserve_batches(self._config.learner.publish_period)
            ):
                return
            self._learner_job_count += 1
            self._runtime.start_updates(batch_count, self._take_actor_stats())

    def _take_actor_stats(self) -> ActorStats:
        stats, self._actor_stats = self._actor_stats, ActorStats()
        return stats

    def _process_events(self) -> None:
        events = self._runtime.wait_for_events(self._is_interrupted)
        self._tracker.advance_clock(self._limiter.is_warm)
        for event in events:
            self._handle_event(event)
        if self._tracker.is_log_due:
            self._tracker.log_metrics()
        if warning := self._tracker.exploration.take_collapse_warning():
            self._display.log_message(warning)
        if self._display.is_due(self._progress.seconds):
            self._display.show_progress(self._tracker.get_metrics())
        if self._progress.seconds - self._last_callback_seconds >= _CALLBACK_SECONDS:
            self.is_stopped_by_callback |= self._invoke_callback()

    def _invoke_callback(self) -> bool:
        """Return whether the callback returned True. Its exception is raised after the save."""
        self._last_callback_seconds = self._progress.seconds
        if not self._callback or self._must_stop():
            return False
        try:
            result = self._callback(self._tracker.get_metrics())
        except Stopped:
            raise
        except BaseException as error:
            self._failure = error
            return False
        # A logging call may return any object, such as a future.
        return isinstance(result, bool | np.bool_) and bool(result)

    def _record_evaluation(self, result: EvaluationCompleted) -> None:
        request, self._pending_evaluation = self._pending_evaluation, None
        assert request
        tracker, was_solved = self._tracker, self._tracker.is_solved
        self._schedule.finish_evaluation(request)
        tracker.record_stage_times({"evaluate": result.blocked_seconds})
        tracker.record_evaluation(result.weights, result.returns, request)
        self._display.show_progress(tracker.get_metrics())
        is_stopped = self._invoke_callback()
        self.is_stopped_by_callback |= is_stopped
        self._was_ended_by_evaluation |= is_stopped or (tracker.is_solved and not was_solved)
        tracker.log_metrics()

    def _handle_event(self, event: Event) -> None:
        match event:
            case ChunkCollected(slot, reserved_count, report, pending_updates):
                self._reserved_steps -= reserved_count
                is_warm = self._limiter.is_warm
                warm_rows = self._limiter.commit_steps(reserved_count, report.rows if report else 0)
                if report:
                    self._failure = self._failure or report.failure
                    self._tracker.record_collection(slot, report, warm_rows, is_warm)
                    self._tracker.record_policy_lag(report.weights_version, pending_updates)
                    if not self._is_serial:
                        self._actor_stats = self._actor_stats.merge_with(
                            extract_actor_stats(report)
                        )
            case UpdatesCompleted(reserved_count, report):
                self._learner_job_count -= 1
                self._limiter.commit_batches(reserved_count, report.updates)
                if report.updates:
                    self._tracker.record_updates(report)
            case StateFetched(state):
                pending, self._pending_checkpoint = self._pending_checkpoint, None
                if pending and state:
                    self._start_save(pending, state)
            case EvaluationCompleted():
                self._record_evaluation(event)
            case WorkerLost():
                self._display.log_message(self._tracker.record_worker_loss(event))
            case ReplayResized(row_count):
                self._limiter.set_stored_rows(row_count)
            case LogMessage(text):
                self._display.log_message(text)
            case RunFailed(error):
                self._failure = self._failure or error
