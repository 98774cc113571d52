"""Records a function's tensor operations and replays them without running its Python code.

On small networks, module and autograd overhead exceeds the arithmetic; on a GPU, kernel launch
overhead does. A captured function must read its inputs from the same tensors at every call, and
must not branch on their values. Each call may overwrite the result of the previous call.
"""

from collections.abc import Callable

import torch

from bathyal.accel.capture.graph import Graph
from bathyal.accel.capture.tape import Tape


def capture_function[Result](
    function: Callable[[], Result], device: torch.device
) -> Callable[[], Result]:
    return Graph(function, device) if device.type == "cuda" else Tape(function)
