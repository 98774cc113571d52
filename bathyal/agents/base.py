"""The interface between an exploration method and the runtime.

Every agent draws an index and acts greedily on Q(s, . ; index). Actors, replay and the learner
depend only on this interface. Shapes: E envs, P stored observations, B batch, A actions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from bathyal.accel.capture import capture_function
from bathyal.config import AgentConfig
from bathyal.envs.task import Task
from bathyal.networks.fast_paths import has_user_code, is_builtin, set_kernels

Arrays = dict[str, np.ndarray]

_ASSUMED_USER_BONUS = 10.0


class ActionContext(NamedTuple):
    """The inputs to action selection for E envs, other than the observations."""

    legal: np.ndarray | None  # [E, A] action mask
    rank: np.ndarray  # [E] each env's rank in [0, 1] among all envs of all actors
    env_steps: int  # total for the run


class NewTransitions(NamedTuple):
    """A chunk's rows on the actor, with the notes and stored fields of both observations."""

    action: np.ndarray  # [B]
    returns: np.ndarray  # [B] in units of scaled reward
    discount: np.ndarray  # [B]
    at_tm1: Arrays
    at_t: Arrays


class Batch(NamedTuple):
    obs_tm1: Tensor  # [B, ...] raw
    action: Tensor  # [B]; a continuous one is fields_tm1["action"]
    returns: Tensor  # [B] in units of scaled reward
    discount: Tensor  # [B] zero on termination, not on truncation
    obs_t: Tensor  # [B, ...] up to n steps later
    weight: Tensor  # [B] importance weight
    fields_tm1: dict[str, Tensor]  # the agent's stored fields, and "legal" if actions are masked
    fields_t: dict[str, Tensor]
    step_count: Tensor | None = None  # [B] float: env steps in the return; None means 1
    first_reward: Tensor | None = None  # [B] of the first of those steps, in scaled reward


class Agent(nn.Module, ABC):
    """Only the state dict is broadcast and saved, so statistics must be stored in buffers.

    `assess` and `loss` of a built-in agent are captured, so they may use only torch operations and
    may not branch on tensor values. A user's class is captured only if its own body sets
    `capturable = True`.
    """

    Settings: ClassVar[type[AgentConfig]]
    continuous: ClassVar[bool] = False  # actions are vectors in [-1, 1]^A, not indices
    redraw_period = 0  # steps between index draws within an episode; 0 disables them
    capturable: ClassVar[bool] = False  # not inherited: see `set_fast_paths`
    reward_scale: Tensor
    _is_capture_enabled = False

    def __init__(self, settings: AgentConfig, task: Task) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("reward_scale", torch.tensor(1.0))

    def calibrate(self, observations: Tensor) -> None:
        """Called once per run, with a random rollout, to set statistics that then stay fixed."""

    def expect(self, cost: float) -> None:
        """Called once before training. `cost` is the mean per-step cost, in scaled reward."""

    # Acting.

    @abstractmethod
    def draw_index(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample indices [count, ...]. A scalar integer index is logged as the episode's head."""

    @abstractmethod
    def assess(self, observation: Tensor, index: Tensor) -> dict[str, Tensor]:
        """Run the networks once and return notes [E, ...], the input of the hooks below."""

    @abstractmethod
    def choose(
        self, notes: Arrays, index: np.ndarray, situation: ActionContext, rng: np.random.Generator
    ) -> np.ndarray:
        """Select zero-based discrete actions [E], or continuous actions [E, A]."""

    def stored_fields(self, notes: Arrays, rng: np.random.Generator) -> Arrays:
        """Extra fields [P, ...] that replay stores with each observation."""
        return {}

    @abstractmethod
    def first_priorities(self, rows: NewTransitions) -> np.ndarray:
        """Initial replay priorities [B]."""

    def summarise(self, rows: NewTransitions) -> Arrays:
        """Small additive statistics of `rows`. The learner's `absorb` gets each exactly once."""
        return {}

    def noted_values(self, notes: Arrays) -> np.ndarray | None:
        """The result of `q_values`, derived from `notes`, or None if they are insufficient.

        `notes` may include a "prior" of the same shape.
        """
        return None

    # Learning.

    def computing_targets(self) -> AbstractContextManager[None]:
        """Disable gradients, and put modules such as Dropout and BatchNorm in evaluation mode."""
        return use_evaluation_mode(self.get_deterministic_modules())

    def get_deterministic_modules(self) -> list[nn.Module]:
        """The modules that must be in evaluation mode when they compute a target."""
        return list(self.modules())

    def absorb(self, statistic: Arrays) -> None:
        """Accumulate `statistic`, the sum of the results of `summarise` since the last call."""

    @abstractmethod
    def loss(self, batch: Batch, target: Self) -> tuple[Tensor, Tensor]:
        """The scalar loss and new priorities [B]. `target` is the target network, or `self`.

        An agent without trainable parameters, such as a table, applies its update here.
        """

    @property
    def max_step_bonus(self) -> float:
        """Upper bound on what `loss` adds to a step's scaled reward, for the divergence check."""
        return 0.0 if is_builtin(type(self).loss) else _ASSUMED_USER_BONUS

    def measure_prior(self, observation: Tensor) -> Tensor:
        """The maximum magnitude of the untrained term of Q, for the divergence check."""
        return torch.zeros_like(self.reward_scale)

    # Inference.

    @abstractmethod
    def q_values(self, observation: Tensor) -> Tensor:
        """[B, posterior samples, A] in units of scaled reward."""

    def preferences(self, observation: Tensor) -> Tensor:
        """[B, A]: the scores that evaluation maximises, or a continuous action."""
        return self.q_values(observation).mean(1)

    def best_actions(self, observation: Tensor, legal: np.ndarray | None) -> np.ndarray:
        """Select actions for evaluation, in the format of `choose`."""
        preferences = self.preferences(observation).numpy()
        return preferences if self.continuous else select_greedy_actions(preferences, legal)

    def set_fast_paths(self, enabled: bool) -> None:
        """Enable capture and custom kernels wherever they cannot bypass user code."""
        has_opted_in = vars(type(self)).get("capturable", False)
        self._is_capture_enabled = enabled and (has_opted_in or not has_user_code(self))
        set_kernels(self, enabled)

    def capture_function[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Capture `function`, which runs this agent on fixed tensors, if capture is safe.

        It is unsafe for images on a CPU, where control flow depends on pixel values.
        """
        device = self.reward_scale.device
        if not self._is_capture_enabled or (self.task.has_images and device.type == "cpu"):
            return function
        return capture_function(function, device)

    def copy_weights(self) -> Arrays:
        return {name: value.numpy(force=True).copy() for name, value in self.state_dict().items()}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, value in self.state_dict().items():
            if value.is_cpu:  # a single copy, which also accepts a read-only array
                value.numpy()[...] = weights[name]
            else:
                value.copy_(torch.tensor(weights[name]))


@contextmanager
def use_evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Disable gradients and each module's training flag, and restore both afterwards."""
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True


def select_greedy_actions(values: np.ndarray, action_mask: np.ndarray | None) -> np.ndarray:
    """The argmax of `values` along the last axis, among actions that `action_mask` allows."""
    return (values if action_mask is None else np.where(action_mask, values, -np.inf)).argmax(-1)
