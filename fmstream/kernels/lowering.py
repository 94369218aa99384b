"""Portable LLVM IR for each primitive in `simd`. Nothing here names an instruction set."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from fmstream.kernels import simd

FLOAT, INT, BYTES = ir.FloatType(), ir.IntType(32), ir.IntType(8).as_pointer()
FUSE = ("contract",)  # Multiply-add in one instruction.


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


class Call:
    """One use of a primitive: its builder, its arguments and their types."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.kinds = signature.args
        self.result = context.get_value_type(signature.return_type)

    def cast(self, index: int, kind: Any) -> Any:
        return self.context.cast(self.builder, self.values[index], self.kinds[index], kind)

    def address(self, pointee: Any = None) -> Any:
        """The address of `arguments[0][arguments[1]]`."""
        address = self.builder.gep(self.values[0], [self.cast(1, types.int64)])
        return self.builder.bitcast(address, pointee.as_pointer()) if pointee else address

    def spread(self, scalar: Any) -> Any:
        lanes = self.result.count
        vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        vector = self.builder.insert_element(vector, scalar, INT(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(INT, lanes)(None))

    def vector(self, index: int) -> Any:
        if isinstance(self.kinds[index], VectorType):
            return self.values[index]
        return self.spread(self.cast(index, types.float32))

    def external(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, values, **options)


def _load(call: Call) -> Any:
    stored = ir.VectorType(call.context.get_value_type(call.kinds[0].dtype), call.result.count)
    vector = call.builder.load(call.address(stored), align=1)
    return vector if stored.element == FLOAT else call.builder.sitofp(vector, call.result)


def _store(call: Call) -> None:
    call.builder.store(call.values[2], call.address(call.values[2].type), align=4)


def _four(call: Call) -> Any:
    vector = call.result(ir.Undefined)
    for index in range(4):
        vector = call.builder.insert_element(vector, call.cast(index, types.float32), INT(index))
    return vector


def _between(call: Call) -> Any:
    lanes = call.result.count
    index = ir.VectorType(INT, lanes)([INT(position) for position in range(lanes)])
    start, stop = (call.spread(call.cast(position, types.int32)) for position in (1, 2))
    inside = call.builder.and_(
        call.builder.icmp_signed(">=", index, start), call.builder.icmp_signed("<", index, stop)
    )
    return call.builder.select(inside, call.values[0], call.result(None))


def _total(call: Call) -> Any:
    name = f"llvm.vector.reduce.fadd.v{call.kinds[0].lanes}f32"
    return call.external(name, FLOAT, FLOAT(-0.0), call.values[0], fastmath=("reassoc",))


def _sqrt(call: Call) -> Any:
    return call.external(f"llvm.sqrt.v{call.result.count}f32", call.result, call.values[0])


def _prefetch(call: Call) -> None:
    address = call.builder.bitcast(call.address(), BYTES)
    call.external("llvm.prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))


def _publish(call: Call) -> None:
    call.builder.store_atomic(call.cast(2, types.int64), call.address(), "release", 8)


def _yield_cpu(call: Call) -> None:
    call.external("sched_yield", INT)


def _arithmetic(instruction: str, call: Call) -> Any:
    return getattr(call.builder, instruction)(call.vector(0), call.vector(1), flags=FUSE)


def _sized(lanes: Any) -> VectorType | None:
    return VectorType(lanes.literal_value) if isinstance(lanes, types.IntegerLiteral) else None


def _either_vector(left: Any, right: Any) -> VectorType | None:
    return next((kind for kind in (left, right) if isinstance(kind, VectorType)), None)


def _define(
    function: Any, typer: Callable[..., Any], generate: Callable[[Call], Any], *forms: Any
) -> None:
    def lower(context: Any, *use: Any) -> Any:
        value = generate(Call(context, *use))
        return context.get_dummy_value() if value is None else value

    type_callable(function)(lambda _: typer)
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *form)(lower)


@functools.cache
def register() -> None:
    register_model(VectorType)(
        lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(FLOAT, kind.lanes))
    )
    _define(simd.load, lambda source, at, lanes: _sized(lanes), _load)
    _define(simd.store, lambda target, at, vector: types.none, _store)
    _define(simd.splat, lambda value, lanes: _sized(lanes), lambda call: call.vector(0))
    _define(simd.four, lambda a, b, c, d: VectorType(4), _four)
    _define(
        simd.lane,
        lambda vector, index: types.float32,
        lambda call: call.builder.extract_element(*call.values),
    )
    _define(simd.between, lambda vector, start, stop: vector, _between)
    _define(simd.total, lambda vector: types.float32, _total)
    _define(simd.sqrt, lambda vector: vector, _sqrt)
    _define(simd.advance, lambda pointer, items: pointer, Call.address)
    _define(
        simd.load_word,
        lambda source, at: types.uint32,
        lambda call: call.builder.load(call.address(INT), align=1),
    )
    _define(
        simd.as_float,
        lambda bits: types.float32,
        lambda call: call.builder.bitcast(call.cast(0, types.uint32), FLOAT),
    )
    _define(
        simd.count_ones,
        lambda bits: types.int64,
        lambda call: call.builder.ctpop(call.cast(0, types.int64)),
    )
    _define(simd.prefetch, lambda source, at: types.none, _prefetch)
    _define(simd.publish, lambda counters, at, value: types.none, _publish)
    _define(
        simd.observe,
        lambda counters, at: types.int64,
        lambda call: call.builder.load_atomic(call.address(), "acquire", 8),
    )
    _define(simd.yield_cpu, lambda: types.none, _yield_cpu)
    operands = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    for instruction, functions in {
        "fadd": (operator.add, operator.iadd),
        "fsub": (operator.sub, operator.isub),
        "fmul": (operator.mul, operator.imul),
        "fdiv": (operator.truediv,),
    }.items():
        for function in functions:
            _define(
                function, _either_vector, functools.partial(_arithmetic, instruction), *operands
            )
