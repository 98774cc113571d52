"""Selects the device and the precision of the networks."""

import math
from itertools import pairwise

import torch
from torch import nn

from bathyal.config import Config
from bathyal.envs.task import Task
from bathyal.errors import InputError
from bathyal.networks.cuda import find_cuda_problem
from bathyal.networks.torsos import Torso
from bathyal.utils.user_code import is_import_path

_MIN_GPU_WEIGHT_COUNT = 250_000


def select_device(setting: str, key: str = "learner.device") -> torch.device:
    if setting == "auto":
        return torch.device("cpu" if find_cuda_problem() else "cuda")
    device = torch.device(setting)
    if device.type == "cuda" and (problem := find_cuda_problem(device.index or 0)):
        raise InputError(f"{key} is {setting}, but {problem}")
    return device


def narrow_learner_device(config: Config, task: Task) -> Config:
    """Replace `learner.device=auto` by `cpu` if the networks are too small for a GPU."""
    if config.learner.device != "auto" or not _has_small_networks(config, task):
        return config
    learner = config.learner.model_copy(update={"device": "cpu"})
    return config.model_copy(update={"learner": learner})


def _has_small_networks(config: Config, task: Task) -> bool:
    """A user-defined agent or torso has an unknown size, so it never counts as small."""
    settings = config.agent
    torso = getattr(settings, "torso", "mlp")
    if torso == "table":
        return True
    if task.has_images or torso != "mlp" or is_import_path(settings.name):
        return False
    widths = (math.prod(task.shape), *getattr(settings, "hidden", ()), task.actions)
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
    return weight_count * getattr(settings, "heads", 1) < _MIN_GPU_WEIGHT_COUNT


def select_actor_device(config: Config, task: Task) -> torch.device:
    """With `actors.device=auto`, an actor uses the learner's device only for batches of images."""
    actors = config.actors
    if actors.device != "auto":
        return select_device(actors.device, "actors.device")
    uses_learner_device = task.kind == "pixels" and (actors.threads > 1 or not actors.count)
    return select_device(config.learner.device if uses_learner_device else "cpu")


def set_precision(agent: nn.Module, setting: str, device: torch.device) -> None:
    """Frozen torsos stay in fp32, so that a prior has the same values in every process."""
    bf16 = uses_bf16(setting, device)
    for module in agent.modules():
        if isinstance(module, Torso):
            module.bf16 = bf16 and any(weight.requires_grad for weight in module.parameters())


def uses_bf16(setting: str, device: torch.device) -> bool:
    return setting == "bf16" or (setting == "auto" and _has_native_bf16(device))


def _has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
