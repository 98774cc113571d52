"""Tracks a run's counters, logs, best weights and stop conditions."""

import math
from collections import deque
from statistics import fmean

from bathyal.actors.actor import ActorReport
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.driver.exploration import ExplorationTracker
from bathyal.driver.schedule import EvaluationRequest
from bathyal.driver.stage_times import StageTimes
from bathyal.envs.atari_scores import compute_human_normalized_score
from bathyal.envs.source import find_atari_game
from bathyal.envs.task import Task
from bathyal.errors import log_notice
from bathyal.learner.learner import LearnerReport
from bathyal.runs.checkpoints import RunState
from bathyal.runs.directory import describe_scoring
from bathyal.runs.logs import Logs
from bathyal.runs.progress import FULL_GAME_STEPS, RECENT_EPISODES
from bathyal.runtime.protocol import WorkerLost
from bathyal.utils.timing import Seconds, read_active_seconds

_LOG_STEP_GROWTH = 1.15  # factor by which env steps grow between lines of metrics


class Tracker:
    def __init__(self, config: Config, task: Task, state: RunState, logs: Logs) -> None:
        self.progress = progress = state.progress
        self.best_weights = state.best
        self.exploration = ExplorationTracker(config.agent, task, progress, state.visits)
        self._config = config
        self._game = find_atari_game(config.env.id)
        self._stop = config.stop
        self._batch_size = config.learner.batch_size
        self._solved_fraction = task.solved_share if config.stop.mean_return is None else None
        self.logs = logs
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._gauges: dict[str, float] = {}
        self._last_logged = (progress.seconds, progress.env_steps)
        self._clock_updated_at: float | None = None
        self._times_since_log = StageTimes(config, progress.seconds)
        self._times_since_first_update: StageTimes | None = None
        self._eval_settings = describe_scoring(config.eval)
        is_comparable = progress.best_eval_settings == self._eval_settings
        is_on_target = is_comparable and self._reaches_target(progress.best_eval_return)
        if self._solved_fraction is None and not is_on_target:
            progress.solved_at_episode = None  # a resumed run may have a higher target

    @property
    def has_unevaluated_updates(self) -> bool:
        return (self.progress.evaluated_learner_steps or 0) < self.progress.learner_steps

    @property
    def is_solved(self) -> bool:
        return self._stop.when_solved and self.progress.solved_at_episode is not None

    @property
    def steps_left(self) -> float:
        return (self._stop.steps or float("inf")) - self.progress.env_steps

    @property
    def episodes_left(self) -> float:
        return (self._stop.episodes or float("inf")) - self.progress.episodes

    @property
    def is_out_of_time(self) -> bool:
        elapsed = (
            0.0
            if self._clock_updated_at is None
            else read_active_seconds() - self._clock_updated_at
        )
        return self.progress.seconds + elapsed >= (self._stop.seconds or float("inf"))

    def advance_clock(self, is_warm: bool) -> None:
        """Advance the run's clock, which starts at the first call."""
        now = read_active_seconds()
        elapsed = 0.0 if self._clock_updated_at is None else now - self._clock_updated_at
        self._clock_updated_at = now
        self.progress.seconds += elapsed
        self.progress.warm_seconds += elapsed * is_warm

    def record_collection(
        self, slot: int, report: ActorReport, warm_rows: int, is_warm: bool
    ) -> None:
        progress = self.progress
        if report.exploration_stats:
            self.exploration.record_stats(report.exploration_stats)
        for episode in report.episodes[: int(min(self.episodes_left, len(report.episodes)))]:
            progress.episodes += 1
            progress.successes += episode.success
            self._recent_returns.append(episode.raw_return)
            self.exploration.record_episode(episode)
            counters = (
                progress.episodes,
                progress.env_steps + episode.step,
                round(progress.seconds, 3),
            )
            self.logs.write_episode(
                *counters, slot, episode.head, episode.raw_return, episode.length
            )
            if (
                self._solved_fraction
                and progress.successes / progress.episodes > self._solved_fraction
            ):
                self._mark_solved(progress.episodes)
        progress.env_steps += report.steps
        progress.warm_steps += report.steps * is_warm
        progress.warm_inserts += warm_rows
        if report.chunk:
            progress.marks[report.chunk.incarnation] = report.chunk.sequence
        self.record_stage_times(report.seconds)

    def record_policy_lag(self, weights_version: int, pending_updates: int) -> None:
        updates = self.progress.learner_steps + pending_updates
        self._gauges["policy_lag"] = max(0, updates - weights_version)

    def record_updates(self, report: LearnerReport) -> None:
        self._drop_incomparable_best()
        self.progress.learner_steps += report.updates
        self.progress.samples += report.updates * self._batch_size
        self._gauges |= {"loss": report.mean_loss, "td_error": report.mean_td_error}
        self._gauges["sample_age"] = report.sample_age
        self.record_stage_times(report.seconds)
        if self._times_since_first_update is None:  # excludes compilation in the first update
            self._times_since_first_update = StageTimes(self._config, self.progress.seconds)

    def record_stage_times(self, seconds: Seconds) -> None:
        self._times_since_log.add_seconds(seconds)
        if self._times_since_first_update:
            self._times_since_first_update.add_seconds(seconds)

    def describe_bottleneck(self) -> str | None:
        stage_times = self._times_since_first_update
        return stage_times.describe_bottleneck(self.progress.seconds) if stage_times else None

    def record_evaluation(
        self, weights: Weights, returns: list[float], request: EvaluationRequest
    ) -> None:
        self._drop_incomparable_best()
        progress, mean_return = self.progress, sum(returns) / len(returns)
        progress.evaluations += 1
        progress.evaluated_learner_steps = weights.version
        if not math.isfinite(mean_return):
            log_notice(
                f"Ignoring the evaluation at step {request.env_steps:,}: mean return {mean_return}"
            )
            return
        self._gauges |= {"eval_env_steps": request.env_steps, "eval_return": mean_return}
        self._gauges["eval_number"] = progress.evaluations
        if progress.best_eval_return is None or mean_return >= progress.best_eval_return:
            progress.best_eval_return, self.best_weights = mean_return, weights
        if self._reaches_target(mean_return):
            self._mark_solved(request.episodes)

    def record_worker_loss(self, loss: WorkerLost) -> str:
        """Write `loss` to failures.jsonl, and return a message for the display."""
        counters = self.progress.model_dump(include={"seconds", "env_steps"})
        self.logs.write_failure(counters | loss._asdict())
        location, unit = f" on {loss.node}" if loss.node else "", loss.unit.replace("_", " ")
        cost = (
            "all work since the checkpoint" if loss.cost is None else f"about {loss.cost:,} {unit}"
        )
        return f"Lost {loss.part}{location}: {loss.cause}. Cost: {cost}."

    def get_metrics(self) -> dict[str, float]:
        progress = self.progress
        metrics = progress.model_dump(include={"seconds", "env_steps", "learner_steps", "episodes"})
        if self._recent_returns:
            metrics["mean_return"] = fmean(self._recent_returns)
        if progress.successes or (self._solved_fraction and progress.episodes):
            metrics["success_share"] = progress.successes / progress.episodes
        metrics |= self.exploration.get_metrics() | self._gauges
        # The return of a truncated game is not comparable with the human score.
        is_truncated = self._config.eval.max_steps < FULL_GAME_STEPS
        for name in metrics.keys() & (
            {"mean_return"} if is_truncated else {"mean_return", "eval_return"}
        ):
            if (score := compute_human_normalized_score(self._game, metrics[name])) is not None:
                metrics[f"human_normalized/{name}"] = score
        return metrics

    @property
    def is_log_due(self) -> bool:
        """The interval grows with the run, so that short and long runs both get a curve."""
        (seconds, steps), progress = self._last_logged, self.progress
        elapsed = progress.seconds - seconds
        return (
            elapsed >= min(max(progress.seconds / 50, 1), 30)
            or progress.env_steps > _LOG_STEP_GROWTH * steps
        )

    def log_metrics(self) -> None:
        metrics, progress, (seconds, steps) = self.get_metrics(), self.progress, self._last_logged
        if progress.seconds > seconds:
            metrics["steps_per_second"] = (progress.env_steps - steps) / (
                progress.seconds - seconds
            )
        fractions = self._times_since_log.compute_fractions(progress.seconds)
        self.logs.write_metrics(
            metrics | {f"time/{stage}": round(fraction, 4) for stage, fraction in fractions.items()}
        )
        self._times_since_log = StageTimes(self._config, progress.seconds)
        self._gauges = {
            name: value for name, value in self._gauges.items() if not name.startswith("eval_")
        }
        self._last_logged = (progress.seconds, progress.env_steps)

    def _drop_incomparable_best(self) -> None:
        """Not called on resume, so that a run with no budget left keeps its best weights."""
        progress = self.progress
        if progress.best_eval_settings != self._eval_settings:
            self.best_weights = progress.best_eval_return = progress.evaluated_learner_steps = None
            progress.best_eval_settings = self._eval_settings

    def _reaches_target(self, mean_return: float | None) -> bool:
        target = self._stop.mean_return
        return mean_return is not None and target is not None and mean_return >= target

    def _mark_solved(self, episode: int) -> None:
        if self.progress.solved_at_episode is None:
            self.progress.solved_at_episode = episode
