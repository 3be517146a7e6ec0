"""Aligned arrays, per-thread copies of scratch arrays, and copying without allocation."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike, NDArray

from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.internals import cgutils
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.views import view_chunks

CACHE_LINE_BYTES = 64
# Prefetchers run ahead within a page, so threads that write to the same one slow each other down.
PAGE_BYTES = 4096

ShapeAndDtype = tuple[tuple[int, ...], DTypeLike]


class PerThread(NamedTuple):
    """A named tuple of scratch arrays for each thread. `get_thread_copy` selects one."""

    first: Any  # the named tuple of thread 0
    thread_count: int
    stride: int  # in bytes, from one thread's arrays to the next thread's


class _TupleAddressType(types.Type):
    """The Numba type of a pointer to a named tuple of `tuple_type`."""

    def __init__(self, tuple_type: Any) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"address({tuple_type})")


@register_model(_TupleAddressType)
class _TupleAddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, address_type: _TupleAddressType) -> None:
        super().__init__(
            manager, address_type, manager.lookup(address_type.tuple_type).get_argument_type()
        )


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return zeros of `shape` and `dtype` that start on a cache line. NumPy aligns to 16 bytes."""
    buffer = np.zeros(_compute_padded_bytes(shape, dtype) + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def allocate_per_thread(thread_count: int, tuple_class: Any, **arrays: ShapeAndDtype) -> PerThread:
    """Return a `tuple_class` of zeroed, aligned `arrays` for each of `thread_count` threads."""
    *offsets, end = accumulate(
        (_compute_padded_bytes(*array) for array in arrays.values()), initial=0
    )
    memory, stride = _allocate_thread_memory(thread_count, end)
    first = {
        name: np.ndarray(shape, dtype, memory, offset)
        for (name, (shape, dtype)), offset in zip(arrays.items(), offsets, strict=True)
    }
    return PerThread(tuple_class(**first), thread_count, stride)


def copy_per_thread(thread_count: int, nested_tuple: Any) -> PerThread:
    """Return `thread_count` deep copies of `nested_tuple`, a tree of named tuples.

    Arrays that share memory do so in each copy too, and keep their offset within a cache line.
    """
    bases: dict[int, tuple[NDArray[Any], int]] = {}
    end = 0
    for base in map(_get_base_array, _iterate_arrays(nested_tuple)):
        if id(base) not in bases:
            start = end + base.ctypes.data % CACHE_LINE_BYTES
            bases[id(base)], end = (
                (base, start),
                round_up(start + base.nbytes, CACHE_LINE_BYTES),
            )
    memory, stride = _allocate_thread_memory(thread_count, end)
    for base, start in bases.values():
        rows = memory.reshape(thread_count, stride)[:, start : start + base.nbytes]
        rows[...] = base.ravel("K").view(np.uint8)

    def relocate(member: Any) -> Any:
        if isinstance(member, np.ndarray):
            base, start = bases[id(_get_base_array(member))]
            offset = start + member.ctypes.data - base.ctypes.data
            return np.ndarray(member.shape, member.dtype, memory, offset, member.strides)
        return member._make(map(relocate, member)) if hasattr(member, "_make") else member

    return PerThread(relocate(nested_tuple), thread_count, stride)


def _allocate_thread_memory(thread_count: int, byte_count: int) -> tuple[NDArray[np.uint8], int]:
    """Return a buffer with `byte_count` bytes per thread, padded by a page, and its stride."""
    stride = round_up(byte_count + PAGE_BYTES, PAGE_BYTES)
    return allocate_aligned((thread_count * stride + PAGE_BYTES,), np.uint8)[PAGE_BYTES:], stride


def _iterate_arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray):
        yield value
    for member in value if hasattr(value, "_make") else ():
        yield from _iterate_arrays(member)


def _get_base_array(array: NDArray[Any]) -> NDArray[Any]:
    return _get_base_array(array.base) if isinstance(array.base, np.ndarray) else array


@intrinsic
def get_thread_copy(_: Any, scratch: Any, thread: Any) -> Any:
    """Return the named tuple of thread number `thread` from the `PerThread` `scratch`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, _, stride = cgutils.unpack_tuple(builder, values[0])
        offset = builder.mul(stride, values[1])
        if isinstance(scratch[0], _TupleAddressType):
            return _emit_shifted_copy(context, builder, scratch[0].tuple_type, first, offset)
        arrays = []
        for array_type, value in zip(scratch[0], cgutils.unpack_tuple(builder, first), strict=True):
            array = context.make_array(array_type)(context, builder, value)
            array.data = cgutils.pointer_add(builder, array.data, offset)
            arrays.append(array._getvalue())
        return context.make_tuple(builder, scratch[0], arrays)

    return scratch[0](scratch, thread), emit


def _emit_shifted_copy(
    context: Any, builder: Any, tuple_type: Any, source: Any, offset: Any
) -> Any:
    """Return the address of a stack copy of `source`, with its arrays shifted by `offset` bytes."""
    target = cgutils.alloca_once(builder, source.type.pointee)
    cgutils.raw_memcpy(
        builder, target, source, cgutils.intp_t(1), cgutils.sizeof(builder, source.type)
    )

    def shift_arrays(numba_type: Any, address: Any) -> None:
        if isinstance(numba_type, types.Array):
            array = context.make_array(numba_type)(context, builder, ref=address)
            array.data = cgutils.pointer_add(builder, array.data, offset)
        for i, member_type in enumerate(
            numba_type if isinstance(numba_type, types.BaseNamedTuple) else ()
        ):
            shift_arrays(member_type, cgutils.gep_inbounds(builder, address, 0, i))

    shift_arrays(tuple_type, target)
    return target


@intrinsic
def get_tuple_address(_: Any, nested_tuple: Any) -> Any:
    """Return the address of `nested_tuple`, which must be large enough to be passed by address.

    If it is the `first` of a `PerThread`, `get_thread_copy` returns an address too. LLVM takes
    minutes to compile a field-by-field copy of a tuple with a hundred arrays.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.data_model_manager[nested_tuple].as_argument(builder, values[0])

    return _TupleAddressType(nested_tuple)(nested_tuple), emit


@intrinsic
def dereference_tuple(_: Any, address: Any) -> Any:
    """Return the tuple at `address`, from `get_tuple_address`. Pass it directly to a routine."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.data_model_manager[address.tuple_type].from_argument(builder, values[0])

    return address.tuple_type(address), emit


@inline
def copy_vectors(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copy `source` to `target`. Both are contiguous, with a size that is a multiple of `LANES`."""
    for i in range(source.size // LANES):
        view_chunks(target, LANES)[i] = view_chunks(source, LANES)[i]


@inline
def round_up(count: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that is at least `count`."""
    return -(-count // unit) * unit


def _compute_padded_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return round_up(math.prod(shape) * np.dtype(dtype).itemsize, CACHE_LINE_BYTES)


@routine
def copy_array(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copy the elements of `source` to the first `source.size` of `target`, in row-major order."""
    for i in range(source.size):
        target.flat[i] = source.flat[i]
