"""Torsos that all heads share."""

import copy
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from bathyal.envs.task import Task
from bathyal.errors import InputError, suggest_choice
from bathyal.networks.conv.space_to_depth import convolve_blocks
from bathyal.networks.conv.sparse import convolve_changes
from bathyal.networks.fast_paths import KernelModule, UserModule
from bathyal.networks.inputs import Input, Pixels, convert_to_floats, get_input_shape
from bathyal.utils.user_code import is_import_path, resolve_user_code

# (channels, kernel, stride) of each convolution, then the units of the dense layer.
CONVOLUTIONAL_TORSOS = {
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),  # Mnih et al., 2015
    "small": ([(16, 8, 4), (32, 4, 2), (32, 3, 1)], 256),  # a third of the FLOPs
    "tiny": ([(8, 6, 6), (8, 2, 2)], 32),  # enough for a prior
}

# With biases of zero, an input of zeros leaves every ReLU without a gradient.
FIRST_BIAS = 0.01


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)  # a view, where nn.Flatten would copy


class _TransposedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return super().forward(x)
        return torch.addmm(self.bias[:, None], self.weight, x.T).T  # parallelises better in MKL


class Torso(nn.Sequential):
    """The only module that may use bf16, which is too coarse for differences of action values."""

    bf16 = False

    def forward(self, x: Input) -> Tensor:
        return self._run_layers(convert_to_floats(x), self)

    def _run_layers(self, x: Tensor, layers: Iterable[Callable[[Tensor], Tensor]]) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            for layer in layers:
                x = layer(x)
        return x.float()


class _ConvolutionalTorso(Torso, KernelModule):
    """Dispatches uint8 images to the fastest of several equivalent convolution routines."""

    def forward(self, x: Input) -> Tensor:
        if self.uses_kernels and isinstance(x, Pixels):
            layers = list(self)
            convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
            if x.raw.is_cuda:
                dtype = torch.bfloat16 if self.bf16 else torch.float32
                return self._run_layers(convolve_blocks(x, convolutions[0], dtype), layers[1:])
            if (features := convolve_changes(x, convolutions, self.bf16)) is not None:
                return self._run_layers(features, layers[-2:])
        return super().forward(x)


class _UserTorso(Torso, UserModule):
    def forward(self, x: Input) -> Tensor:
        # User code may call `view`, which fails on a channels-last tensor.
        return self._run_layers(convert_to_floats(x).contiguous(), self)


class _JoinedTorso(nn.Module):
    """A CNN for each image of a joined observation, then a dense layer over all features."""

    others: Tensor

    def __init__(self, name: str, task: Task) -> None:
        super().__init__()
        self._spans, unit_count = task.image_spans, CONVOLUTIONAL_TORSOS[name][1]
        self.images = nn.ModuleList(
            _make_convolutional_torso(name, shape) for _, shape in self._spans
        )
        is_other = torch.ones(math.prod(task.shape), dtype=torch.bool)
        for span, _ in self._spans:
            is_other[span] = False
        self.register_buffer("others", is_other.nonzero()[:, 0], persistent=False)
        self.join = nn.Linear(len(self._spans) * unit_count + len(self.others), unit_count)

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.images, self._spans, strict=True)
        image_features = [torso(x[:, span].unflatten(1, shape)) for torso, (span, shape) in pairs]
        return self.join(torch.cat([*image_features, x[:, self.others]], 1)).relu()


def make_torso(name: str, task: Task) -> tuple[nn.Module, int]:
    """Return the built-in or user-defined torso `name`, and its output feature count."""
    if name not in CONVOLUTIONAL_TORSOS:
        return _import_torso(name, get_input_shape(task))
    if not task.has_images:
        raise InputError(f"agent.torso={name} needs image observations; use mlp")
    torso = (
        _JoinedTorso(name, task)
        if task.is_joined
        else _make_convolutional_torso(name, get_input_shape(task))
    )
    return torso, CONVOLUTIONAL_TORSOS[name][1]


def _make_convolutional_torso(name: str, shape: tuple[int, ...]) -> nn.Module:
    convolutions, unit_count = CONVOLUTIONAL_TORSOS[name]
    channels, height, width = shape
    layers: list[nn.Module] = []
    for out_channels, kernel_size, stride in convolutions:
        layers += [nn.Conv2d(channels, out_channels, kernel_size, stride), nn.ReLU(inplace=True)]
        channels = out_channels
        height, width = (height - kernel_size) // stride + 1, (width - kernel_size) // stride + 1
    layers += [
        _FlattenChannelsLast(),
        _TransposedLinear(channels * height * width, unit_count),
        nn.ReLU(True),
    ]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            assert layer.bias is not None
            nn.init.constant_(layer.bias, FIRST_BIAS)
    return _ConvolutionalTorso(*layers).to(memory_format=torch.channels_last)


def _import_torso(path: str, shape: tuple[int, ...]) -> tuple[Torso, int]:
    if not is_import_path(path):
        choices = suggest_choice(path, ["mlp", *CONVOLUTIONAL_TORSOS])
        raise InputError(f"agent.torso={path} is neither built in nor an import path; {choices}")
    factory = resolve_user_code("torso", path)
    try:
        # Copy a module instance, so that the learner, its target and the actors do not share it.
        torso = copy.deepcopy(factory).float() if isinstance(factory, nn.Module) else factory(shape)
        with torch.no_grad():
            _, feature_count = torso(torch.zeros(2, *shape)).shape
    except Exception as error:
        raise InputError(
            f"agent.torso={path} must take the input shape {shape} and return a module that "
            f"outputs [batch, features]: {type(error).__name__}: {error}"
        ) from error
    return _UserTorso(torso), feature_count
