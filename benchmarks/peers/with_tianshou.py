"""Tianshou, on EnvPool's emulators as it recommends."""

from typing import Any

import envpool
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env.atari.atari_network import DQNet
from tianshou.env.atari.atari_wrapper import frame_stack_buffer_options
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

from benchmarks.clock import ThroughputMeter
from benchmarks.work import DqnWorkload


def measure_dqn_rate(fields: list[Any]) -> float:
    workload = DqnWorkload(*fields)
    envs = envpool.make_gymnasium(f"{workload.game}-v5", num_envs=workload.envs, reward_clip=True)
    network = DQNet(4, 84, 84, int(envs.action_space.n)).to(memory_format=torch.channels_last)
    policy = DiscreteQLearningPolicy(
        model=network, action_space=envs.action_space, eps_training=workload.epsilon
    )
    algorithm = DQN(
        policy=policy,
        optim=TorchOptimizerFactory(torch.optim.Adam, lr=workload.learning_rate, fused=True),
        target_update_freq=workload.target_period,
        is_double=False,
        huber_loss_delta=1.0,
    )
    buffer = VectorReplayBuffer(workload.capacity, workload.envs, **frame_stack_buffer_options(4))
    collector = Collector(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    meter, steps, samples = ThroughputMeter(workload.seconds, workload.samples_per_insert), 0, 0
    with policy_within_training_step(policy):
        collector.collect(n_step=workload.warmup)
        while meter.record_progress(steps, samples):
            requested_steps = max(workload.envs, workload.batch_size // workload.samples_per_insert)
            steps += collector.collect(n_step=requested_steps).n_collected_steps
            with torch_train_mode(algorithm):
                while samples < steps * workload.samples_per_insert:
                    algorithm.update(buffer, workload.batch_size)
                    samples += workload.batch_size
    return meter.compute_steps_per_second()
