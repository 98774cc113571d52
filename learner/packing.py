"""Packs a batch into one contiguous byte buffer, so that a transfer is a single copy."""

import math
from itertools import accumulate

import numpy as np
import torch

from bathyal.agents.base import Batch
from bathyal.envs.task import Task
from bathyal.replay.rows import Rows, decode_into, is_interleaved

_ALIGNMENT = 256  # bytes, for CUDA's vectorised loads
_FIELD_PREFIX = "field."
_SCALAR_DTYPES = {
    "action": "i8",
    "returns": "f4",
    "discount": "f4",
    "weight": "f4",
    "step_count": "f4",
    "first_reward": "f4",
}


class Packing:
    def __init__(self, task: Task, batch_size: int, field_dtype: np.dtype) -> None:
        self._task = task
        self._batch_size = batch_size
        self._field_names = field_dtype.names or ()
        self._columns = {  # name -> dtype, shape
            "observations": (np.dtype(task.dtype), (2, batch_size, math.prod(task.shape))),
            **{name: (np.dtype(dtype), (batch_size,)) for name, dtype in _SCALAR_DTYPES.items()},
            **{
                _FIELD_PREFIX + name: (
                    field_dtype[name].base,
                    (2, batch_size, *field_dtype[name].shape),
                )
                for name in self._field_names
            },
        }
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in self._columns.values()]
        *starts, self.nbytes = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._spans = [
            slice(start, start + size) for start, size in zip(starts, sizes, strict=True)
        ]

    def pack(self, rows: Rows, weight: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` [batches, nbytes]. Rows go round-robin, so each batch spans all shards."""
        batch_count, columns = len(out), self._get_column_views(out)
        for i, observations in enumerate(columns.pop("observations")):
            decode_into(
                observations, rows.select_rows(slice(i, None, batch_count)), self._task.frame_shape
            )
        values = rows._asdict() | {"weight": weight}
        values |= {_FIELD_PREFIX + name: rows.fields[name] for name in self._field_names}
        for name, column in columns.items():
            batched = (
                values[name]
                .reshape(self._batch_size, batch_count, *values[name].shape[1:])
                .swapaxes(0, 1)
            )
            column[:] = batched.swapaxes(1, 2) if name.startswith(_FIELD_PREFIX) else batched

    def unpack(self, data: torch.Tensor) -> Batch:
        """Return views of `data` [nbytes], on its device."""
        task = self._task
        columns = {
            name: data[span].view(getattr(torch, dtype.name)).view(shape)
            for (name, (dtype, shape)), span in zip(self._columns.items(), self._spans, strict=True)
        }
        observations = columns["observations"]
        if is_interleaved(task.stack, np.dtype(task.dtype)):
            observations = observations.view(2, -1, *task.frame_shape, task.stack).movedim(-1, 2)
        obs_tm1, obs_t = observations.view(2, self._batch_size, *task.shape)
        fields_tm1, fields_t = (
            {name: columns[_FIELD_PREFIX + name][side] for name in self._field_names}
            for side in range(2)
        )
        scalars = {name: columns[name] for name in _SCALAR_DTYPES}
        return Batch(
            obs_tm1=obs_tm1, obs_t=obs_t, fields_tm1=fields_tm1, fields_t=fields_t, **scalars
        )

    def _get_column_views(self, data: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: data[:, span].view(dtype).reshape(len(data), *shape)
            for (name, (dtype, shape)), span in zip(self._columns.items(), self._spans, strict=True)
        }
