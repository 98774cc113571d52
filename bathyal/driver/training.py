"""One call of `train`, from locking the run directory to writing its summary."""

import traceback
from collections import Counter
from contextlib import AbstractContextManager, ExitStack

from bathyal.config import Config
from bathyal.driver.display import Display, format_duration
from bathyal.driver.initial_state import create_initial_state
from bathyal.driver.loop import Callback, TrainingLoop
from bathyal.driver.signals import StopSignals
from bathyal.driver.tracker import Tracker
from bathyal.envs.atari import identify_protocol
from bathyal.envs.watchdog import enforce_env_timeouts
from bathyal.errors import RayLostError, Stopped, TrainingError, log_notice
from bathyal.networks.cuda import describe_cpu_fallback, find_unusable_gpu
from bathyal.networks.device import narrow_learner_device
from bathyal.replay.rate_limiter import RateLimiter
from bathyal.runs.checkpoint_manager import CheckpointManager
from bathyal.runs.checkpoints import Checkpoint, RunState
from bathyal.runs.directory import RunDirectory, find_changed_settings
from bathyal.runs.logs import open_logs
from bathyal.runs.manifest import Snapshot
from bathyal.runs.progress import Status, Summary
from bathyal.runs.replay_snapshots import ReplaySnapshotStore
from bathyal.runs.saver import Saver
from bathyal.runtime.protocol import Runtime, WorkerLost
from bathyal.runtime.serial import start_serial_runtime
from bathyal.settings.resolve import Setup
from bathyal.settings.resources import describe_runtime
from bathyal.storage.store import convert_store_errors

_STORE_PACKAGES = ("bathyal.runs.", "bathyal.storage.")
_MAX_RAY_LOSSES = 3  # consecutive, from the same checkpoint


def run_training(
    setup: Setup, run: RunDirectory, quiet: bool, owns_process: bool, callback: Callback | None
) -> Summary:
    config = setup.config
    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals(owns_process))
        stack.enter_context(enforce_env_timeouts(config.cluster))
        with convert_store_errors(run.store):
            stack.enter_context(run.store.acquire_lock())
        display = stack.enter_context(Display(config.stop, quiet))
        is_local_auto_device = config.learner.device == "auto" and not setup.address
        if is_local_auto_device and (gpu_problem := find_unusable_gpu()):
            log_notice(describe_cpu_fallback(gpu_problem))
        loss_counts = Counter[int]()
        startup_losses: list[str] = []
        while True:
            attempt = _Attempt(setup, run, display, signals, callback)
            try:
                return attempt.run_to_completion(startup_losses)
            except OSError as error:
                if not _is_store_error(error):
                    raise
                raise run.make_store_error(error) from error
            except RayLostError as error:
                loss_counts[attempt.first_step] += 1
                can_restart = not (setup.address or signals.received)
                if not can_restart or loss_counts[attempt.first_step] >= _MAX_RAY_LOSSES:
                    raise TrainingError(f"Ray was lost: {error}") from None
                if not attempt.has_logged_ray_loss:
                    startup_losses.append(str(error))


def _is_store_error(error: OSError) -> bool:
    """All access to the run directory goes through `_STORE_PACKAGES`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(_STORE_PACKAGES) for frame in frames)


class _Attempt:
    """Trains from the last checkpoint, if any, until the run ends or Ray is lost."""

    def __init__(
        self,
        setup: Setup,
        run: RunDirectory,
        display: Display,
        signals: StopSignals,
        callback: Callback | None,
    ) -> None:
        config, source, task, address = self._setup = setup
        # The stored settings keep `auto`, since the run may resume on another machine.
        self._runtime_setup = setup._replace(config=narrow_learner_device(config, task))
        self._run = run
        self._display = display
        self._signals = signals
        self._callback = callback
        checkpoint = self._checkpoint = run.find_resumable_checkpoint(config, task)
        protocol = f" (protocol {identify_protocol(source.kwargs)})" if source.atari_game else ""
        title = f"{config.agent.name} on {config.env.id}{protocol}"
        display.log_message(f"{title}: {describe_runtime(self._runtime_setup.config, address)}")
        display.log_message(_format_start_message(run, checkpoint, config))
        self._state = (
            checkpoint.read_state() if checkpoint else create_initial_state(config, source, task)
        )
        self._snapshot_store = ReplaySnapshotStore(
            run.store, checkpoint.manifest.replay if checkpoint else Snapshot()
        )
        self.first_step = self._state.progress.env_steps
        self.has_logged_ray_loss = False

    def run_to_completion(self, startup_losses: list[str]) -> Summary:
        """`startup_losses` holds the causes of Ray failures from before the logs were opened."""
        run, checkpoint, state, signals = self._run, self._checkpoint, self._state, self._signals
        config, _, task, _ = self._setup
        with _start_runtime(self._runtime_setup, state, self._snapshot_store) as runtime:
            limiter = RateLimiter(
                config.replay, config.learner.batch_size, runtime.restore_replay()
            )
            checkpoint_manager = CheckpointManager(run.store, config, task, checkpoint)
            signals.defer_signals()
            if checkpoint is None:
                checkpoint_manager.add_checkpoint(state)
            run.write_config(config)
            with open_logs(run.store, state.progress) as logs:
                tracker = Tracker(config, task, state, logs)
                if run.was_interrupted():
                    lost_steps = logs.dropped_steps or None
                    self._log_loss(tracker, "the main process", "it ended unsaved", lost_steps)
                while startup_losses:
                    self._log_loss(tracker, "Ray", startup_losses.pop(0), 0)
                saver = Saver(run, checkpoint_manager, self._snapshot_store, logs)
                loop = TrainingLoop(
                    config,
                    runtime,
                    limiter,
                    tracker,
                    self._display,
                    saver,
                    signals.is_pending,
                    self._callback,
                )
                summary = self._run_loop(loop, saver, tracker)
        self._report_outcome(loop, summary)
        return summary

    def _report_outcome(self, loop: TrainingLoop, summary: Summary) -> None:
        if self._signals.received:
            raise Stopped(
                self._signals.received,
                f"Stopped and saved at step {loop.saved_progress.env_steps:,}. "
                f"To resume, repeat with --out {self._run.location}",
            )
        if loop.bottleneck:
            self._display.log_message(loop.bottleneck)
        self._display.log_message(_format_end_message(summary, self._setup.config, self.first_step))

    def _run_loop(self, loop: TrainingLoop, saver: Saver, tracker: Tracker) -> Summary:
        progress = tracker.progress
        status: Status = "failed"
        try:
            self._run.write_summary(progress.make_summary("running"))
            with saver:
                loop.run()
            status = "stopped" if loop.is_stopped_by_callback else "finished"
            status = status if progress.solved_at_episode is None else "solved"
        except RayLostError as error:
            self.has_logged_ray_loss = True
            self._log_loss(
                tracker, "Ray", str(error), progress.env_steps - loop.saved_progress.env_steps
            )
            raise
        finally:
            summary = progress.make_summary("stopped" if self._signals.received else status)
            self._run.write_summary(summary)
        return summary

    def _log_loss(
        self, tracker: Tracker, worker_name: str, cause: str, lost_steps: int | None
    ) -> None:
        self._display.log_message(
            tracker.record_worker_loss(
                WorkerLost(worker_name, None, cause, lost_steps, "env_steps")
            )
        )


def _start_runtime(
    setup: Setup, state: RunState, snapshot_store: ReplaySnapshotStore
) -> AbstractContextManager[Runtime]:
    if not setup.config.actors.count:
        return start_serial_runtime(
            setup, state.learner, state.progress.incarnations, snapshot_store
        )
    # Imported here, so that the serial runtime never imports Ray.
    from bathyal.distributed.runtime import start_ray_runtime

    return start_ray_runtime(setup, state.learner, state.progress.incarnations, snapshot_store)


def _format_start_message(run: RunDirectory, checkpoint: Checkpoint | None, config: Config) -> str:
    if checkpoint is None:
        warm_start_run, choice = config.checkpoint.start_from, config.checkpoint.start_weights
        weights = f"the {choice} weights" if choice else "the weights"
        return f"Writing to {run.location}" + (
            f", with {weights} of {warm_start_run}" if warm_start_run else ""
        )
    changes = find_changed_settings(checkpoint, config).items()
    return f"Resuming {run.location} at step {checkpoint.manifest.progress.env_steps:,}" + "".join(
        f"\n  {key} changes from {old} to {new}" for key, (old, new) in changes
    )


def _format_end_message(summary: Summary, config: Config, first_step: int) -> str:
    if summary.solved_at_episode is not None:
        outcome = f"Solved at episode {summary.solved_at_episode:,}"
    elif summary.status == "stopped":
        outcome = "Stopped by the callback"
    elif summary.env_steps == first_step:
        outcome = "Nothing to do until the budget is raised"
    else:
        outcome = "Budget exhausted, not solved" if config.stop.when_solved else "Finished"
    duration = format_duration(summary.seconds)
    totals = f"{summary.env_steps:,} steps, {summary.episodes:,} episodes, {duration}"
    best_text = (
        ""
        if summary.best_eval_return is None
        else f", best evaluation {summary.best_eval_return:.4g}"
    )
    first_reward_step = summary.first_reward_step
    exploration_text = (
        f" The first reward came at step {first_reward_step:,}."
        if first_reward_step
        else " No reward was found."
    )
    return f"{outcome}. Total: {totals}{best_text}." + exploration_text * bool(
        summary.states_visited
    )
