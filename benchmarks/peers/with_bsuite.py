"""bsuite's JAX `boot_dqn`, with its own default settings."""

import numpy as np
from bsuite.baselines.jax import boot_dqn
from bsuite.environments.deep_sea import DeepSea

from benchmarks.work import DEEP_SEA_SIZE

_MAX_EPISODES = 2000


def solve_deep_sea(seed: int) -> int | None:
    """The first episode at which over 10% of all episodes have reached the treasure."""
    np.random.seed(seed)  # noqa: NPY002 - the agent draws its heads from the global generator
    env = DeepSea(DEEP_SEA_SIZE, mapping_seed=seed, seed=seed)
    agent = boot_dqn.default_agent(env.observation_spec(), env.action_spec(), seed)
    success_count = 0
    for episode in range(1, _MAX_EPISODES + 1):
        step = env.reset()
        while not step.last():
            previous_step, action = step, agent.select_action(step)
            step = env.step(action)
            agent.update(previous_step, action, step)
        success_count += step.reward > 0.5
        if success_count > episode / 10:
            return episode
    return None
