"""Exploration statistics that an actor reports. They do not affect training."""

from typing import NamedTuple

import numpy as np
import torch

from bathyal.actors.recorder import RolloutFragment
from bathyal.actors.reward_detector import RewardDetector
from bathyal.agents.base import Agent, select_greedy_actions
from bathyal.envs.batch import EnvBatch, StepResult
from bathyal.envs.visit_stats import VisitStats
from bathyal.networks.inputs import Inputs

STATE_BITS = 22  # width of a state's hash; Discrete observations are not hashed

_LEVELS_PER_UNIT = 4  # a unit is a random rollout's max distance from its centre
_BLOCK_GRID = (11, 8)  # grid that an image is pooled to, as in Go-Explore (Ecoffet et al., 2021)
_MAX_METRIC_ROWS, _METRIC_PERIOD_ROWS = 32, 256


class ExplorationStats(NamedTuple):
    states: np.ndarray  # a state id for each observation
    visit_stats: VisitStats
    head_metrics: dict[str, float]  # see `compute_head_metrics`; empty for most small chunks
    first_reward_step: int | None  # env steps of the budget used at this actor's first reward
    is_shaped: bool


class ExplorationMonitor:
    def __init__(self, agent: Agent, envs: EnvBatch) -> None:
        self._agent = agent
        self._envs = envs
        self._inputs = getattr(agent, "inputs", None) or Inputs(envs.task)
        self._hash_multipliers: np.ndarray | None = None
        self._rows_until_metrics = 0
        self._reward_detector = RewardDetector()
        self._has_found_reward = False
        self._first_reward_step: int | None = None

    def record_step(self, result: StepResult, step: int) -> None:
        if not self._has_found_reward and self._reward_detector.detect_reward(result):
            self._has_found_reward, self._first_reward_step = True, step

    def take_stats(self, fragment: RolloutFragment | None) -> ExplorationStats:
        first_reward_step, self._first_reward_step = self._first_reward_step, None
        states = self._compute_state_ids(fragment.frames) if fragment else np.empty(0, np.int64)
        head_metrics = self._sample_head_metrics(fragment) if fragment else {}
        return ExplorationStats(
            states,
            self._envs.take_visit_stats(),
            head_metrics,
            first_reward_step,
            self._reward_detector.is_shaped,
        )

    def _sample_head_metrics(self, fragment: RolloutFragment) -> dict[str, float]:
        self._rows_until_metrics -= len(fragment.steps)
        if self._rows_until_metrics > 0:
            return {}
        self._rows_until_metrics, rows = (
            _METRIC_PERIOD_ROWS,
            fragment.steps["return_length"].nonzero()[0],
        )
        rows = rows[:: len(rows) // _MAX_METRIC_ROWS + 1]
        notes = {name: values[rows] for name, values in (fragment.notes | fragment.fields).items()}
        values = self._agent.noted_values(notes)
        if values is None or values.shape[1] < 2:
            return {}
        return compute_head_metrics(values, notes.get("prior"), notes.get("legal"))

    def _compute_state_ids(self, frames: np.ndarray) -> np.ndarray:
        task, family = self._envs.task, self._envs.traits.family
        if task.kind == "index":
            return frames - task.state_start
        features, scale = (
            frames.reshape(len(frames), -1),
            self._inputs.scale.numpy(force=True).ravel(),
        )
        if family == "images":
            start = task.image_spans[0][0].start if task.is_joined else 0
            features = _compute_block_means(task.extract_first_images(frames)) * scale[start]
        elif family == "physics":
            features = features * scale
        # Adding 0 turns -0.0 into 0.0, so that both have the same hash.
        levels = np.floor(features * np.float32(_LEVELS_PER_UNIT)) + np.float32(0)
        if self._hash_multipliers is None:  # a multiply-shift hash, the same in every actor
            self._hash_multipliers = np.random.PCG64(0).random_raw(levels.shape[1])
        return (levels.view(np.uint32) @ self._hash_multipliers >> 64 - STATE_BITS).astype(np.int64)


def compute_head_metrics(
    values: np.ndarray,  # [B, K, A]
    prior: np.ndarray | None,  # [B, K, A], included in `values`
    action_mask: np.ndarray | None,  # [B, A]
) -> dict[str, float]:
    head_count, action_count = values.shape[1:]
    greedy_actions = select_greedy_actions(
        values, None if action_mask is None else action_mask[:, None]
    )
    votes = (greedy_actions[..., None] == np.arange(action_count)).sum(1)
    deviations = values - values.mean(1, keepdims=True, dtype=float)
    metrics = {
        "disagreement": 1 - (votes * (votes - 1)).sum(1).mean() / (head_count * (head_count - 1)),
        "value_spread": np.sqrt((deviations * deviations).mean(1)).mean(),
    }
    if prior is not None and (prior := prior - prior.mean(1, keepdims=True, dtype=float)).any():
        # Divide by the larger sum of squares, so that spread from other causes lowers the ratio.
        normaliser = np.maximum((deviations * deviations).sum(1), (prior * prior).sum(1)).clip(
            min=1e-30
        )
        metrics["prior_share"] = max(0, ((deviations * prior).sum(1) / normaliser).mean())
    return {name: float(value) for name, value in metrics.items()}


def _compute_block_means(images: np.ndarray) -> np.ndarray:
    """[P, C, H, W] -> [P, blocks], from every second row and column."""
    grey = torch.from_numpy(images[..., ::2, ::2]).float().mean(1)
    return torch.nn.functional.adaptive_avg_pool2d(grey, _BLOCK_GRID).flatten(1).numpy()
