"""A trained policy, for use outside training. Needs no Ray and no GPU."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import ArrayLike

from bathyal.agents import make_agent
from bathyal.agents.rules import select_actions, validate_rule
from bathyal.config import Rule, WeightsChoice, parse_rule
from bathyal.envs.masks import combine_masks
from bathyal.envs.normalization import bypass_normalization
from bathyal.errors import InputError, log_notice
from bathyal.policies.episode import MASK_REQUIRED, Episode
from bathyal.runs.checkpoints import read_saved_policy
from bathyal.runs.formats import SavedPolicy
from bathyal.storage.store import Location, validate_output_suffix, write_output
from bathyal.utils.trust import trust_stored_code
from bathyal.utils.user_code import (
    CODE_ARGUMENTS,
    add_registered_code,
    is_import_path,
    register_user_code,
    replace_stored_code,
)

_MAX_BATCH_ROWS, _MAX_BATCH_BYTES = 4096, 8 << 20


class Policy:
    """Methods take one observation of the env's space, or a batch.

    A batch has one more leading axis, as from a vector env, or is a list of observations.
    """

    def __init__(self, saved: SavedPolicy, rule: Rule | str = "mean") -> None:
        self.task = saved.task
        self.learner_steps = saved.weights.version
        self.weights = saved.choice  # "best" or "last"; None from a weights file
        self.rule = parse_rule(rule)
        self.agent = make_agent(saved.settings, saved.task).requires_grad_(False)
        self.agent.load_weights(saved.weights.arrays)
        validate_rule(self.agent, self.rule)

    def __repr__(self) -> str:
        return f"<Policy with {self.describe_weights()}>"

    def describe_weights(self) -> str:
        description = {"best": "the best evaluated", "last": "the last", None: "the file's"}[
            self.weights
        ]
        return f"{description} weights (update {self.learner_steps:,})"

    def start_episode(self, env: gymnasium.Env | None = None) -> Episode:
        """Return the state for one episode, which stacks frames and repeats actions as in training.

        If `env` is given, before its reset, its normalising wrappers are bypassed as in training.
        """
        if env is not None and self.task.bypasses_normalization:
            bypass_normalization(env)
        return Episode(self.task, self._select_actions)

    def q_values(self, observation: Any) -> np.ndarray:
        """Return [posterior samples, actions], with the prior, in units of (clipped) reward."""
        batch, is_single = self._encode_observations(observation)
        batch = self._copy_validated(batch)
        values = np.concatenate(
            [self.compute_encoded_values(batch[rows]) for rows in _split_rows(batch)]
        )
        return values[0] if is_single else values

    def act(self, observation: Any, action_mask: ArrayLike | None = None) -> Any:
        """Return an action of the env's space, or for a batch an array of them."""
        batch, is_single = self._encode_observations(observation)
        actions = self._select_actions(
            batch, self._read_masks(observation, action_mask, len(batch))
        )
        if not is_single:
            return actions
        return actions[0] if self.task.continuous else int(actions[0])

    def export(self, file: Location) -> dict[str, str]:
        """Write one ONNX file. Returns the type and shape of each of its inputs and outputs."""
        from bathyal.policies.export import export_onnx  # lazily: the import takes seconds

        validate_output_suffix(file, "onnx")
        data, signature = export_onnx(self.agent, self.rule, self.learner_steps, self.weights)
        write_output(file, data)
        return signature

    @torch.inference_mode()
    def compute_encoded_values(self, encoded: np.ndarray) -> np.ndarray:
        """As `q_values`, for a batch of encoded observations."""
        return (self.agent.q_values(torch.from_numpy(encoded)) / self.agent.reward_scale).numpy()

    def _select_actions(self, encoded: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        batch = self._copy_validated(encoded)
        action_blocks = [
            select_actions(
                self.agent, batch[rows], None if masks is None else masks[rows], self.rule
            )
            for rows in _split_rows(batch)
        ]
        return self.task.convert_to_env_actions(np.concatenate(action_blocks))

    def _read_masks(self, observation: Any, provided: ArrayLike | None, count: int) -> Any:
        """Return [count, A] or None, combining the argument with the observation's mask."""
        task, masks = self.task, [] if provided is None else [provided]
        if task.takes_mask and not masks:
            raise InputError(MASK_REQUIRED)
        if part := task.mask_part:
            observations = observation if self._is_observation_list(observation) else [observation]
            stacks = np.reshape(
                [part.find_value(item) for item in observations], (count, -1, task.actions)
            )
            masks.append(stacks[:, -1])
        try:
            return combine_masks(masks, task.actions, (count,)) if masks else None
        except ValueError as error:
            raise InputError(str(error)) from error

    def _encode_observations(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Return an encoded batch, and whether the input was a single observation."""
        task, part = self.task, self.task.layout[0]
        try:
            if self._is_observation_list(observation):
                return np.stack(list(map(task.encode_observation, observation))), False
            first = part.find_value(observation)
            is_single = first.ndim <= len(part.shape) and first.size <= math.prod(part.shape)
            if not first.size:
                raise ValueError("the observation is empty")
            array = task.encode_observation(observation, () if is_single else first.shape[:1])
        except (TypeError, ValueError) as error:
            is_stacked = task.frame_stack > 1 or task.stack > 1
            hint = "; for single frames, use policy.start_episode()" * is_stacked
            raise InputError(
                f"expected an observation of the env's space, or a batch of them: {error}{hint}"
            ) from error
        return array[None] if is_single else array, is_single

    def _is_observation_list(self, observation: Any) -> bool:
        """Whether this is a list of Dict or Tuple observations."""
        is_list = self.task.layout[0].path and isinstance(observation, list) and observation
        return bool(is_list) and all(
            isinstance(observations, dict | tuple) for observations in observation
        )

    def _copy_validated(self, encoded: np.ndarray) -> np.ndarray:
        batch = np.array(encoded, self.task.dtype, order="C")
        if problem := self.task.find_observation_error(batch):
            raise InputError(f"the observation is {problem}")
        return batch


def _split_rows(batch: np.ndarray) -> list[slice]:
    """Return row slices that bound the memory of a forward pass."""
    size = min(_MAX_BATCH_ROWS, _MAX_BATCH_BYTES // batch[:1].nbytes + 1)
    return [slice(start, start + size) for start in range(0, len(batch), size)]


def load(
    path: Location,
    *,
    policy: Rule | str = "mean",
    weights: WeightsChoice | None = None,
    trust: bool = False,
    agent: Any = None,
    torso: Any = None,
    prior: Any = None,
) -> Policy:
    """Load a run's "best" evaluated or "last" `weights`, or one weights file.

    The default is the best weights if the run evaluated up to its end. `policy` selects actions by
    the heads' "mean", by their "vote", or by the head of that index. `trust` allows importing code
    that the run names and that you have not trained with. `agent`, `torso` and `prior` supply
    objects that `train` received and that this process cannot import.
    """
    if agent is not None:
        register_user_code("name", agent)
    provided = {"torso": torso, "prior_function": prior}
    provided = {setting: code for setting, code in provided.items() if code is not None}
    with trust_stored_code(trust), replace_stored_code(provided):
        saved = read_saved_policy(path, weights)
    for setting, code in provided.items():
        stored = getattr(saved.settings, setting, None) or ""
        if not is_import_path(stored):
            raise InputError(f"this run was trained with no {CODE_ARGUMENTS[setting]} of your own")
        add_registered_code({(setting, stored): code})
    if saved.task.bypasses_normalization:
        log_notice(
            "This policy takes raw observations, as training bypassed the env's normalising "
            "wrappers. Remove them, or call policy.start_episode(env) before the env's reset"
        )
    return Policy(saved, policy)
