"""Pointers that carry their array's extent, for the bounds-checked build. See `bounds`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fmstream.kernels.runtime import bounds

WORD, INT, VOID = ir.IntType(64), ir.IntType(32), ir.VoidType()
WORDS = WORD.as_pointer()
ADDRESS, EXTENT = range(2)  # The members of a checked pointer.

# Kernels own nothing, so a jump out of one leaks nothing. It also ends a loop that seeks a byte.
ENTRY = """
declare i32 @_setjmp(ptr) returns_twice
declare i64 @body(ptr)

define i64 @entry(ptr %words) {
  %jump = load ptr, ptr %words
  %jumped = call i32 @_setjmp(ptr %jump) returns_twice
  %fresh = icmp eq i32 %jumped, 0
  br i1 %fresh, label %run, label %failed
run:
  %arguments = getelementptr i64, ptr %words, i64 1
  %result = call i64 @body(ptr %arguments) noinline
  ret i64 %result
failed:
  ret i64 0
}
"""


class CheckedPointer(types.CPointer):
    """Numba types it as any pointer. `lowering` checks each access through it."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"checked {dtype}*"


@register_model(CheckedPointer)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: CheckedPointer) -> None:
        members = [("address", types.CPointer(kind.dtype)), ("extent", types.CPointer(types.int64))]
        super().__init__(manager, kind, members)


def _field(builder: Any, extent: Any, field: int) -> Any:
    return builder.gep(extent, [WORD(field)])


def from_extent(builder: Any, stored_as: Any, word: Any) -> Any:
    """A pointer to the start of the array whose extent is at the address `word`."""
    extent = builder.inttoptr(word, WORDS)
    start = builder.load(_field(builder, extent, bounds.START))
    address = builder.inttoptr(start, stored_as.elements[ADDRESS])
    return cgutils.make_anonymous_struct(builder, [address, extent])


def check(builder: Any, pointer: Any, address: Any, size: Any, waits: bool) -> None:
    """Leave the kernel unless `size` bytes at `address` are within the pointer's array.

    An access that `waits` for another thread also leaves if that thread has failed.
    """
    signature = ir.FunctionType(VOID, [WORDS, WORD, WORD, cgutils.bool_t])
    function = cgutils.get_or_insert_function(builder.module, signature, "check_bounds")
    if function.is_declaration:
        _define_check(function)
    extent, at = builder.extract_value(pointer, EXTENT), builder.ptrtoint(address, WORD)
    builder.call(function, [extent, at, size, cgutils.bool_t(waits)])


def _define_check(function: ir.Function) -> None:
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")  # A branch at every access would be slow to compile.
    builder = ir.IRBuilder(function.append_basic_block())
    extent, at, size, waits = function.args
    start, stop, jump, flag = (
        builder.load(_field(builder, extent, field))
        for field in (bounds.START, bounds.STOP, bounds.JUMP, bounds.ABANDONED)
    )
    outside = builder.or_(
        builder.icmp_signed("<", at, start), builder.icmp_signed(">", at, builder.sub(stop, size))
    )
    abandoned = builder.load_atomic(builder.inttoptr(flag, WORDS), "monotonic", 8)
    in_vain = builder.and_(waits, cgutils.is_not_null(builder, abandoned))
    with builder.if_then(builder.or_(outside, in_vain), likely=False):
        builder.store(at, _field(builder, extent, bounds.REFUSED_AT))
        builder.store(size, _field(builder, extent, bounds.REFUSED_SIZE))
        signature = ir.FunctionType(VOID, [WORDS, INT])
        leave = cgutils.get_or_insert_function(builder.module, signature, "_longjmp")
        builder.call(leave, [builder.inttoptr(jump, WORDS), INT(1)])
        builder.unreachable()
    builder.ret_void()
