"""Portable LLVM IR for each primitive in `simd`. Nothing here names an instruction set."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from fmstream.kernels.runtime import checked_pointers, simd
from fmstream.kernels.runtime.checked_pointers import ADDRESS, CheckedPointer

FLOAT, INT, BYTES = ir.FloatType(), ir.IntType(32), ir.IntType(8).as_pointer()
FUSE = ("contract",)  # Multiply-add in one instruction.
PART = 16  # Lanes.

Parts = list[Any]


class VectorType(types.Type):
    """An array of LLVM vectors. LLVM would take one long vector of an odd length apart."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")

    @property
    def stored_as(self) -> ir.ArrayType:
        return ir.ArrayType(ir.VectorType(FLOAT, min(self.lanes, PART)), -(-self.lanes // PART))


class Call:
    """One use of a primitive: its builder, its arguments and their types."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.kinds = signature.args
        self.result = context.get_value_type(signature.return_type)

    def cast(self, index: int, kind: Any) -> Any:
        return self.context.cast(self.builder, self.values[index], self.kinds[index], kind)

    @property
    def is_checked(self) -> bool:
        return isinstance(self.kinds[0], CheckedPointer)

    def unchecked_address(self, part: int = 0) -> Any:
        """The address of `arguments[0][arguments[1]]`, or of a later part of a vector there."""
        base = self.values[0]
        if self.is_checked:
            base = self.builder.extract_value(base, ADDRESS)
        at = self.builder.add(self.cast(1, types.int64), ir.IntType(64)(part * PART))
        return self.builder.gep(base, [at])

    def address(self, pointee: Any = None, part: int = 0, waits: bool = False) -> Any:
        """That address, to read or write a `pointee` there. All accesses come through here."""
        address = self.unchecked_address(part)
        pointee = pointee or self.context.get_data_type(self.kinds[0].dtype)
        if self.is_checked:
            size = ir.IntType(64)(self.context.get_abi_sizeof(pointee))
            checked_pointers.check(self.builder, self.values[0], address, size, waits)
        return self.builder.bitcast(address, pointee.as_pointer())

    def spread(self, scalar: Any) -> Any:
        lanes = self.result.element.count
        vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
        vector = self.builder.insert_element(vector, scalar, INT(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(INT, lanes)(None))

    def parts(self, index: int) -> Parts:
        """An argument as a vector. A number fills all the lanes of the result."""
        if isinstance(self.kinds[index], VectorType):
            return list(cgutils.unpack_tuple(self.builder, self.values[index]))
        return [self.spread(self.cast(index, types.float32))] * self.result.count

    def summed(self, index: int) -> Any:
        return functools.reduce(functools.partial(self.builder.fadd, flags=FUSE), self.parts(index))

    def external(self, name: str, result: Any, *values: Any, **options: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, values, **options)


def _load(call: Call) -> Parts:
    floats = call.result.element
    stored = ir.VectorType(call.context.get_value_type(call.kinds[0].dtype), floats.count)
    parts = [call.builder.load(call.address(stored, n), align=1) for n in range(call.result.count)]
    return parts if stored == floats else [call.builder.sitofp(part, floats) for part in parts]


def _store(call: Call) -> None:
    for number, part in enumerate(call.parts(2)):
        call.builder.store(part, call.address(part.type, number), align=4)


def _four(call: Call) -> Parts:
    vector = call.result.element(ir.Undefined)
    for index in range(4):
        vector = call.builder.insert_element(vector, call.cast(index, types.float32), INT(index))
    return [vector]


def _pick(call: Call, lanes: Iterable[int], vector: Any, other: Any = None) -> Any:
    """These lanes of two vectors laid end to end. The second is zeros unless it is given."""
    sources = [INT(lane) for lane in lanes]
    mask = ir.VectorType(INT, len(sources))(sources)
    return call.builder.shuffle_vector(vector, other or vector.type(None), mask)


def _repeat_four(call: Call) -> Parts:
    return [_pick(call, (lane % 4 for lane in range(PART)), *call.parts(0))]


def _fill_fours(call: Call) -> Parts:
    index = call.kinds[1].literal_value
    return [_pick(call, (lane // 4 * 4 + index for lane in range(PART)), *call.parts(0))]


def _join(call: Call) -> Parts:
    halves = (_pick(call, range(8), *call.parts(at), *call.parts(at + 1)) for at in (0, 2))
    return [_pick(call, range(PART), *halves)]


def _quarters(call: Call) -> Parts:
    lanes, index = call.result.element.count, call.kinds[4].literal_value
    run, half = lanes // 4, lanes // 2
    # Two rows share their first step, which LLVM then takes once.
    halves = [index // 2 * half + lane + side for side in (0, lanes) for lane in range(half)]
    pairs = (_pick(call, halves, *call.parts(at), *call.parts(at + 1)) for at in (0, 2))
    runs = (part * half + index % 2 * run + lane for part in range(4) for lane in range(run))
    return [_pick(call, runs, *pairs)]


def _totals(call: Call) -> Parts:
    add = call.builder.fadd

    def widened(vector: Any) -> Any:
        return _pick(call, (min(lane, vector.type.count) for lane in range(PART)), vector)

    def halved(one: Any, other: Any, run: int) -> Any:
        """Both vectors in one, with each run of lanes added to the run after it."""
        firsts = [lane for lane in range(2 * PART) if lane // run % 2 == 0]
        seconds = [lane + run for lane in firsts]
        return add(_pick(call, firsts, one, other), _pick(call, seconds, one, other))

    a, b, c, d = (widened(call.summed(index)) for index in range(4))
    sums = halved(halved(a, b, 8), halved(c, d, 8), 4)
    for distance in (2, 1):
        sums = add(sums, _pick(call, (lane ^ distance for lane in range(PART)), sums))
    return [sums]


def _between(call: Call) -> Parts:
    builder, lanes = call.builder, call.result.element.count
    start, stop = (call.cast(position, types.int32) for position in (1, 2))
    first, length = call.spread(start), call.spread(builder.sub(stop, start))
    kept = []
    for number, part in enumerate(call.parts(0)):
        index = ir.VectorType(INT, lanes)([INT(number * PART + lane) for lane in range(lanes)])
        inside = builder.icmp_unsigned("<", builder.sub(index, first), length)
        kept.append(builder.select(inside, part, part.type(None)))
    return kept


def _total(call: Call) -> Any:
    summed = call.summed(0)
    name = f"llvm.vector.reduce.fadd.v{summed.type.count}f32"
    return call.external(name, FLOAT, FLOAT(-0.0), summed, fastmath=("reassoc",))


def _sqrt(call: Call) -> Parts:
    return [call.external(f"llvm.sqrt.v{p.type.count}f32", p.type, p) for p in call.parts(0)]


def _maximum(call: Call) -> Parts:
    builder, pairs = call.builder, zip(call.parts(0), call.parts(1), strict=True)
    return [builder.select(builder.fcmp_ordered(">", b, a), b, a) for a, b in pairs]


def _either(call: Call) -> Any:
    values = (call.cast(index, types.int64) for index in (1, 2))
    chosen = call.builder.select(call.cast(0, types.boolean), *values)
    chosen.set_metadata("unpredictable", call.builder.module.add_metadata([]))
    return chosen


def _store_word(call: Call) -> None:
    call.builder.store(call.cast(2, types.uint32), call.address(INT), align=1)


def _read_at(call: Call) -> Any:
    size, address = call.cast(2, types.int64), call.unchecked_address()
    if call.is_checked:
        checked_pointers.check(call.builder, call.values[0], address, size, waits=False)
    descriptor, offset = call.cast(3, types.int32), call.cast(4, types.int64)
    target = call.builder.bitcast(address, BYTES)
    return call.external("pread", size.type, descriptor, target, size, offset)


def _advance(call: Call) -> Any:
    """A pointer may lie outside its array, so long as nothing there is read or written."""
    if call.is_checked:
        return call.builder.insert_value(call.values[0], call.unchecked_address(), ADDRESS)
    return call.unchecked_address()


def _get_item(*use: Any) -> Any:
    call = Call(*use)
    return call.context.unpack_value(call.builder, call.kinds[0].dtype, call.address())


def _set_item(*use: Any) -> None:
    call = Call(*use)
    item = call.kinds[0].dtype
    call.context.pack_value(call.builder, item, call.cast(2, item), call.address())


def _prefetch(call: Call, writes: bool = False) -> None:
    address = call.builder.bitcast(call.unchecked_address(), BYTES)
    call.external("llvm.prefetch.p0", ir.VoidType(), address, INT(int(writes)), INT(3), INT(1))


def _publish(call: Call) -> None:
    call.builder.store_atomic(call.cast(2, types.int64), call.address(), "release", 8)


def _yield_cpu(call: Call) -> None:
    call.external("sched_yield", INT)


def _arithmetic(instruction: str, call: Call) -> Parts:
    operation = functools.partial(getattr(call.builder, instruction), flags=FUSE)
    return list(map(operation, call.parts(0), call.parts(1)))


def _sized(lanes: Any) -> VectorType | None:
    return VectorType(lanes.literal_value) if isinstance(lanes, types.IntegerLiteral) else None


def _either_vector(left: Any, right: Any) -> VectorType | None:
    return next((kind for kind in (left, right) if isinstance(kind, VectorType)), None)


def _define(
    function: Any, typer: Callable[..., Any], generate: Callable[[Call], Any], *forms: Any
) -> None:
    def lower(context: Any, builder: Any, *use: Any) -> Any:
        value = generate(Call(context, builder, *use))
        if isinstance(value, list):
            return cgutils.pack_array(builder, value)
        return context.get_dummy_value() if value is None else value

    type_callable(function)(lambda _: typer)
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *form)(lower)


@functools.cache
def register() -> None:
    register_model(VectorType)(
        lambda manager, kind: models.PrimitiveModel(manager, kind, kind.stored_as)
    )
    lower_builtin(operator.getitem, CheckedPointer, types.Integer)(_get_item)
    lower_builtin(operator.setitem, CheckedPointer, types.Integer, types.Any)(_set_item)
    _define(simd.load, lambda source, at, lanes: _sized(lanes), _load)
    _define(simd.store, lambda target, at, vector: types.none, _store)
    _define(simd.splat, lambda value, lanes: _sized(lanes), lambda call: call.parts(0))
    _define(simd.four, lambda a, b, c, d: VectorType(4), _four)
    _define(
        simd.lane,
        lambda vector, index: types.float32,
        lambda call: call.builder.extract_element(*call.parts(0), call.values[1]),
    )
    _define(simd.repeat_four, lambda vector: VectorType(PART), _repeat_four)
    _define(simd.fill_fours, lambda vector, index: _sized(index) and vector, _fill_fours)
    _define(simd.join, lambda a, b, c, d: VectorType(16), _join)
    _define(simd.quarters, lambda a, b, c, d, index: _sized(index) and a, _quarters)
    _define(simd.totals, lambda a, b, c, d: VectorType(16), _totals)
    _define(simd.between, lambda vector, start, stop: vector, _between)
    _define(simd.total, lambda vector: types.float32, _total)
    _define(simd.sqrt, lambda vector: vector, _sqrt)
    _define(simd.maximum, lambda one, other: one, _maximum)
    _define(simd.either, lambda condition, one, other: types.int64, _either)
    _define(simd.store_word, lambda target, at, word: types.none, _store_word)
    _define(simd.read_at, lambda target, at, size, descriptor, offset: types.int64, _read_at)
    _define(
        simd.as_bits,
        lambda value: types.uint32,
        lambda call: call.builder.bitcast(call.cast(0, types.float32), INT),
    )
    _define(simd.advance, lambda pointer, items: pointer, _advance)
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
    _define(
        simd.prefetch_to_write,
        lambda target, at: types.none,
        functools.partial(_prefetch, writes=True),
    )
    _define(simd.publish, lambda counters, at, value: types.none, _publish)
    _define(
        simd.observe,
        lambda counters, at: types.int64,
        lambda call: call.builder.load_atomic(call.address(waits=True), "acquire", 8),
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
