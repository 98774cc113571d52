"""Background saving: first the small checkpoint, then a replay snapshot."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Self

from bathyal.errors import TrainingError, log_notice
from bathyal.runs.checkpoint_manager import CheckpointManager
from bathyal.runs.checkpoints import RunState
from bathyal.runs.directory import RunDirectory
from bathyal.runs.logs import Logs
from bathyal.runs.replay_snapshots import ReplaySnapshotStore, ShardSource

_MAX_CONSECUTIVE_FAILURES = 3


class Saver:
    """Checkpoints and snapshots use separate threads, so a snapshot never delays a checkpoint."""

    def __init__(
        self,
        run: RunDirectory,
        checkpoint_manager: CheckpointManager,
        snapshot_store: ReplaySnapshotStore,
        logs: Logs,
    ) -> None:
        self._run = run
        self._checkpoint_manager = checkpoint_manager
        self._snapshot_store = snapshot_store
        self._logs = logs
        self._checkpoint_executor = ThreadPoolExecutor(1, "checkpoint")
        self._snapshot_executor = ThreadPoolExecutor(1, "snapshot")
        self._checkpoint_future: Future[None] | None = None
        self._snapshot_future: Future[OSError | None] | None = None
        self._failure_count = 0
        self._cancelled = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Wait for both threads: no write may follow the release of the directory lock."""
        if error_type and issubclass(error_type, KeyboardInterrupt):
            self._cancelled.set()
        self._checkpoint_executor.shutdown()
        self._snapshot_executor.shutdown()

    def is_idle(self, timeout: float = 0) -> bool:
        """Whether no checkpoint is pending. Raises after too many consecutive failures."""
        if self._checkpoint_future and wait([self._checkpoint_future], timeout).done:
            try:
                self._checkpoint_future.result()
            except OSError as error:
                if self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
                    raise self._run.make_store_error(error) from error
                log_notice(f"Could not save a checkpoint, and will retry: {error}")
            self._checkpoint_future = None
        return self._checkpoint_future is None

    def record_training(self) -> None:
        """Write the deferred config.toml. Call before a resumed run changes any state."""
        self._run.write_deferred_config()

    def start_save(self, state: RunState, shards: Sequence[ShardSource]) -> None:
        self._checkpoint_future = self._checkpoint_executor.submit(
            self._save_checkpoint, state, shards
        )

    def wait_until_saved(self) -> None:
        """Wait for the last checkpoint and snapshot, and raise if either failed."""
        if self._checkpoint_future:
            self._checkpoint_future.result()
        if self._snapshot_future and (error := self._snapshot_future.result()):
            raise TrainingError(
                f"the checkpoint is saved, but replay only up to step "
                f"{self._snapshot_store.snapshot.env_steps:,}: {error}"
            )

    def _save_checkpoint(self, state: RunState, shards: Sequence[ShardSource]) -> None:
        self._failure_count += 1
        self._logs.persist_logs()
        number = self._checkpoint_manager.add_checkpoint(state)
        self._failure_count = 0
        # `cancel` does not affect a running snapshot. Re-raise a finished one's exception.
        if (
            self._snapshot_future
            and not self._snapshot_future.cancel()
            and self._snapshot_future.done()
        ):
            self._snapshot_future.result()
        self._snapshot_future = self._snapshot_executor.submit(
            self._save_replay, number, state.progress.env_steps, shards
        )
        self._run.write_summary(state.progress.make_summary("running"))
        if state.visits and len(cells := state.visits["cells"]):
            self._run.write_visits(cells)

    def _save_replay(
        self, number: int, env_steps: int, shards: Sequence[ShardSource]
    ) -> OSError | None:
        try:
            self._snapshot_store.save_snapshot(
                number,
                env_steps,
                shards,
                self._checkpoint_manager.attach_snapshot,
                self._cancelled.is_set,
            )
        except OSError as error:
            log_notice(f"Could not save a snapshot of replay: {error}")
            return error
        finally:
            with suppress(OSError):  # the next snapshot prunes again
                self._checkpoint_manager.prune_files(includes_replay=True)
        return None
