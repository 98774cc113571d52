"""The actor: runs a budget of env steps and inserts the resulting chunk into a shard."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bathyal.actors.exploration_monitor import ExplorationMonitor, ExplorationStats
from bathyal.actors.inference import Inference
from bathyal.actors.recorder import Recorder, RolloutFragment
from bathyal.agents import make_agent
from bathyal.agents.base import ActionContext, Arrays, NewTransitions
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.envs.batch import EnvBatch, ObservationBatch, StepResult, reset_envs, step_envs
from bathyal.errors import EnvError, TrainingError
from bathyal.networks.device import select_actor_device, set_precision
from bathyal.replay.chunk import Chunk, ChunkId, make_chunk
from bathyal.replay.rows import get_row_addresses, read_returns
from bathyal.utils.seeding import Stream, make_generator
from bathyal.utils.timing import Seconds, Stopwatch

InsertChunk = Callable[[Chunk, np.ndarray], object]  # returns once a shard holds the chunk

_SINGLE_ENV_RANK = 0.25  # the rank of a run's only env: intermediate, not 0 or 1


class StepBudget(NamedTuple):
    steps: int  # a multiple of actors.envs, and at most one chunk
    env_steps: int  # the run's total so far
    episodes: float = np.inf  # stop early once this many episodes have ended


class EpisodeRecord(NamedTuple):
    step: int  # env steps of the budget used when the episode ended
    head: int | None
    raw_return: float
    length: int
    success: bool


class ActorReport(NamedTuple):
    steps: int
    episodes: list[EpisodeRecord]
    weights_version: int
    seconds: Seconds
    chunk: ChunkId | None = None
    rows: int = 0
    max_reward: float = 0.0  # in magnitude, after clipping
    has_positive_reward: bool = False
    statistic: Arrays | None = None
    exploration_stats: ExplorationStats | None = None
    failure: EnvError | None = None  # fatal to the actor; its previous chunks remain valid


class Actor:
    def __init__(
        self,
        config: Config,
        envs: EnvBatch,
        slot: int,
        incarnation: int,
        shards: Sequence[InsertChunk],
    ) -> None:
        env_count = config.actors.envs
        self.device = select_actor_device(config, envs.task)
        agent = make_agent(config.agent, envs.task, fast_paths=config.learner.fast_paths)
        self.agent = agent.to(self.device)
        set_precision(self.agent, config.learner.precision, self.device)
        self.agent.requires_grad_(False)
        self.weights_version = -1
        self._inference = Inference(self.agent, self.device, env_count)
        self._config = config
        self._envs = envs
        self._slot = slot
        self._shards = shards
        self._next_chunk_id = ChunkId(incarnation, 0)
        self._rng = make_generator(config.seed, Stream.ACTOR, incarnation)
        self._recorder = Recorder(
            envs.task, env_count, config.actors.chunk_steps, config.agent.n_step
        )
        self._exploration_monitor = ExplorationMonitor(self.agent, envs)
        # Ranks are interleaved, so that each actor's envs span the whole range.
        actor_count = max(1, config.actors.count)
        env_indices = slot + actor_count * np.arange(env_count)
        self._rank = (
            env_indices / (actor_count * env_count - 1)
            if actor_count * env_count > 1
            else env_indices + _SINGLE_ENV_RANK
        )
        self._episode_returns, self._episode_lengths = np.zeros(env_count), np.zeros(env_count, int)
        self._step_count = 0
        self._batch = self._validate_action_mask(reset_envs(envs, self._rng, self._error_context))
        self._index: np.ndarray | None = None
        self._stopwatch = Stopwatch()

    def receive_weights(self, weights: Weights) -> None:
        if weights.version > self.weights_version:
            self.agent.load_weights(weights.arrays)
            self.weights_version = weights.version

    def collect_chunk(
        self,
        budget: StepBudget,
        new_weights: Weights | None = None,
        interrupted: Callable[[], bool] = bool,
    ) -> ActorReport:
        env_count, stopwatch = len(self._rank), Stopwatch()
        self._stopwatch = stopwatch
        if new_weights:
            self.receive_weights(new_weights)
            stopwatch.record_lap("weights")
        if not self._envs.is_open:
            self._restart_episodes()
        if self._index is None:  # deferred, because draw_index may depend on the weights
            self._index = self.agent.draw_index(env_count, self._rng)
        index = self._index
        notes = self._run_inference(self._batch, index)
        steps, episodes = 0, list[EpisodeRecord]()
        while steps < budget.steps and len(episodes) < budget.episodes:
            context = ActionContext(self._batch.action_mask, self._rank, budget.env_steps + steps)
            actions = self.agent.choose(notes, index, context, self._rng)
            steps += env_count
            stopwatch.record_lap("policy")
            try:
                episodes += self._step_envs(actions, index, steps)
            except EnvError as error:
                return ActorReport(0, [], self.weights_version, stopwatch.seconds, failure=error)
            notes = self._run_inference(self._batch, index)
            if interrupted():
                break
        stopwatch.record_lap("policy")
        fragment = self._recorder.take_fragment()
        exploration_stats = self._exploration_monitor.take_stats(fragment)
        report = ActorReport(
            steps,
            episodes,
            self.weights_version,
            stopwatch.seconds,
            exploration_stats=exploration_stats,
        )
        return report if fragment is None else self._insert_fragment(fragment, report)

    def close(self) -> None:
        self._envs.close()

    def _restart_episodes(self) -> None:
        """Truncate the episodes and reset, after an evaluation has taken the only env instance."""
        started_envs = self._episode_lengths.nonzero()[0]
        self._recorder.record_episode_ends(started_envs, np.zeros(len(started_envs), bool))
        self._episode_returns[:] = self._episode_lengths[:] = 0
        self._batch, self._index = (
            self._validate_action_mask(reset_envs(self._envs, self._rng, self._error_context)),
            None,
        )

    def _run_inference(
        self, batch: ObservationBatch, index: np.ndarray, env_indices: np.ndarray | None = None
    ) -> Arrays:
        notes = self._inference(batch.observation, index)
        self._recorder.record_observations(batch, notes, env_indices)
        return notes

    def _step_envs(self, actions: np.ndarray, index: np.ndarray, step: int) -> list[EpisodeRecord]:
        self._step_count += len(actions)
        result = step_envs(self._envs, actions, self._error_context)
        self._stopwatch.record_lap("env")
        self._batch = self._validate_action_mask(result.current)
        self._recorder.record_actions(actions, result.reward)
        self._exploration_monitor.record_step(result, step)
        self._episode_returns += result.reward
        self._episode_lengths += 1
        episodes = [] if result.final is None else self._end_episodes(result, index, step)
        period = self.agent.redraw_period
        if episodes or period:
            needs_redraw = self._episode_lengths % period == 0 if period else result.done
            index[needs_redraw] = self.agent.draw_index(int(needs_redraw.sum()), self._rng)
        return episodes

    def _end_episodes(
        self, result: StepResult, index: np.ndarray, step: int
    ) -> list[EpisodeRecord]:
        assert result.final is not None
        done_envs = result.done.nonzero()[0]
        self._run_inference(self._validate_action_mask(result.final), index[done_envs], done_envs)
        self._recorder.record_episode_ends(done_envs, result.terminated[done_envs])
        is_head = index.ndim == 1 and index.dtype.kind == "i"
        episodes = [
            EpisodeRecord(
                step,
                int(index[env]) if is_head else None,
                float(self._episode_returns[env]),
                int(self._episode_lengths[env]),
                bool(result.success[env]),
            )
            for env in done_envs
        ]
        self._episode_returns[done_envs] = self._episode_lengths[done_envs] = 0
        return episodes

    def _insert_fragment(self, fragment: RolloutFragment, report: ActorReport) -> ActorReport:
        settings = self._config.agent
        fields = fragment.fields | self.agent.stored_fields(fragment.notes, self._rng)
        chunk = make_chunk(self._next_chunk_id, fragment.steps, fragment.frames, fields)
        self._next_chunk_id = chunk.id._replace(sequence=chunk.id.sequence + 1)
        action, returns, discount = read_returns(
            get_row_addresses(chunk), settings.discount, settings.reward_clip
        )
        row_values, tm1 = fragment.notes | fields, chunk.rows
        t = tm1 + chunk.steps["return_length"][tm1]
        transitions = NewTransitions(
            action,
            returns * float(self.agent.reward_scale),
            discount,
            {name: values[tm1] for name, values in row_values.items()},
            {name: values[t] for name, values in row_values.items()},
        )
        priorities = self.agent.first_priorities(transitions)
        if not np.isfinite(priorities).all():
            raise TrainingError(f"{self._error_context}: a value estimate is not finite")
        statistic = self.agent.summarise(transitions)
        self._stopwatch.record_lap("chunk")
        self._shards[sum(chunk.id) % len(self._shards)](chunk, priorities)
        self._stopwatch.record_lap("insert")
        return report._replace(
            chunk=chunk.id,
            rows=len(tm1),
            max_reward=min(float(np.abs(chunk.steps["reward"]).max()), settings.reward_clip),
            has_positive_reward=bool(chunk.steps["reward"].max() > 0),
            statistic=statistic,
        )

    def _validate_action_mask(self, batch: ObservationBatch) -> ObservationBatch:
        task = self._envs.task
        if batch.action_mask is not None and not task.masks_actions and task.is_probed:
            raise EnvError(
                f"{self._error_context}: the env returned its first action_mask too late for "
                "replay to store masks; also return action_mask from reset, and start a new run"
            )
        return batch

    @property
    def _error_context(self) -> str:
        return f"actor {self._slot}, step {self._step_count}"
