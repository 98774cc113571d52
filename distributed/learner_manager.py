"""Manages the learner process. A lost learner is restarted from its last checkpoint."""

from collections import deque
from collections.abc import Callable
from typing import Any

from bathyal.distributed.host import ResourceRequest
from bathyal.distributed.shard_manager import ShardManager
from bathyal.distributed.supervisor import Process, Role, Supervisor
from bathyal.distributed.workers import LearnerWorker, PublishedWeights
from bathyal.errors import log_notice
from bathyal.learner.learner import NO_UPDATES, ActorStats, LearnerReport, LearnerState
from bathyal.networks.cuda import describe_cpu_fallback
from bathyal.runtime.protocol import Event, LogMessage, StateFetched, UpdatesCompleted, WorkerLost
from bathyal.settings.resolve import Setup
from bathyal.utils.user_code import bind_user_code


class LearnerManager:
    """A replacement continues its predecessor's update count, so versions never decrease."""

    _process: Process
    _published: PublishedWeights | None
    _shard_list_version: int  # the latest that the learner has received
    _has_compiled: bool

    def __init__(
        self,
        supervisor: Supervisor,
        emit: Callable[[Event], object],
        setup: Setup,
        resource_request: ResourceRequest,
        thread_count: int,
        shards: ShardManager,
        state: LearnerState,
        requested_device: str | None,  # None on a private Ray, whose device is already reported
    ) -> None:
        self.pending_batches: deque[int] = deque()  # the batch count of each pending job
        self._supervisor = supervisor
        self._emit = emit
        self._setup = setup
        self._cluster_config = setup.config.cluster
        self._resource_request = resource_request
        self._thread_count = thread_count
        self._requested_device = requested_device
        self._shards = shards
        self._saved_state, self._unsaved_stats = state, ActorStats()
        self._weights_version = state.weights.version
        self._spawn_learner(is_replacement=False)

    @property
    def weights(self) -> PublishedWeights | None:
        """None while there is no learner: an object reference is lost with its owner."""
        return self._published if self._process.is_alive else None

    def start_updates(self, batch_count: int, stats: ActorStats) -> None:
        def finish_updates(report: LearnerReport) -> None:
            self.pending_batches.remove(batch_count)
            self._emit(UpdatesCompleted(batch_count, report))

        def on_done(reply: tuple[LearnerReport, PublishedWeights]) -> None:
            report, published = reply
            self._shard_list_version = max(self._shard_list_version, shard_list_version)
            self._has_compiled |= bool(report.updates)
            self._record_weights(published)
            finish_updates(report)

        self.pending_batches.append(batch_count)
        shard_list_version, cluster_config = self._shards.shard_list.version, self._cluster_config
        timeout = (
            cluster_config.timeout_seconds if self._has_compiled else cluster_config.startup_seconds
        )
        call = self._call_learner("run_updates", stats, batch_count)
        self._supervisor.monitor_call(
            self._process, call, on_done, timeout, lambda: finish_updates(NO_UPDATES)
        )

    def fetch_state(self, stats: ActorStats) -> None:
        def on_done(state: LearnerState) -> None:
            if state.weights.version > self._saved_state.weights.version:
                self._supervisor.reset_failure_count(self._process)
            self._saved_state, self._unsaved_stats = state, ActorStats()
            self._emit(StateFetched(state))

        call, timeout = self._call_learner("get_state", stats), self._cluster_config.timeout_seconds
        self._supervisor.monitor_call(
            self._process, call, on_done, timeout, lambda: self._emit(StateFetched(None))
        )

    def send_heartbeat(self) -> None:
        if self.weights and self._process.is_idle:
            call = self._process.host.submit("get_location")
            self._supervisor.monitor_call(
                self._process, call, bool, self._cluster_config.timeout_seconds
            )

    def _call_learner(self, method: str, stats: ActorStats, *arguments: Any) -> Any:
        self._unsaved_stats = self._unsaved_stats.merge_with(stats)
        shard_list = self._shards.shard_list.get_if_newer(self._shard_list_version)
        return self._process.host.call(method, shard_list, stats, *arguments)

    def _record_weights(self, published: PublishedWeights) -> None:
        if published.version >= self._weights_version:  # two jobs may overlap on a GPU
            self._published, self._weights_version = published, published.version

    def _spawn_learner(self, is_replacement: bool) -> None:
        def on_placed(process: Process) -> None:
            arguments = self._saved_state, self._unsaved_stats, self._thread_count
            worker_factory = bind_user_code(LearnerWorker, self._setup.config.agent)
            call = process.host.submit("start_worker", worker_factory, self._setup, *arguments)
            self._supervisor.monitor_call(
                process, call, on_started, self._cluster_config.startup_seconds
            )

        def on_started(_: None) -> None:
            if self._requested_device:
                call = self._process.host.call("describe_device", self._requested_device == "auto")
                self._supervisor.monitor_call(
                    self._process, call, report_device, self._cluster_config.startup_seconds
                )
            call = self._process.host.call("publish_weights")
            self._supervisor.monitor_call(
                self._process, call, on_published, self._cluster_config.timeout_seconds
            )

        def report_device(reply: tuple[str, str | None]) -> None:
            (device, gpu_problem), address = reply, self._process.address
            self._emit(LogMessage(f"The learner is on {device}, on node {address}."))
            if gpu_problem:
                log_notice(describe_cpu_fallback(gpu_problem, f"node {address}"))

        def on_published(weights: PublishedWeights) -> None:
            self._record_weights(weights)
            if is_replacement:
                self._emit(LogMessage("The learner restarted from the last checkpoint."))

        self._published, self._shard_list_version, self._has_compiled = None, -1, False
        self._process = self._supervisor.spawn_process(
            Role.LEARNER, "the learner", self._resource_request, on_placed, self._handle_loss
        )

    def _handle_loss(self, process: Process, cause: str) -> None:
        weights = self._saved_state.weights
        lost_updates = self._weights_version - weights.version
        if process.location:
            self._emit(WorkerLost(process.name, process.address, cause, lost_updates, "updates"))
        self._saved_state = self._saved_state._replace(
            weights=weights._replace(version=self._weights_version)
        )
        self._spawn_learner(is_replacement=True)
