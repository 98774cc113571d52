"""RLlib, sampling and learning in one process, which is its fastest on few cores."""

from functools import partial
from typing import Any
from unittest.mock import patch

import gymnasium
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune import register_env

from bathyal.distributed.cluster import open_private_ray
from benchmarks.clock import ThroughputMeter
from benchmarks.work import DqnWorkload


def measure_dqn_rate(fields: list[Any]) -> float:
    workload = DqnWorkload(*fields)
    # RLlib would start Ray with its defaults, which listen on every interface.
    with open_private_ray(), patch("torch.optim.Adam", partial(torch.optim.Adam, fused=True)):
        register_env("game", lambda _: _make_env(workload))
        algorithm = _build_config(workload).build_algo()
        learner = algorithm.learner_group._learner
        learner.module.foreach_module(
            lambda _, module: module.to(memory_format=torch.channels_last)
        )
        meter = ThroughputMeter(workload.seconds, workload.samples_per_insert)
        replay = algorithm.local_replay_buffer
        while meter.record_progress(replay.get_added_timesteps(), replay.get_sampled_timesteps()):
            algorithm.train()
    return meter.compute_steps_per_second()


def _make_env(workload: DqnWorkload) -> gymnasium.Env:
    env = gymnasium.make(f"ale_py:ALE/{workload.game}-v5", frameskip=1)
    return wrap_atari_for_new_api_stack(env, dim=84, framestack=4)


def _build_config(workload: DqnWorkload) -> DQNConfig:
    nature_config = DefaultModelConfig(
        conv_filters=[[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]],
        head_fcnet_hiddens=[512],
    )
    steps_per_update = workload.batch_size // workload.samples_per_insert
    fragment_length = max(1, steps_per_update // workload.envs)
    return (
        DQNConfig()
        .environment("game", clip_rewards=True)
        .env_runners(num_envs_per_env_runner=workload.envs, rollout_fragment_length=fragment_length)
        .rl_module(model_config=nature_config)
        .reporting(min_sample_timesteps_per_iteration=128, min_time_s_per_iteration=0)
        .training(
            lr=workload.learning_rate,
            train_batch_size_per_learner=workload.batch_size,
            training_intensity=workload.samples_per_insert,
            num_steps_sampled_before_learning_starts=workload.warmup,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": workload.capacity},
            target_network_update_freq=workload.target_period * steps_per_update,
            epsilon=workload.epsilon,
            double_q=False,
            dueling=False,
            grad_clip=None,
        )
    )
