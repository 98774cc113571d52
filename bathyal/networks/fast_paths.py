"""Decides where capture or a custom kernel may replace a module's `forward`."""

from typing import Any

from torch import nn


class KernelModule(nn.Module):
    """A module with a kernel that reads its children's weights without calling the children."""

    uses_kernels = True


class UserModule(nn.Module):
    """Marks a wrapper of a user's module, which may itself consist only of torch classes."""


def is_builtin(code: Any) -> bool:
    """Whether Bathyal or torch defines this class or function."""
    return code.__module__.partition(".")[0] in ("bathyal", "torch")


def has_user_code(network: nn.Module) -> bool:
    return any(
        isinstance(module, UserModule)
        or not is_builtin(type(module))
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        for module in network.modules()
    )


def set_kernels(network: nn.Module, enabled: bool) -> None:
    for module in network.modules():
        if isinstance(module, KernelModule):
            module.uses_kernels = enabled and not has_user_code(module)
