"""A user-defined prior function, which is added to the random priors."""

import numpy as np
import torch
from torch import Tensor, nn

from bathyal.accel.capture.tape import call_kernel
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.utils.user_code import resolve_user_code

_PROBE_COUNT = 8


class UserPrior(nn.Module):
    """Observations [B, ...] -> values [B, A], in units of the env's reward.

    The network learns a residual of exactly this function. Its outputs (`answers`) on a few
    observations (`probes`) are therefore saved, to detect a changed function when weights load.
    """

    probes: Tensor
    answers: Tensor

    def __init__(self, task: Task, name: str) -> None:
        super().__init__()
        self._task = task
        self._name = name
        self._is_verified = False
        function = resolve_user_code("prior_function", name)
        # `deepcopy` does not copy a lambda, so copies of this module share `function`.
        self._function = lambda observation: function(observation)
        self.register_buffer(
            "probes", torch.from_numpy(np.zeros((_PROBE_COUNT, *task.shape), task.dtype))
        )
        # Element 0 is 1 after calibration.
        self.register_buffer("answers", torch.zeros(1 + _PROBE_COUNT * task.actions))

    def forward(self, observations: Tensor) -> Tensor:
        values = torch.empty(len(observations), self._task.actions, dtype=torch.float32)
        call_kernel(self._fill_values, observations.numpy(force=True), values.numpy())
        return values.to(observations.device)

    def calibrate(self, observations: Tensor) -> None:
        self.probes.copy_(
            observations[torch.linspace(0, len(observations) - 1, _PROBE_COUNT).long()]
        )
        self.answers.copy_(torch.cat([torch.ones(1), self(self.probes).flatten()]))

    def verify_probes(self) -> None:
        if self._is_verified or not self.answers[0]:
            return
        expected = self.answers[1:]
        if (self(self.probes).flatten() - expected).abs().max() > 1e-3 * expected.abs().max():
            raise InputError(
                f"agent.prior_function={self._name} does not return the values that this run was "
                "trained on. A prior must be one fixed function: to change it, start a new run"
            )
        self._is_verified = True

    def _fill_values(self, observations: np.ndarray, values: np.ndarray) -> None:
        action_count = self._task.actions
        for observation, row in zip(observations, values, strict=True):
            try:
                result = np.asarray(
                    self._function(self._task.decode_observation(observation)), float
                )
                if result.shape[-1:] != (action_count,) or not np.isfinite(result).all():
                    raise ValueError(f"the function returned {result}")
            except Exception as error:
                raise InputError(
                    f"agent.prior_function={self._name} must take one observation and return a "
                    f"finite value for each of {action_count} actions: "
                    f"{type(error).__name__}: {error}"
                ) from error
            row[:] = result.reshape(-1, action_count).mean(0)
