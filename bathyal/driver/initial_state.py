"""The initial state of a run: new networks, or the weights of a warm-start run."""

import numpy as np
import torch

from bathyal.actors.rollouts import collect_random_rollout
from bathyal.agents import make_agent
from bathyal.agents.weights import Weights
from bathyal.config import Config
from bathyal.envs.source import EnvSource
from bathyal.envs.task import Task
from bathyal.errors import log_notice
from bathyal.learner.learner import LearnerState
from bathyal.learner.reward_scale import estimate_reward_scale, invert_unit
from bathyal.networks.trunk import use_float32_default
from bathyal.runs.checkpoints import RunState, read_saved_policy
from bathyal.runs.progress import Progress
from bathyal.settings.warm_start import validate_warm_start
from bathyal.utils.seeding import Stream, seed_torch


def create_initial_state(config: Config, source: EnvSource, task: Task) -> RunState:
    if warm_start_run := config.checkpoint.start_from:
        policy = read_saved_policy(warm_start_run, config.checkpoint.start_weights)
        validate_warm_start(policy, config, task)
        if decay_steps := getattr(config.agent, "epsilon_steps", 0):
            log_notice(
                f"agent.epsilon_steps={decay_steps} restarts epsilon at 1; 0 skips the decay"
            )
        return RunState(Progress(), LearnerState(Weights(0, policy.weights.arrays), {}))
    return RunState(Progress(), _create_calibrated_state(config, source, task))


def _create_calibrated_state(config: Config, source: EnvSource, task: Task) -> LearnerState:
    """Create new networks, and calibrate them once on a short random rollout."""
    settings, training_state = config.agent, dict[str, np.ndarray]()
    agent = make_agent(settings, task, config.seed, config.learner.fast_paths)
    rewards, done = np.empty(0), np.empty(0, bool)
    if settings.calibration_steps:
        observations, rewards, done = collect_random_rollout(
            source, config.seed, settings.calibration_steps
        )
        with torch.no_grad(), use_float32_default(), seed_torch(config.seed, Stream.CALIBRATION):
            agent.calibrate(torch.from_numpy(observations))
    if settings.reward_scaling == "auto":
        is_finite = np.isfinite(rewards)  # the actors report non-finite rewards
        clipped_rewards = rewards[is_finite].clip(-settings.reward_clip, settings.reward_clip)
        unit, cost, training_state = estimate_reward_scale(
            clipped_rewards, done[is_finite], settings.discount
        )
        agent.reward_scale.fill_(invert_unit(unit))
        agent.expect(cost)
    return LearnerState(Weights(0, agent.copy_weights()), training_state)
