"""Stable-Baselines3."""

from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.clock import ThroughputMeter
from benchmarks.work import DqnWorkload

gymnasium.register_envs(ale_py)


def measure_dqn_rate(fields: list[Any]) -> float:
    workload = DqnWorkload(*fields)
    if workload.game:
        envs = VecFrameStack(make_atari_env(f"{workload.game}NoFrameskip-v4", workload.envs), 4)
    else:
        envs = make_vec_env("CartPole-v1", workload.envs)
        torch.set_num_threads(1)  # faster, on so small a network
    samples_per_step = workload.envs * workload.samples_per_insert
    model = DQN(
        "CnnPolicy" if workload.game else "MlpPolicy",
        envs,
        learning_rate=workload.learning_rate,
        buffer_size=workload.capacity,
        learning_starts=workload.warmup,
        batch_size=workload.batch_size,
        train_freq=max(1, workload.batch_size // samples_per_step),
        gradient_steps=max(1, samples_per_step // workload.batch_size),
        target_update_interval=workload.target_period
        * workload.batch_size
        // workload.samples_per_insert,
        exploration_initial_eps=workload.epsilon,
        exploration_final_eps=workload.epsilon,
        policy_kwargs={"optimizer_kwargs": {"fused": True}},
    )
    model.policy.to(memory_format=torch.channels_last)
    meter = ThroughputMeter(workload.seconds, workload.samples_per_insert)

    def should_continue(*_: object) -> bool:
        return meter.record_progress(model.num_timesteps, model._n_updates * workload.batch_size)

    model.learn(10**9, callback=should_continue)
    return meter.compute_steps_per_second()
