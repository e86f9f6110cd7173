"""Fixed-width vectors and other LLVM intrinsics for numba kernels.

LLVM's automatic vectoriser cannot keep a whole tile in registers, nor expand the bits of a word
into lanes. These are LLVM's portable vectors, so one kernel serves AVX-512, AVX2, NEON and the GPU.
Nothing is bounds-checked. Lane counts must be compile-time constants.

Each intrinsic's first parameter is numba's typing context, which callers do not pass. This is the
only module that uses numba's code generation context.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import TypingError, from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

__all__ = [
    "PIXEL_DTYPES",
    "all_lanes_true",
    "allocate_on_stack",
    "broadcast_scalar",
    "concatenate_vectors",
    "convert_lanes",
    "fetch_and_add",
    "get_first_lane",
    "load_rows",
    "load_vector",
    "maximum",
    "minimum",
    "prefetch_byte",
    "reduce_max",
    "reduce_sum",
    "reinterpret_lanes",
    "rotate_lanes",
    "select_lanes",
    "slice_lanes",
    "split_vector",
    "store_vector",
    "unpack_bits",
]

# The dtypes that `load_rows` reads, selected by `dtype_index`. The floats come last.
PIXEL_DTYPES = tuple(map(np.dtype, ("u1", "u2", "u4", "i2", "i4", "i8", "f4", "f8")))

_I32 = ir.IntType(32)


class Vector(types.Type):
    """The numba type of a vector of `lanes` values of the numba type `element`."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.bits = getattr(element, "bitwidth", 1)
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector({element}, {lanes})")

    def to_llvm(self) -> ir.VectorType:
        """Return the equivalent LLVM vector type."""
        real = ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.VectorType(real if self.is_float else ir.IntType(self.bits), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, vector_type.to_llvm())


def _define_intrinsic(infer_type: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(infer_type)


def _get_literal(literal_type: Any) -> int:
    """Return the value of `literal_type`. Raise TypingError unless it is an integer constant."""
    if not isinstance(literal_type, types.IntegerLiteral):
        raise TypingError("lane counts must be constants")
    return literal_type.literal_value


def _shuffle_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """Return a vector of the lanes of `vector` at the indices `lanes`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))


def _emit_address(
    context: Any, builder: Any, signature: Any, args: Any, unit: Any, vector_type: Vector
) -> Any:
    """Return a `vector_type` pointer to element `args[1]`, of type `unit`, in array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    data = builder.bitcast(data, context.get_data_type(unit).as_pointer())
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), vector_type.to_llvm().as_pointer())


def _emit_load(context: Any, builder: Any, signature: Any, args: Any, vector_type: Vector) -> Any:
    """Return the `vector_type` value at index `args[1]` of the array `args[0]`."""
    address = _emit_address(context, builder, signature, args, vector_type.element, vector_type)
    return builder.load(address, align=vector_type.bits // 8, typ=vector_type.to_llvm())


def _emit_conversion(builder: Any, vector: Any, source_type: Vector, target_type: Vector) -> Any:
    """Return `vector` converted from `source_type` to `target_type`, saturating on overflow."""
    if source_type.is_float:
        if not target_type.is_float:
            return target_type.to_llvm()([-1] * target_type.lanes)
        return builder.fptrunc(vector, target_type.to_llvm())
    if target_type.is_float:
        return (builder.sitofp if source_type.element.signed else builder.uitofp)(
            vector, target_type.to_llvm()
        )
    if source_type.bits <= target_type.bits:
        return builder.zext(vector, target_type.to_llvm())
    limit = source_type.to_llvm()([2**target_type.bits - 1] * source_type.lanes)
    fits = builder.icmp_unsigned("<", vector, limit)
    return builder.trunc(builder.select(fits, vector, limit), target_type.to_llvm())


@_define_intrinsic
def load_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return `lanes` elements of the contiguous `array`, starting at the flat `index`."""
    vector_type = Vector(array.dtype, _get_literal(lanes))
    return vector_type(array, index, lanes), lambda c, builder, s, args: _emit_load(
        c, builder, s, args, vector_type
    )


@_define_intrinsic
def load_rows(
    _: Any, array: Any, index: Any, stride: Any, row_count: Any, dtype_index: Any, template: Any
) -> Any:
    """Return a tuple of `row_count` vectors from `array`, converted to the type of `template`.

    The bytes of `array` are read as the pixel dtype number `dtype_index`. Rows start at element
    `index` and are `stride` elements apart. The dtype is selected at run time, so a kernel is
    compiled once for all dtypes.
    """
    rows_type = types.UniTuple(template, _get_literal(row_count))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        slots = [cgutils.alloca_once(builder, template.to_llvm()) for _ in rows_type]
        exit_block = builder.append_basic_block()
        switch = builder.switch(args[4], exit_block)
        for case_index, dtype in enumerate(PIXEL_DTYPES):
            stored_type = Vector(from_dtype(dtype), template.lanes)
            case = builder.append_basic_block()
            switch.add_case(case_index, case)
            builder.position_at_end(case)
            row_index = args[1]
            for slot in slots:
                vector = _emit_load(context, builder, signature, (args[0], row_index), stored_type)
                builder.store(_emit_conversion(builder, vector, stored_type, template), slot)
                row_index = builder.add(row_index, args[2])
            builder.branch(exit_block)
        builder.position_at_end(exit_block)
        return context.make_tuple(builder, rows_type, [builder.load(slot) for slot in slots])

    return rows_type(array, types.intp, types.intp, row_count, types.intp, template), emit


@_define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the bytes of `vector` to `array` at the flat `index`, whatever the array's dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, array.dtype, vector)
        builder.store(args[2], address, align=array.dtype.bitwidth // 8)

    return types.void(array, index, vector), emit


@_define_intrinsic
def prefetch_byte(_: Any, array: Any, index: Any) -> Any:
    """Start loading byte `index` of `array` into the L2 cache. An invalid index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(
            context, builder, signature, args, types.uint8, Vector(types.uint8, 1)
        )
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(2), _I32(1)])

    return types.void(array, index), emit


@_define_intrinsic
def fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    """Atomically add `amount` to the int64 `counter[0]`, and return its previous value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, args[1], "monotonic")

    return types.int64(counter, types.int64), emit


@_define_intrinsic
def allocate_on_stack(_: Any, rows: Any, columns: Any) -> Any:
    """Return an uninitialised float32 array of constant shape `(rows, columns)` on the stack."""
    array_type, height, width = types.float32[:, ::1], rows.literal_value, columns.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = cgutils.alloca_once(builder, context.get_data_type(array_type.dtype), height * width)
        sizes = [context.get_constant(types.intp, n) for n in (height, width, 4 * width, 4)]
        context.populate_array(
            array, data=data, shape=sizes[:2], strides=sizes[2:], itemsize=4, meminfo=None
        )
        return array._getvalue()

    return array_type(rows, columns), emit


@_define_intrinsic
def broadcast_scalar(_: Any, value: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` copies of `value`."""
    vector_type = Vector(types.unliteral(value), _get_literal(lanes))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single = builder.insert_element(vector_type.to_llvm()(ir.Undefined), args[0], _I32(0))
        return _shuffle_lanes(builder, single, [0] * vector_type.lanes)

    return vector_type(vector_type.element, lanes), emit


@_define_intrinsic
def convert_lanes(_: Any, vector: Any, element: Any) -> Any:
    """Return `vector` with each lane converted to `element`: float32 or an unsigned type.

    For an unsigned `element`, integers are read as unsigned. Floats, and integers that do not fit,
    become its maximum.
    """
    vector_type = Vector(element.dtype, vector.lanes)
    return vector_type(vector, element), lambda c, builder, s, a: _emit_conversion(
        builder, a[0], vector, vector_type
    )


@_define_intrinsic
def reinterpret_lanes(_: Any, vector: Any, element: Any) -> Any:
    """Return the bytes of `vector` reinterpreted as lanes of type `element`."""
    vector_type = Vector(element.dtype, vector.lanes * vector.bits // element.dtype.bitwidth)
    return vector_type(vector, element), lambda c, builder, s, a: builder.bitcast(
        a[0], vector_type.to_llvm()
    )


@_define_intrinsic
def unpack_bits(_: Any, vector: Any) -> Any:
    """Return a boolean vector with a lane for each bit of the integer `vector`, lowest first."""
    vector_type = Vector(types.boolean, vector.lanes * vector.bits)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector.lanes == 1 or vector.bits != 16:
            return builder.bitcast(args[0], vector_type.to_llvm())
        # Without AVX-512, LLVM would extract the bits of a whole window one at a time.
        words = builder.zext(args[0], ir.VectorType(_I32, vector.lanes))
        repeated = _shuffle_lanes(
            builder, words, [lane // vector.bits for lane in range(vector_type.lanes)]
        )
        lane_bits = repeated.type([1 << lane % vector.bits for lane in range(vector_type.lanes)])
        return builder.icmp_unsigned("==", builder.and_(repeated, lane_bits), lane_bits)

    return vector_type(vector), emit


@_define_intrinsic
def all_lanes_true(_: Any, mask: Any) -> Any:
    """Return True if all lanes of the boolean vector `mask` are True."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(mask.lanes)
        return builder.icmp_unsigned("==", builder.bitcast(args[0], word), word(-1))

    return types.boolean(mask), emit


@_define_intrinsic
def get_first_lane(_: Any, vector: Any) -> Any:
    """Return lane 0 of `vector`."""
    return vector.element(vector), lambda c, builder, s, a: builder.extract_element(a[0], _I32(0))


@_define_intrinsic
def rotate_lanes(_: Any, vector: Any, distance: Any) -> Any:
    """Return `vector` rotated so that lane i holds the value of lane i + `distance`."""
    lanes = [(i + _get_literal(distance)) % vector.lanes for i in range(vector.lanes)]
    return vector(vector, distance), lambda c, builder, s, args: _shuffle_lanes(
        builder, args[0], lanes
    )


@_define_intrinsic
def slice_lanes(_: Any, vector: Any, start: Any, count: Any) -> Any:
    """Return `count` lanes of `vector`, starting at lane `start`."""
    lanes = [_get_literal(start) + i for i in range(_get_literal(count))]
    vector_type = Vector(vector.element, len(lanes))
    return vector_type(vector, start, count), lambda c, builder, s, args: _shuffle_lanes(
        builder, args[0], lanes
    )


@_define_intrinsic
def concatenate_vectors(_: Any, vectors: Any) -> Any:
    """Return the concatenation of the tuple `vectors`, whose length must be a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = cgutils.unpack_tuple(builder, args[0])
        while len(parts) > 1:
            lane_indices = ir.VectorType(_I32, 2 * parts[0].type.count)(
                [*range(2 * parts[0].type.count)]
            )
            parts = [
                builder.shuffle_vector(*parts[i : i + 2], lane_indices)
                for i in range(0, len(parts), 2)
            ]
        return parts[0]

    return Vector(vectors.dtype.element, vectors.dtype.lanes * len(vectors))(vectors), emit


@_define_intrinsic
def split_vector(_: Any, vector: Any, lanes: Any) -> Any:
    """Return `vector` as a tuple of consecutive vectors of `lanes` lanes each."""
    size = _get_literal(lanes)
    tuple_type = types.UniTuple(Vector(vector.element, size), vector.lanes // size)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = range(0, vector.lanes, size)
        parts = [
            _shuffle_lanes(builder, args[0], [*range(start, start + size)]) for start in starts
        ]
        return context.make_tuple(builder, tuple_type, parts)

    return tuple_type(vector, lanes), emit


@_define_intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return the lanes of `if_true` where `mask` is True, and those of `if_false` elsewhere."""
    return if_true(mask, if_true, if_false), lambda c, builder, s, args: builder.select(*args)


def _define_lanewise(combine: Callable[..., Any], is_comparison: bool = False) -> Any:
    """Return an intrinsic that applies `combine` to two vectors of the same type.

    With `is_comparison`, its result is a boolean vector.
    """

    def infer_type(_: Any, left: Any, right: Any) -> Any:
        if left != right:
            return None
        vector_type = Vector(types.boolean, left.lanes) if is_comparison else left
        return vector_type(left, right), lambda c, builder, s, args: combine(builder, left, *args)

    return intrinsic(infer_type)


def _make_comparison(symbol: str) -> Callable[..., Any]:
    """Return a code generator for the comparison `symbol`, which is False for NaN."""

    def emit(builder: Any, vector_type: Vector, left: Any, right: Any) -> Any:
        if vector_type.is_float:
            return builder.fcmp_ordered(symbol, left, right)
        signed = vector_type.element.signed
        return (builder.icmp_signed if signed else builder.icmp_unsigned)(symbol, left, right)

    return emit


def _make_selection(symbol: str) -> Callable[..., Any]:
    """Return a code generator for the lanewise `a if a <symbol> b else b`."""
    return lambda builder, vector_type, a, b: builder.select(
        _make_comparison(symbol)(builder, vector_type, a, b), a, b
    )


def _make_instruction(name: str) -> Callable[..., Any]:
    """Return a code generator for the LLVM instruction `name`, or its floating-point form."""
    return lambda builder, vector_type, a, b: getattr(builder, "f" * vector_type.is_float + name)(
        a, b
    )


def _define_reduction(combine: Callable[..., Any]) -> Any:
    """Return an intrinsic that reduces a vector's lanes to one value with `combine`.

    The reduction is pairwise, so every processor rounds identically. The lane count must be a power
    of two.
    """

    def infer_type(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, lanes = args[0], vector.lanes
            while lanes := lanes // 2:
                halves = (
                    _shuffle_lanes(builder, value, [*range(start, start + lanes)])
                    for start in (0, lanes)
                )
                value = combine(builder, vector, *halves)
            return builder.extract_element(value, _I32(0))

        return vector.element(vector), emit

    return intrinsic(infer_type)


def _overload_operator(function: Callable[..., Any], operation: Any) -> None:
    """Make the operator `function` call the intrinsic `operation` for vectors."""

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: operation(left, right)) if isinstance(left, Vector) else None

    overload(function, strict=False, jit_options={"forceinline": True})(select_implementation)


maximum, minimum = _define_lanewise(_make_selection(">")), _define_lanewise(_make_selection("<"))
reduce_sum = _define_reduction(_make_instruction("add"))
reduce_max = _define_reduction(_make_selection(">"))

# Integers wrap on overflow. Bitwise operations accept integers and booleans.
for _symbol, _name in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.lshift: "shl",
}.items():
    _overload_operator(_symbol, _define_lanewise(_make_instruction(_name)))
_overload_operator(operator.le, _define_lanewise(_make_comparison("<="), is_comparison=True))
_overload_operator(operator.lt, _define_lanewise(_make_comparison("<"), is_comparison=True))
