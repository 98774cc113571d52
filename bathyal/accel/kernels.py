"""Shared support for numba kernels: compile options, raw addresses and SIMD vectors.

A vector is 32 bytes or 16 floats, which LLVM maps to the processor's registers.
There are no bounds checks: an array must hold a whole vector at each index that is accessed.
"""

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import njit, types
from numba.core import caching, cgutils
from numba.extending import intrinsic, models, register_model


class _TemporaryCacheLocator(caching.UserWideCacheLocator):
    """Fallback cache for a read-only package and HOME, where importing would otherwise fail."""

    def __init__(self, function: Callable[..., Any], source_file: str) -> None:
        super().__init__(function, source_file)
        subpath = self.get_suitable_cache_subpath(source_file)
        self._cache_path = str(_make_temporary_cache_directory() / subpath)


@cache
def _make_temporary_cache_directory() -> Path:
    """Numba executes cached code, so the directory must not be writable by other users."""
    directory = Path(tempfile.gettempdir(), f"bathyal-numba-{os.getuid()}")
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        directory = Path(tempfile.mkdtemp(prefix="bathyal-numba-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


caching.CacheImpl._locator_classes.append(_TemporaryCacheLocator)

# Without reference counts, passing or slicing an array is free, but a kernel cannot allocate.
kernel = njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
inlined = njit(inline="always", error_model="numpy", _nrt=False)

_workqueue_lock = threading.Lock()


def parallel(function: Callable[..., Any]) -> Any:
    """Compile a kernel with `prange` loops. Only Python may call it, from any number of threads."""
    compiled = njit(function, cache=True, nogil=True, error_model="numpy", parallel=True)

    @wraps(function)
    def call_compiled(*arguments: Any) -> Any:
        if _is_threading_layer_reentrant():
            return compiled(*arguments)
        with _workqueue_lock:
            return compiled(*arguments)

    return call_compiled


@cache
def _is_threading_layer_reentrant() -> bool:
    """Without OpenMP or TBB numba uses `workqueue`, which aborts on concurrent calls."""
    numba.get_num_threads()  # selects the layer
    return numba.threading_layer() != "workqueue"


BYTE_LANES, FLOAT_LANES = 32, 16
CACHE_LINE = 64

_LANES = {types.uint8: BYTE_LANES, types.float32: FLOAT_LANES}
_I8, _I32, _BYTE_POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(8).as_pointer()


class _Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, _LANES[vector.element]))


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to the vector at (array, index), the first two of `arguments`."""
    array = signature.args[0]
    data = context.make_array(array)(context, builder, arguments[0]).data
    vector = context.get_value_type(_Vector(array.dtype))
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())


def _splat_scalar(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_I32, lanes)(None))


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments), align=1)

    return _Vector(array.dtype)(array, types.intp), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _get_vector_pointer(context, builder, signature, arguments), align=1
        )

    return types.void(array, types.intp, _Vector(array.dtype)), generate_code


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, total: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        factors = _splat_scalar(builder, arguments[0], FLOAT_LANES)
        product = builder.fmul(factors, arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return total(types.float32, vector, total), generate_code


@intrinsic
def xor(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda _context, builder, _signature, arguments: builder.xor(*arguments)


@intrinsic
def splice_vectors(_: Any, count: Any, head: Any, tail: Any) -> Any:
    """The first `count` bytes of `head`, then the rest of `tail`. `count` is 0 to 127."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        lanes = ir.VectorType(_I8, BYTE_LANES)(list(range(BYTE_LANES)))
        is_head = builder.icmp_signed("<", lanes, _splat_scalar(builder, arguments[0], BYTE_LANES))
        return builder.select(is_head, *arguments[1:])

    return head(types.int8, head, tail), generate_code


@intrinsic
def find_differing_bytes(_: Any, a: Any, b: Any) -> Any:
    """Bit i is set where byte i differs."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.icmp_unsigned("!=", *arguments), _I32)
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), generate_code


@intrinsic
def find_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit, or 64 if `bits` is 0."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def get_record_at(_: Any, address: Any, dtype: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return dtype.dtype(types.intp, dtype), generate_code


@intrinsic
def copy_memory(_: Any, source: Any, target: Any, size: Any) -> Any:
    """Copy `size` bytes from address `source` to address `target`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, target = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate_code


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(
            function, [builder.inttoptr(arguments[0], _BYTE_POINTER), *map(_I32, (0, 3, 1))]
        )

    return types.void(types.intp), generate_code


@inlined
def get_address(array: Any, index: int = 0) -> int:
    return types.intp(array.ctypes.data) + index * array.itemsize
