"""Capture on a CPU: records the operations of one call, each bound to its tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from bathyal.accel.capture.lowering import lower_operation

Step = Callable[[], object]

# A tape retains every intermediate tensor. Above this size, eager execution is cheaper.
_MAX_BYTES = 32 << 20
# Keyword arguments that the preallocated output tensor already determines.
_OUTPUT_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}

_active_steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)


def call_kernel(kernel: Callable[..., object], *arguments: Any) -> None:
    """Call `kernel` on arrays that view tensors. A tape records the call as a single step."""
    if (steps := _active_steps.get()) is None:
        kernel(*arguments)
        return
    steps.append(partial(kernel, *arguments))
    with _disable_current_modes(), _record_steps_into(None):
        kernel(*arguments)


@contextmanager
def _record_steps_into(steps: list[Step] | None) -> Iterator[None]:
    token = _active_steps.set(steps)
    try:
        yield
    finally:
        _active_steps.reset(token)


class Tape[Result]:
    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._has_attempted_capture = False
        self._steps: list[Step] = []

    def __call__(self) -> Result:
        if self._steps:
            with np.errstate(all="ignore"):
                for step in self._steps:
                    step()
            return self._result
        if self._has_attempted_capture:
            return self._function()
        recorder, self._has_attempted_capture = _Recorder(), True
        with _record_steps_into(recorder.steps), recorder:
            self._result: Result = self._function()
        self._steps = recorder.steps if recorder.nbytes <= _MAX_BYTES else []
        return self._result


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.nbytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch's compiler, which takes over a second

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            raise RuntimeError(f"{op} has a data-dependent output, so it cannot be captured")
        if self.nbytes > _MAX_BYTES or torch.Tag.inplace_view in op.tags:
            return result
        # Detached aliases keep their shapes and are not tracked by autograd.
        args, kwargs, out = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        outputs, is_mutating = tree_leaves(out), op._schema.is_mutable
        if not is_mutating:
            # An allocation or a view needs no step.
            if "empty" in op.name() or _get_storage_pointers(out) & _get_storage_pointers(args):
                return result
            self.nbytes += sum(tensor.nbytes for tensor in outputs)
        has_only_output_options = kwargs.keys() <= _OUTPUT_OPTIONS
        if has_only_output_options and (
            steps := lower_operation(op.overloadpacket.__name__, args, outputs)
        ):
            self.steps += steps
        elif is_mutating:
            self.steps.append(partial(op.op, *args, **kwargs))
        else:
            self.steps.append(_make_output_step(out, op, args, kwargs))
        return result


def _get_storage_pointers(tree: Any) -> set[int]:
    return {
        leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)
    }


def _make_output_step(out: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Step:
    if (variant := _find_out_variant(op)) is None:
        return lambda: torch._foreach_copy_(tree_leaves(out), tree_leaves(op(*args, **kwargs)))
    arguments = variant._schema.arguments
    output_names = [a.name for a in arguments if a.is_out]
    variant_kwargs = {a.name: kwargs[a.name] for a in arguments if a.name in kwargs}
    outputs = zip(output_names, out if len(output_names) > 1 else [out], strict=True)
    return partial(variant.op, *args, **variant_kwargs, **dict(outputs))


@cache
def _find_out_variant(op: Any) -> Any:
    """Return the `out=` overload of `op`, or None if there is none."""

    def list_inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [
            (a.name, str(a.type)) for a in arguments if not (a.is_out or a.name in _OUTPUT_OPTIONS)
        ]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    out_overloads = (
        overload for overload in overloads if any(a.is_out for a in overload._schema.arguments)
    )
    return next(
        (overload for overload in out_overloads if list_inputs(overload) == list_inputs(op)), None
    )
