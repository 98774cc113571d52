"""episodes.csv, metrics.jsonl, failures.jsonl and TensorBoard events."""

import csv
import io
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from bathyal.errors import TrainingError, log_notice
from bathyal.runs import log_text
from bathyal.runs.names import CONFIG, EPISODES, FAILURES, METRICS
from bathyal.runs.progress import Progress
from bathyal.storage.directory_store import replace_atomically
from bathyal.storage.store import Store

_EPISODES_HEADER = ",".join(log_text.EPISODE_COLUMNS) + "\n"

# Maps a log's lines to the text to keep for each, or to None for an invalid line.
_LineFilter = Callable[[Iterable[str]], Iterator[str | None]]


class Logs:
    """Each append reopens its file by name, since an editor may have replaced the file."""

    def __init__(self, store: Store, progress: Progress) -> None:
        """Drop the lines that were logged after the checkpoint with this `progress`."""
        self.dropped_steps = 0
        self._store = store
        self._start_progress = progress.model_copy()
        self._pending_episodes = io.StringIO()
        self._episode_writer = csv.writer(self._pending_episodes, lineterminator="\n")
        self._persisted_sizes: dict[str, int] = {}
        self._rewrite_log(EPISODES, self._filter_episodes)
        self._rewrite_log(METRICS, self._filter_metrics)
        if store.get_log_path(FAILURES).exists():  # not truncated: a failure often causes a resume
            self._rewrite_log(FAILURES, _filter_failures)
        # Not SummaryWriter: a full disk kills its thread, after which its calls block forever.
        prefix, steps = store.get_log_path("events"), progress.env_steps
        self._event_writer = EventsWriter(str(prefix), f".{steps:012}")
        self._events_name = Path(self._event_writer._file_name).name
        if steps:  # makes TensorBoard purge previous events from this step on
            self._write_event(steps + 1, session_log=SessionLog(status=SessionLog.START))

    def write_episode(self, *row: float | None) -> None:
        self._episode_writer.writerow(row)

    def write_metrics(self, line: Mapping[str, float]) -> None:
        """Also writes the pending episodes."""
        self._flush_episodes()
        self._append_text(METRICS, json.dumps(line) + "\n")
        values = [Summary.Value(tag=k, simple_value=v) for k, v in line.items() if k != "env_steps"]
        self._write_event(int(line["env_steps"]), summary=Summary(value=values))

    def write_failure(self, line: Mapping[str, object]) -> None:
        self._append_text(FAILURES, json.dumps(line) + "\n")

    def persist_logs(self) -> None:
        """Make everything written so far durable. Another thread may log concurrently."""
        for name in (EPISODES, METRICS, FAILURES, self._events_name):
            with suppress(FileNotFoundError):
                size = self._store.get_log_path(name).stat().st_size
                if size != self._persisted_sizes.get(name):
                    self._store.persist_log(name)
                    self._persisted_sizes[name] = size

    def close(self) -> None:
        self._event_writer.close()
        self._flush_episodes()

    def _flush_episodes(self) -> None:
        self._append_text(EPISODES, self._pending_episodes.getvalue())
        self._pending_episodes.seek(0)
        self._pending_episodes.truncate()

    def _append_text(self, name: str, text: str) -> None:
        path = self._store.get_log_path(name)
        if name != FAILURES and not path.exists():
            if not self._store.has_file(CONFIG):
                raise TrainingError(f"the files in {self._store.location} were deleted mid-run")
            log_notice(f"{self._store.location}/{name} was deleted; it restarts at this step")
        with path.open("a+b") as file:
            if file.tell():
                file.seek(-1, io.SEEK_END)
                prefix = "" if file.read() == b"\n" else "\n"
            else:
                prefix = _EPISODES_HEADER if name == EPISODES else ""
            file.write((prefix + text).encode())

    def _rewrite_log(self, name: str, filter_lines: _LineFilter) -> None:
        """Write the filtered log to a new inode, which breaks links. Back up invalid lines."""
        path, invalid_count = self._store.get_log_path(name), 0
        is_truncated = False

        def read_lines() -> Iterator[str]:
            nonlocal is_truncated
            with path.open(encoding="utf-8-sig", errors="surrogateescape") as source:
                for index, line in enumerate(source):
                    is_truncated = index > 0 and not line.endswith("\n")
                    yield line

        with replace_atomically(path) as file:
            for text in filter_lines(read_lines() if path.exists() else ()):
                file.write((text or "").encode(errors="surrogateescape"))
                invalid_count += text is None and not is_truncated
            if invalid_count:
                self._back_up_log(name, invalid_count)

    def _back_up_log(self, name: str, invalid_count: int) -> None:
        names = (f"{name}.{number}.bak" for number in count(1))
        backup = next(candidate for candidate in names if not self._store.is_name_taken(candidate))
        shutil.copyfile(self._store.get_log_path(name), self._store.get_log_path(backup))
        self._store.persist_log(backup)
        log_notice(
            f"{self._store.location}/{name} has {invalid_count:,} invalid lines, which were "
            f"dropped; the original is saved as {backup}"
        )

    def _filter_episodes(self, lines: Iterable[str]) -> Iterator[str | None]:
        row_count, has_header = 0, False
        for row in log_text.parse_episodes(lines):
            if row is None:
                yield None
            elif not has_header or int(row[0]) <= self._start_progress.episodes:
                row_count, has_header = row_count + has_header, True
                yield log_text.format_row(row)
        if not has_header:
            yield _EPISODES_HEADER
        if (missing_count := self._start_progress.episodes - row_count) > 0:
            log_notice(
                f"{self._store.location}/{EPISODES} lacks {missing_count:,} previous episodes"
            )

    def _filter_metrics(self, lines: Iterable[str]) -> Iterator[str | None]:
        for line in filter(str.strip, lines):
            if (fields := log_text.parse_metrics_line(line)) is None:
                yield None
            elif log_text.is_logged_after(fields, self._start_progress):
                steps = fields["env_steps"] - self._start_progress.env_steps
                self.dropped_steps = max(self.dropped_steps, steps)
            else:
                yield line.strip() + "\n"

    def _write_event(self, step: int, **content: object) -> None:
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._event_writer.flush()


def _filter_failures(lines: Iterable[str]) -> Iterator[str | None]:
    for line in filter(str.strip, lines):
        yield line.strip() + "\n" if log_text.parse_json_line(line) else None


@contextmanager
def open_logs(store: Store, progress: Progress) -> Iterator[Logs]:
    with store.stage_logs((EPISODES, METRICS, FAILURES)):
        logs = Logs(store, progress)
        try:
            yield logs
        finally:
            with suppress(OSError, TrainingError):  # each checkpoint persisted its logs
                logs.close()
                logs.persist_logs()
