"""Aggregates the actors' exploration statistics and detects ensemble collapse."""

from collections import defaultdict, deque
from statistics import fmean
from typing import NamedTuple

from bathyal.actors.actor import EpisodeRecord
from bathyal.actors.exploration_monitor import STATE_BITS, ExplorationStats
from bathyal.agents.base import Arrays
from bathyal.config import AgentConfig
from bathyal.envs.task import Task
from bathyal.runs.progress import EXPLORATION_KEYS, Progress
from bathyal.runs.visits import VisitCounts

_HEAD_METRIC_WINDOW, _RETURN_WINDOW, _MAX_LOGGED_HEADS = 4, 10, 32

# Collapsed heads share one policy, or have values so close that their argmax is noise.
_MIN_DISAGREEMENT, _LOW_SPREAD_FRACTION, _ZERO_SPREAD_FRACTION = 0.01, 0.05, 0.01
_MIN_STATE_GROWTH = 1.01  # optimistic agents explore without disagreement, so count new states
_MIN_STALL_STEPS, _MIN_STALL_FRACTION = 2000, 0.25
# Shorter stalls often end. After _LONG_STALL_STEPS, the episode minimum does not apply.
_MIN_STALL_EPISODES, _LONG_STALL_STEPS = 100, 50_000


class _Counters(NamedTuple):
    env_steps: int
    episodes: int
    states: int


class ExplorationTracker:
    def __init__(
        self, agent: AgentConfig, task: Task, progress: Progress, visits: Arrays | None
    ) -> None:
        self._progress = progress
        self._visits = VisitCounts(task.states or 2**STATE_BITS, visits)
        self._head_metrics: deque[dict[str, float]] = deque(maxlen=_HEAD_METRIC_WINDOW)
        self._head_returns: dict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RETURN_WINDOW)
        )
        self._last_explored = self._read_counters()
        self._head_metrics_step = 0
        self._agent = agent

    def record_stats(self, stats: ExplorationStats) -> None:
        """Call before the report's steps are added to `progress.env_steps`."""
        progress, visits = self._progress, self._visits
        if stats.head_metrics:
            self._head_metrics.append(stats.head_metrics)
        if not progress.is_surveyed:
            return
        visits.add_visits(stats.states, stats.visit_stats)
        progress.states_visited, progress.rooms_visited = (
            visits.state_count,
            len(visits.rooms) or None,
        )
        if stats.first_reward_step and not progress.first_reward_step:
            progress.first_reward_step = progress.env_steps + stats.first_reward_step
        if stats.head_metrics and not progress.first_reward_step:
            spread = self._average_head_metrics()["value_spread"]
            progress.largest_spread = max(progress.largest_spread, spread)
            self._head_metrics_step = progress.env_steps
            if stats.is_shaped or self._is_exploring():
                self._last_explored = self._read_counters()

    def record_episode(self, episode: EpisodeRecord) -> None:
        if episode.head is not None and episode.head < _MAX_LOGGED_HEADS:
            self._head_returns[episode.head].append(episode.raw_return)

    def pack_visits(self) -> Arrays | None:
        return self._visits.pack() if self._progress.is_surveyed else None

    def get_metrics(self) -> dict[str, float]:
        metrics = (
            self._progress.model_dump(include=EXPLORATION_KEYS, exclude_none=True)
            | self._average_head_metrics()
        )
        if len(self._head_returns) > 1:
            metrics |= {
                f"head_return/{head}": fmean(returns)
                for head, returns in sorted(self._head_returns.items())
            }
        return metrics

    def take_collapse_warning(self) -> str | None:
        """Return a warning if the ensemble has collapsed, at most once per run."""
        progress, (stall_start_step, stall_start_episode, _) = self._progress, self._last_explored
        stall_steps = self._head_metrics_step - stall_start_step
        is_long_stall = stall_steps > max(
            _MIN_STALL_STEPS, _MIN_STALL_FRACTION * stall_start_step
        ) and (
            progress.episodes - stall_start_episode >= _MIN_STALL_EPISODES
            or stall_steps > _LONG_STALL_STEPS
        )
        if progress.first_reward_step or progress.collapsed_at_step or not is_long_stall:
            return None
        progress.collapsed_at_step = progress.env_steps
        spread_fraction = self._average_head_metrics()["value_spread"] / (
            progress.largest_spread or 1
        )
        symptom = "all heads have chosen the same actions"
        if spread_fraction < _LOW_SPREAD_FRACTION:
            symptom = (
                f"the spread of the heads' values has been near zero ({spread_fraction:.1%} of "
                "its maximum), so their actions are noise"
            )
        return (
            f"The ensemble has collapsed before any reward: for {stall_steps:,} steps {symptom}. "
            "A reward can now be found only by chance. "
            f"Start again with {_suggest_collapse_remedy(self._agent)}."
        )

    def _read_counters(self) -> _Counters:
        return _Counters(
            self._progress.env_steps, self._progress.episodes, self._visits.state_count
        )

    def _is_exploring(self) -> bool:
        head_metrics, max_spread = self._average_head_metrics(), self._progress.largest_spread
        if not self._progress.learner_steps:
            return True
        if head_metrics["value_spread"] < _ZERO_SPREAD_FRACTION * max_spread:
            return False  # if observations never repeat, every state is new
        has_spread = head_metrics["value_spread"] >= _LOW_SPREAD_FRACTION * max_spread
        has_new_states = self._visits.state_count > _MIN_STATE_GROWTH * self._last_explored.states
        return has_new_states or (has_spread and head_metrics["disagreement"] >= _MIN_DISAGREEMENT)

    def _average_head_metrics(self) -> dict[str, float]:
        names = self._head_metrics[-1] if self._head_metrics else ()
        return {
            name: fmean(metrics.get(name, 0) for metrics in self._head_metrics) for name in names
        }


def _suggest_collapse_remedy(agent: AgentConfig) -> str:
    if (scale := getattr(agent, "prior_scale", None)) is not None:
        option = f"--set agent.prior_scale={3 * scale or 0.3:.3g} (currently {scale:g})"
        return f"{option} or, if steps have a cost, a higher agent.disagreement_bonus, such as 0.2"
    if noise := getattr(agent, "noise_variance", None):
        return (
            f"--set agent.noise_variance={10 * noise:.3g} (currently {noise:g}), "
            "or with --agent bsp"
        )
    return "--agent bsp, whose priors keep the heads diverse"
