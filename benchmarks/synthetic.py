"""The real loop, shards and transport, without an emulator or a neural network."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count, cycle
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import psutil

from bathyal.actors.actor import ActorReport, StepBudget
from bathyal.agents.weights import Weights
from bathyal.api import prepare_setup
from bathyal.distributed import actor_manager, cluster, learner_manager
from bathyal.distributed.client import connect
from bathyal.distributed.remote_shards import ShardList
from bathyal.distributed.runtime import RayRuntime
from bathyal.distributed.supervisor import Role
from bathyal.distributed.workers import LearnerWorker, make_remote_shards
from bathyal.driver.display import Display
from bathyal.driver.loop import TrainingLoop
from bathyal.driver.tracker import Tracker
from bathyal.learner.learner import ActorStats, Learner, LearnerState
from bathyal.learner.prefetcher import PackedBatch
from bathyal.replay.chunk import Chunk, ChunkId
from bathyal.replay.rate_limiter import RateLimiter
from bathyal.runs.checkpoints import RunState
from bathyal.runs.logs import open_logs
from bathyal.runs.manifest import Snapshot
from bathyal.runs.progress import Progress
from bathyal.runs.replay_snapshots import ReplaySnapshotStore
from bathyal.settings.resolve import Setup
from bathyal.storage.store import open_store
from benchmarks.recordings import record_chunks
from benchmarks.work import SCALE_GAME, SCALE_SAMPLES_PER_INSERT, SCALE_SETTINGS

_IDLE_SECONDS = 5


class RecordedActor:
    """Sends recorded chunks, and fetches each new version of the weights."""

    def __init__(
        self,
        chunks: list[tuple[Chunk, np.ndarray]],
        setup: Setup,
        _slot: int,
        incarnation: int,
    ) -> None:
        self._chunks = cycle(chunks)
        self._ids = map(partial(ChunkId, incarnation), count())
        self._shards = make_remote_shards(setup.config)
        self._version = -1

    def collect_chunk(
        self, shard_list: ShardList | None, budget: StepBudget, new_weights: Weights | None
    ) -> tuple:
        self._shards.update_shard_list(shard_list)
        (chunk, priorities), chunk_id = next(self._chunks), next(self._ids)
        self._shards.insert(chunk._replace(id=chunk_id), priorities)
        self._version = new_weights.version if new_weights else self._version
        report = ActorReport(budget.steps, [], self._version, {}, chunk_id, len(priorities))
        return report, self._shards.insert_counts

    def close(self) -> None:
        """There is no env to close."""


def make_mock_learner(
    setup: Setup, state: LearnerState, unsaved_stats: ActorStats, _: int
) -> LearnerWorker:
    """A learner that only samples, decodes, sends priorities and publishes: a GPU host's work."""

    def start_update(learner: Learner, batch: PackedBatch) -> Callable[[], np.ndarray]:
        result = rng.random(1 + len(batch.keys), np.float32)
        learner.updates += 1
        learner._sampler.queue_priorities(batch.keys, result[1:])
        return lambda: result

    rng = np.random.default_rng(0)
    Learner._start_update = start_update
    return LearnerWorker(setup, state, unsaved_stats, thread_count=1)


def measure_costs(actor_count: int, shard_count: int, seconds: float) -> dict[str, Any]:
    """Return each component's CPU seconds per transition, minus its idle usage."""
    recording = record_chunks(SCALE_GAME, 2048, SCALE_SETTINGS)
    settings = SCALE_SETTINGS | {"replay.shards": shard_count, "replay.capacity": 200_000}
    settings |= {"cluster.startup_seconds": 900, "cluster.timeout_seconds": 300}
    setup = prepare_setup(
        None, settings | {"checkpoint.every_seconds": 0}, "auto", SCALE_GAME, actors=actor_count
    )
    store = open_store(".")
    with (
        # Enough CPUs for every process.
        patch.object(cluster, "count_usable_cores", lambda: actor_count + shard_count + 2),
        cluster.open_private_ray(),
        connect(None, setup.config.cluster) as client,
        patch.object(actor_manager, "ActorWorker", partial(RecordedActor, recording.chunks[1:])),
        patch.object(learner_manager, "LearnerWorker", make_mock_learner),
        closing(
            RayRuntime(
                client,
                setup,
                recording.state,
                0,
                ReplaySnapshotStore(store, Snapshot()),
                is_private=True,
            )
        ) as runtime,
        open_logs(store, Progress()) as logs,
    ):
        runtime.start()
        config, state = setup.config, RunState(Progress(), recording.state)
        probe = _CpuProbe(runtime, state.progress, seconds, 2 * config.replay.slack + 30_000)
        limiter = RateLimiter(config.replay, config.learner.batch_size)
        tracker, display = Tracker(config, setup.task, state, logs), Display(config.stop, True)
        TrainingLoop(config, runtime, limiter, tracker, display, Mock(), probe.is_done).run()
        return probe.measure_costs()


class _CpuProbe:
    def __init__(self, runtime: Any, progress: Progress, seconds: float, warmup_steps: int) -> None:
        roles = {"actors": Role.ACTOR, "shards": Role.SHARD, "learner": Role.LEARNER}
        processes = runtime.supervisor.processes
        pids = {
            component: [p.location.pid for p in processes if p.role == role]
            for component, role in roles.items()
        }
        self._processes = {
            component: list(map(psutil.Process, component_pids))
            for component, component_pids in pids.items()
        }
        self._processes["driver"] = [psutil.Process()]
        children = psutil.Process().children(recursive=True)
        self._processes["Ray"] = [p for p in children if p.name() in ("raylet", "gcs_server")]
        self._progress = progress
        self._seconds = seconds
        self._warmup_steps = warmup_steps
        self._readings: list[dict[str, float]] = []

    def is_done(self) -> bool:
        readings = self._readings
        if (not readings and self._progress.env_steps > self._warmup_steps) or (
            len(readings) == 1 and time.monotonic() > readings[0]["clock"] + self._seconds
        ):
            readings.append(self._take_reading())
        return len(readings) == 2

    def measure_costs(self) -> dict[str, Any]:
        time.sleep(1)
        idle_start = self._take_reading()
        time.sleep(_IDLE_SECONDS)
        busy, idle = (
            _subtract_readings(*self._readings),
            _subtract_readings(idle_start, self._take_reading()),
        )
        rates = {component: idle[component] / idle["clock"] for component in self._processes}
        transitions = dict.fromkeys(rates, busy["steps"]) | {"learner": busy["learner_transitions"]}
        costs = {
            component: (busy[component] - rate * busy["clock"]) / transitions[component]
            for component, rate in rates.items()
        }
        return {"per_transition": costs, "idle_cores": sum(rates.values())}

    def _take_reading(self) -> dict[str, float]:
        cpu_seconds = {
            component: sum(sum(process.cpu_times()[:2]) for process in processes)
            for component, processes in self._processes.items()
        }
        counts = {"steps": self._progress.env_steps, "clock": time.monotonic()}
        return (
            cpu_seconds
            | counts
            | {"learner_transitions": self._progress.samples / SCALE_SAMPLES_PER_INSERT}
        )


def _subtract_readings(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {name: after[name] - before[name] for name in before}
