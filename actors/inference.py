"""An agent's forward pass, with NumPy inputs and outputs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bathyal.agents.base import Agent, Arrays


class Inference:
    """On a CPU, a batch of `env_count` is captured; the next such call overwrites its notes."""

    def __init__(self, agent: Agent, device: torch.device, env_count: int) -> None:
        self._agent = agent
        self._device = device
        self._env_count = env_count
        self._captured: tuple[list[Tensor], Callable[[], dict[str, Tensor]]] | None = None

    @torch.no_grad()
    def __call__(self, observation: np.ndarray, index: np.ndarray) -> Arrays:
        inputs = [torch.from_numpy(observation), torch.from_numpy(index)]
        if len(index) < self._env_count or self._device.type != "cpu":
            notes = self._agent.assess(*(tensor.to(self._device) for tensor in inputs))
        else:
            if self._captured is None:
                static_inputs = [torch.empty_like(tensor) for tensor in inputs]
                self._captured = (
                    static_inputs,
                    self._agent.capture_function(partial(self._agent.assess, *static_inputs)),
                )
            static_inputs, assess = self._captured
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            notes = assess()
        return {name: values.cpu().numpy() for name, values in notes.items()}
