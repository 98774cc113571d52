"""Adam over named parameters."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.optim.adam import adam

from bathyal.accel.capture.tape import call_kernel
from bathyal.accel.kernels import kernel, parallel
from bathyal.accel.threads import share_torch_threads

_BETA1, _BETA2 = 0.9, 0.999
_BLOCK_SIZE = 256
_PARALLEL_THRESHOLD = 100_000  # threads are used for a tensor with more weights than this
_MIN_MOMENT = np.float32(1e-32)  # smaller moments become 0: denormals are slow on some CPUs


class Adam:
    """Avoids `torch.optim.Adam`, which imports the compiler (over 1 s) and wraps every step."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        learning_rate: float,
        epsilon: float,
        fast_paths: bool = True,
    ) -> None:
        self._fast_paths = fast_paths
        self._parameters = parameters
        self._learning_rate = learning_rate
        self._epsilon = epsilon
        # zeros_like keeps each parameter's memory layout, which the kernels rely on.
        self._state = {
            name: (
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
                parameter.new_zeros((), dtype=torch.float32),
            )
            for name, parameter in parameters.items()
        }

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the state tensors without copying, to save them or to load values into them."""
        return {
            f"adam.{key}/{name}": tensor
            for name, state in self._state.items()
            for key, tensor in zip(("exp_avg", "exp_avg_sq", "step"), state, strict=True)
        }

    @torch.no_grad()
    def step(self) -> None:
        """Apply the parameters' gradients, and clear them."""
        active_tensors = [
            (parameter, parameter.grad, *self._state[name])
            for name, parameter in self._parameters.items()
            if parameter.grad is not None
        ]
        if active_tensors and (not self._fast_paths or active_tensors[0][0].is_cuda):
            self._step_with_torch(*map(list, zip(*active_tensors, strict=True)))
        else:
            for tensors in active_tensors:
                self._step_on_cpu(*(tensor.numpy(force=True).ravel("K") for tensor in tensors))
        for parameter, *_ in active_tensors:
            parameter.grad = None

    def _step_with_torch(self, *tensor_lists: list[Tensor]) -> None:
        parameters, gradients, means, squares, steps = tensor_lists
        update: Callable[..., None]
        if self._fast_paths:
            torch._foreach_add_(steps, 1)
            update = torch._fused_adam_
        else:
            update = partial(adam, foreach=False)
        update(
            *(parameters, gradients, means, squares, [], steps),
            lr=self._learning_rate,
            beta1=_BETA1,
            beta2=_BETA2,
            weight_decay=0.0,
            eps=self._epsilon,
            amsgrad=False,
            maximize=False,
        )

    def _step_on_cpu(self, *arrays: np.ndarray) -> None:
        is_parallel = arrays[0].size > _PARALLEL_THRESHOLD and torch.get_num_threads() > 1
        if is_parallel:
            share_torch_threads()
        call_kernel(
            _step_in_parallel if is_parallel else _step_serially,
            *arrays,
            self._learning_rate,
            self._epsilon,
        )


@kernel
def _step_serially(
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    steps: np.ndarray,
    learning_rate: float,
    epsilon: float,
) -> None:
    steps[0] += 1
    _update_weights(weights, gradients, means, squares, steps[0], learning_rate, epsilon)


@parallel
def _step_in_parallel(
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    steps: np.ndarray,
    learning_rate: float,
    epsilon: float,
) -> None:
    steps[0] += 1
    span_size = 64 * _BLOCK_SIZE
    for i in prange(-(-len(weights) // span_size)):
        span = slice(i * span_size, (i + 1) * span_size)
        _update_weights(
            weights[span],
            gradients[span],
            means[span],
            squares[span],
            steps[0],
            learning_rate,
            epsilon,
        )


@kernel
def _update_weights(
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    step: float,
    learning_rate: float,
    epsilon: float,
) -> None:
    """Skips blocks that have never had a gradient, such as the rows of unseen states."""
    f32, correction = np.float32, np.sqrt(1 - _BETA2 ** np.float64(step))
    step_size, scaled_epsilon = (
        f32(learning_rate * correction / (1 - _BETA1 ** np.float64(step))),
        f32(epsilon * correction),
    )
    for start in range(0, len(weights), _BLOCK_SIZE):
        span = slice(start, start + _BLOCK_SIZE)
        w, g, m, v = weights[span], gradients[span], means[span], squares[span]
        is_active = v[0] != 0
        if not is_active:
            for i in range(len(w)):
                is_active |= (g[i] != 0) | (v[i] != 0)
        if is_active:
            for i in range(len(w)):
                mean = f32(_BETA1) * m[i] + f32(1 - _BETA1) * g[i]
                square = f32(_BETA2) * v[i] + f32(1 - _BETA2) * g[i] * g[i]
                m[i] = f32(0) if abs(mean) < _MIN_MOMENT else mean
                v[i] = f32(0) if square < _MIN_MOMENT else square
                w[i] -= step_size * mean / (np.sqrt(square) + scaled_epsilon)
