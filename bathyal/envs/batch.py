"""Steps several environments as a batch. A reset is never a step."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from bathyal.envs.adapter import Adapter
from bathyal.envs.instance import EnvInstance, InvalidReplyError, seed_global_generators
from bathyal.envs.normalization import bypass_normalization
from bathyal.envs.task import Task
from bathyal.envs.traits import Traits
from bathyal.envs.visit_stats import VisitStats, VisitTracker
from bathyal.errors import EnvError, InputError

MakeEnv = Callable[[], gymnasium.Env]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class ObservationBatch(NamedTuple):
    """The observations and action masks of E envs."""

    observation: np.ndarray  # [E, *task.shape]
    action_mask: np.ndarray | None  # [E, A], where the env masks actions

    def select_envs(self, envs: np.ndarray) -> "ObservationBatch":
        return ObservationBatch(
            self.observation[envs], None if self.action_mask is None else self.action_mask[envs]
        )


class StepResult(NamedTuple):
    reward: np.ndarray  # [E] raw
    terminated: np.ndarray  # [E]
    done: np.ndarray  # [E] terminated or truncated
    success: np.ndarray  # [E]
    current: ObservationBatch  # for a finished episode, the next one's first
    final: ObservationBatch | None  # each finished episode's last, in env order
    reports_success: bool = False  # a finished episode gave info["is_success"]


class EnvBatch(Protocol):
    task: Task
    traits: Traits

    @property
    def is_open(self) -> bool:
        """If False, `reset` must precede the next step."""

    def reset(self, rng: np.random.Generator) -> ObservationBatch: ...

    def step(self, actions: np.ndarray) -> StepResult:
        """Apply one action, in the agent's encoding, to each env."""

    def take_visit_stats(self) -> VisitStats:
        """Return the cells and rooms visited since the last call."""

    def close(self) -> None: ...


@contextmanager
def report_env_errors(context: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise _describe_error(error, context) from error


def reset_envs(envs: EnvBatch, rng: np.random.Generator, context: str) -> ObservationBatch:
    with report_env_errors(context):
        return envs.reset(rng)


def step_envs(envs: EnvBatch, actions: np.ndarray, context: str) -> StepResult:
    try:  # a context manager would cost a tenth of a small env's step
        return envs.step(actions)
    except Exception as error:
        raise _describe_error(error, context) from error


def _describe_error(error: Exception, context: str) -> EnvError:
    if isinstance(error, InvalidReplyError):
        return EnvError(f"{context}: {error}")
    return EnvError(f"{context}: the env failed\n{traceback.format_exc()}")


def draw_seeds(rng: np.random.Generator, env_count: int) -> np.ndarray:
    return rng.choice(2**31, env_count, replace=False)  # the emulator's seed limit


def draw_random_actions(task: Task, mask: np.ndarray | None, rng: np.random.Generator) -> Any:
    """Return [1, ...] in an agent's encoding, uniform over the actions that `mask` allows."""
    draws = rng.random((1, task.actions))
    if task.continuous:
        return 2 * draws - 1
    return (draws if mask is None else np.where(mask, draws, -1)).argmax(-1)


class GymnasiumEnvBatch:
    """Replaces SyncVectorEnv, which loses the final observation if an env reuses its array.

    The first `reset` creates the envs, so that its seed also covers their constructors.
    """

    _exclusive_batch: "GymnasiumEnvBatch | None" = None  # the holder of a single-instance env

    def __init__(
        self,
        make_env: MakeEnv,
        env_count: int,
        task: Task,
        traits: Traits,
        is_exclusive: bool = False,
    ) -> None:
        self.task = task
        self.traits = traits
        self.instances: list[EnvInstance] = []
        self._make_env = make_env
        self._is_exclusive = is_exclusive
        self._adapters = [Adapter(task) for _ in range(env_count)]
        self._visit_tracker: VisitTracker | None = None
        self._resources = ExitStack()

    @property
    def is_open(self) -> bool:
        return bool(self.instances)

    def reset(self, rng: np.random.Generator) -> ObservationBatch:
        seeds = draw_seeds(rng, len(self._adapters)).tolist()
        if not self.instances:
            self._open_envs(seeds[0])
        observations = self._allocate_observations()
        for i, seed in enumerate(seeds):
            self._start_episode(i, observations, seed)
        return self._make_observation_batch(observations)

    def step(self, actions: np.ndarray) -> StepResult:
        env_count = len(self._adapters)
        rewards = np.zeros(env_count)
        terminated, done, success = np.zeros((3, env_count), bool)
        observations, reports_success = self._allocate_observations(), False
        actions = self.task.convert_to_env_actions(actions)
        for i, action in enumerate(actions if self.task.continuous else actions.tolist()):
            instance, adapter, is_final = self.instances[i], self._adapters[i], False
            adapter.start_action(action)
            while not is_final and (action := adapter.take_action()) is not None:
                observation, reward, is_terminal, is_final, info = instance.step(action)
                if not abs(reward) <= _FLOAT32_MAX:
                    raise InvalidReplyError("the reward is not finite (NaN or infinity)")
                rewards[i] += reward
                self._record_reply(i, observation, info, is_final)
            self._store_observation(i, observations, observation, info)
            if is_final:
                terminated[i], done[i] = is_terminal, True
                success[i] = info.get("is_success", False)
                reports_success |= "is_success" in info
        current, final = self._make_observation_batch(observations), None
        if len(done_indices := done.nonzero()[0]):
            final = current.select_envs(done_indices)
            for i in done_indices.tolist():
                self._start_episode(i, observations)
            current = self._make_observation_batch(observations)
        return StepResult(rewards, terminated, done, success, current, final, reports_success)

    def take_visit_stats(self) -> VisitStats:
        assert self._visit_tracker
        return self._visit_tracker.take_stats()

    def close(self) -> None:
        self.instances = []
        self._resources.close()

    def _open_envs(self, seed: int) -> None:
        if self._is_exclusive:
            if GymnasiumEnvBatch._exclusive_batch:
                GymnasiumEnvBatch._exclusive_batch.close()
            GymnasiumEnvBatch._exclusive_batch = self
        with ExitStack() as stack:
            stack.enter_context(seed_global_generators(seed))
            instances = []
            for _ in self._adapters:
                instances.append(instance := EnvInstance(self._make_env))
                stack.callback(instance.close)
                if self.task.bypasses_normalization:
                    bypass_normalization(instance.env)
            self.instances, self._resources = instances, stack.pop_all()

    def _start_episode(self, i: int, observations: np.ndarray, seed: int | None = None) -> None:
        observation, info = self.instances[i].reset(seed)
        self._visit_tracker = self._visit_tracker or VisitTracker(self.instances[i].env, info)
        self._adapters[i].reset()
        self._record_reply(i, observation, info, is_final=False)
        self._store_observation(i, observations, observation, info)

    def _record_reply(
        self, i: int, observation: Any, info: Mapping[str, Any], is_final: bool
    ) -> None:
        masks = self.instances[i].read_masks(info, is_final)
        try:
            self._adapters[i].record_observation(observation, masks, is_final)
        except ValueError as error:
            raise InvalidReplyError(error) from error

    def _store_observation(
        self, i: int, out: np.ndarray, observation: Any, info: Mapping[str, Any]
    ) -> None:
        try:
            out[i] = self._adapters[i].encode_observation()
        except ValueError as error:
            raise InvalidReplyError(error) from error
        assert self._visit_tracker
        self._visit_tracker.record_visit(self.instances[i].env, observation, info)

    def _allocate_observations(self) -> np.ndarray:
        return np.empty((len(self._adapters), *self.task.shape), self.task.dtype)

    def _make_observation_batch(self, observations: np.ndarray) -> ObservationBatch:
        if problem := self.task.find_observation_error(observations):
            raise InvalidReplyError(f"the observation is {problem}")
        masks = [adapter.action_mask for adapter in self._adapters]
        if not self.task.masks_actions and all(mask is None for mask in masks):
            return ObservationBatch(observations, None)
        action_mask = np.ones((len(masks), self.task.actions), bool)
        for row, mask in zip(action_mask, masks, strict=True):
            if mask is not None:
                row[:] = mask
        return ObservationBatch(observations, action_mask)
