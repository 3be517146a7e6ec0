"""Views of contiguous arrays as arrays of vectors. A view checks no bounds and owns no memory."""

import operator
from functools import reduce
from typing import Any

from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from fastar.numerics.jit.compilation import get_target_cpu
from fastar.numerics.jit.internals import cgutils
from fastar.numerics.jit.vector import LANES, WIDE_LANES, VectorType

# The annotation for a value of `ViewType`.
View = Any


class ViewType(types.Type):
    """The Numba type of a view with `ndim` axes, whose elements have the type `item`.

    If `is_strided`, consecutive elements lie a run-time `step` apart.
    """

    def __init__(self, item: Any, ndim: int, is_strided: bool = False) -> None:
        self.item, self.ndim, self.is_strided = item, ndim, is_strided
        super().__init__(f"view({item}, {ndim}, {is_strided})")

    def get_indexed_type(self, index: Any) -> Any:
        """Return the type of `view[index]`: an element, or a view with fewer axes."""
        remaining_ndim = self.ndim - (len(index) if isinstance(index, types.BaseTuple) else 1)
        return ViewType(self.item, remaining_ndim, self.is_strided) if remaining_ndim else self.item


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, view: ViewType) -> None:
        shape = types.UniTuple(types.intp, view.ndim)
        members = [("data", types.CPointer(view.item)), ("shape", shape)]
        super().__init__(manager, view, members + [("step", types.intp)] * view.is_strided)


make_attribute_wrapper(ViewType, "shape", "shape")


def _make_view(
    context: Any, builder: Any, view: ViewType, data: Any, shape: list[Any], step: Any = None
) -> Any:
    struct = cgutils.create_struct_proxy(view)(context, builder)
    struct.data = builder.bitcast(data, struct.data.type)
    struct.shape = cgutils.pack_array(builder, shape)
    if view.is_strided:
        struct.step = step
    return struct._getvalue()


def _get_step(context: Any, builder: Any, view: ViewType, value: Any) -> Any:
    """Return the distance between consecutive elements of the view `value`, in elements."""
    struct = cgutils.create_struct_proxy(view)(context, builder, value=value)
    return struct.step if view.is_strided else cgutils.intp_t(1)


def _get_data_and_shape(
    context: Any, builder: Any, numba_type: Any, value: Any
) -> tuple[Any, list[Any]]:
    struct = cgutils.create_struct_proxy(numba_type)(context, builder, value=value)
    return struct.data, cgutils.unpack_tuple(builder, struct.shape)


def _make_lane_view_intrinsic(width: int) -> Any:
    """Return an intrinsic that views an array's last axis, of length `width`, as one element."""

    def view_last_axis(_: Any, array: Any) -> Any:
        if array.layout != "C":
            return None
        item = VectorType(array.dtype, width) if width > 1 else array.dtype
        view = ViewType(item, array.ndim - 1)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data, shape = _get_data_and_shape(context, builder, array, values[0])
            return _make_view(context, builder, view, data, shape[:-1])

        return view(array), emit

    return intrinsic(view_last_axis)


# These view an array whose last axis has length `LANES` or `WIDE_LANES` as an array of vectors.
view_lanes = _make_lane_view_intrinsic(LANES)
view_wide_lanes = _make_lane_view_intrinsic(WIDE_LANES)
view_single_lane = _make_lane_view_intrinsic(1)  # array[..., 0], for a last axis of length 1


@intrinsic
def view_scalars(_: Any, array: Any) -> Any:
    """Return a view of the elements of `array`, without Numba's costly negative-index handling."""
    view = ViewType(array.dtype, array.ndim)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _make_view(
            context, builder, view, *_get_data_and_shape(context, builder, array, values[0])
        )

    return (view(array), emit) if array.layout == "C" else None


@intrinsic(prefer_literal=True)
def view_chunks(_: Any, array: Any, width: Any) -> Any:
    """Return the flattened `array` as a 1-D view of vectors, whose `width` is a constant."""
    if array.layout != "C" or not isinstance(width, types.IntegerLiteral):
        return None
    view = ViewType(VectorType(array.dtype, width.literal_value), 1)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, shape = _get_data_and_shape(context, builder, array, values[0])
        count = builder.udiv(reduce(builder.mul, shape), cgutils.intp_t(width.literal_value))
        return _make_view(context, builder, view, data, [count])

    return view(array, width), emit


@intrinsic
def view_registers(_: Any, view: Any) -> Any:
    """Return the contiguous 1-D `view` as vectors with as many lanes as a register has doubles.

    Use it in loops with so many accumulators that wider vectors would spill from the registers.
    """
    width = LANES if "+avx512f" in get_target_cpu()[-1] else LANES // 2
    result_type = ViewType(VectorType(view.item.dtype, width), 1)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, (count,) = _get_data_and_shape(context, builder, view, values[0])
        count = builder.mul(count, count.type(view.item.width // width))
        return _make_view(context, builder, result_type, data, [count])

    return (result_type(view), emit) if view == ViewType(view.item, 1) else None


@intrinsic
def slice_view(_: Any, view: Any, start: Any, stop: Any) -> Any:
    """Return `view[start:stop]`, for a contiguous 1-D `view`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = builder.gep(
            _get_data_and_shape(context, builder, view, values[0])[0], [values[1]], inbounds=True
        )
        return _make_view(context, builder, view, data, [builder.sub(values[2], values[1])])

    return (view(view, types.intp, types.intp), emit) if view == ViewType(view.item, 1) else None


@intrinsic
def stride_view(_: Any, view: Any, start: Any, step: Any) -> Any:
    """Return `view[..., start::step]`, for a contiguous `view` whose last axis `step` divides."""
    result_type = ViewType(view.item, view.ndim, is_strided=True)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, (*leading, last_length) = _get_data_and_shape(context, builder, view, values[0])
        shape = [*leading, builder.udiv(last_length, values[2])]
        data = builder.gep(data, [values[1]], inbounds=True)
        return _make_view(context, builder, result_type, data, shape, values[2])

    return None if view.is_strided else (result_type(view, types.intp, types.intp), emit)


def _locate_element(
    context: Any, builder: Any, signature: Any, values: Any
) -> tuple[Any, list[Any]]:
    """Return the address of `view[index]`, and the shape of the remaining axes."""
    view, index = signature.args[:2]
    data, shape = _get_data_and_shape(context, builder, view, values[0])
    indices = [(values[1], index)]
    if isinstance(index, types.BaseTuple):
        indices = list(zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True))
    offset = cgutils.intp_t(0)
    for axis, length in enumerate(shape):
        offset = builder.mul(offset, length)
        if axis < len(indices):
            offset = builder.add(offset, context.cast(builder, *indices[axis], types.intp))
    offset = builder.mul(offset, _get_step(context, builder, view, values[0]))
    return builder.gep(data, [offset], inbounds=True), shape[len(indices) :]


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda view, index: view.get_indexed_type(index) if isinstance(view, ViewType) else None


@lower_builtin(operator.getitem, ViewType, types.Integer)
@lower_builtin(operator.getitem, ViewType, types.BaseTuple)
def _lower_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, shape = _locate_element(context, builder, signature, values)
    if shape:
        step = _get_step(context, builder, signature.args[0], values[0])
        return _make_view(context, builder, signature.return_type, address, shape, step)
    return builder.load(address, align=4)


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda view, index, value: types.none if isinstance(view, ViewType) else None


@lower_builtin(operator.setitem, ViewType, types.Integer, types.Any)
@lower_builtin(operator.setitem, ViewType, types.BaseTuple, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, _ = _locate_element(context, builder, signature, values)
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].item)
    builder.store(value, address, align=4)
    return context.get_dummy_value()


@type_callable(len)
def _type_len(context: Any) -> Any:
    return lambda view: types.intp if isinstance(view, ViewType) else None


@lower_builtin(len, ViewType)
def _lower_len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _get_data_and_shape(context, builder, signature.args[0], values[0])[1][0]


@intrinsic
def gather_column(_: Any, matrix: Any, rows: Any, column: Any) -> Any:
    """Return the vector whose lane i is `matrix[int(rows[i]), column]`, built in registers."""
    if matrix.layout != "C" or not isinstance(rows, VectorType):
        return None
    vector_type = VectorType(matrix.dtype, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, (_, column_count) = _get_data_and_shape(context, builder, matrix, values[0])
        indices = context.cast(builder, values[1], rows, VectorType(types.int32, LANES))
        gathered = context.get_value_type(vector_type)(None)
        for lane in map(cgutils.intp_t, range(LANES)):
            row = builder.zext(builder.extract_element(indices, lane), cgutils.intp_t)
            address = builder.gep(data, [builder.add(builder.mul(row, column_count), values[2])])
            gathered = builder.insert_element(gathered, builder.load(address), lane)
        return gathered

    return vector_type(matrix, rows, types.intp), emit
