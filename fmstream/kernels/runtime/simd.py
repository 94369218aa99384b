"""The primitives that kernels have beyond plain Python. `lowering` gives each its LLVM form.

A `Vector` holds float32 lanes, as many as a compile-time constant says: a power of two, or a
multiple of 16. It supports + - * / with another vector or a number. LLVM maps it to the CPU's
registers, whatever their width.
"""

from typing import Any, TypeAlias

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Number: TypeAlias = Any  # Of whatever width Numba infers.


def load(source: Pointer, at: Number, lanes: int) -> Vector:
    """Read `source[at : at + lanes]`, converting integers to floats."""


def store(target: Pointer, at: Number, vector: Vector) -> None:
    """Write the vector at `target[at:]`."""


def splat(value: Number, lanes: int) -> Vector:
    """A vector with `value` in every lane."""


def four(first: Number, second: Number, third: Number, fourth: Number) -> Vector:
    """A vector of four lanes."""


def repeat_four(vector: Vector) -> Vector:
    """Four lanes, repeated to fill sixteen."""


def fill_fours(vector: Vector, index: int) -> Vector:
    """Each run of four lanes filled with its lane `index`, a constant."""


def lane(vector: Vector, index: int) -> Any:
    """One lane, as a float32."""


def between(vector: Vector, start: int, stop: int) -> Vector:
    """The vector with every lane outside `start:stop` set to zero."""


def total(vector: Vector) -> Any:
    """The sum of the lanes."""


def totals(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vector:
    """Sixteen lanes: each vector's total, four times. Far cheaper than four calls of `total`."""


def join(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vector:
    """Four vectors of four lanes, end to end."""


def quarters(first: Vector, second: Vector, third: Vector, fourth: Vector, index: int) -> Vector:
    """Quarter `index`, a constant, of each vector, end to end: one row of a transpose."""


def sqrt(vector: Vector) -> Vector:
    """The square root of each lane."""


def advance(pointer: Pointer, items: Number) -> Pointer:
    """`pointer[items:]`."""


def load_word(source: Pointer, at: Number) -> Any:
    """The little-endian uint32 at byte `at`, which need not be aligned."""


def as_float(bits: Number) -> Any:
    """The float32 with these 32 bits."""


def count_ones(bits: Number) -> Any:
    """The number of set bits."""


def prefetch(source: Pointer, at: Number) -> None:
    """Start to load the cache line of `source[at]`. Never faults."""


def prefetch_to_write(target: Pointer, at: Number) -> None:
    """As `prefetch`, and take the line from other cores' caches too."""


def publish(counters: Pointer, at: Number, value: int) -> None:
    """Store a counter after all earlier writes (release order)."""


def observe(counters: Pointer, at: Number) -> Any:
    """Load a counter before all later reads (acquire order)."""


def yield_cpu() -> None:
    """Let another thread run."""


def maximum(one: Vector, other: Vector) -> Vector:
    """The greater of each two lanes. A NaN in `one` stays."""


def either(condition: Any, one: Number, other: Number) -> Any:
    """`one` if the condition holds and else `other`, as int64, for a condition that is too
    unpredictable to branch on."""


def as_bits(value: Number) -> Any:
    """The 32 bits of a float32."""


def store_word(target: Pointer, at: Number, word: Number) -> None:
    """Write a little-endian uint32 at byte `at`, which need not be aligned."""


def read_at(target: Pointer, at: Number, size: Number, descriptor: int, offset: Number) -> Any:
    """Read bytes of a file into `target[at:]`, as pread does."""
