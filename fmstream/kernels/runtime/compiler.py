"""Turn a kernel into an object file. Only this module, and those it imports, import Numba."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from fmstream.kernels.runtime import checked_pointers, jit, lowering
from fmstream.kernels.runtime.checked_pointers import CheckedPointer

# No fastmath: the vectors are explicit, and NaN checks must survive.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
WORD = ir.IntType(64)


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for a user's own functions: kernels have no form that Python runs."""
    numba.config.reload_config()
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def compile_kernel(
    function: Callable[..., int],
    arguments: tuple[Any, ...],
    machine: llvm.TargetMachine,
    checked: bool,
) -> bytes:
    """Return machine code that exports `int64 entry(int64 *packed_arguments)`."""
    lowering.register()
    jit.inline(function)
    while jit.unregistered:
        register_jitable(forceinline=True, **OPTIONS)(jit.unregistered.pop())
    packed_type = _type_of(arguments, CheckedPointer if checked else types.CPointer)

    @intrinsic
    def unpack(_: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _unpack(context, builder, packed_type, values[0], [0])

        return packed_type(words), generate

    def entry(words: Any) -> int:
        return function(*unpack(words))

    compiled = numba.cfunc(types.int64(types.CPointer(types.int64)), **OPTIONS)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = "body" if checked else "entry"
    if checked:
        module.link_in(llvm.parse_assembly(checked_pointers.ENTRY))
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != "entry" and not symbol.is_declaration:
            symbol.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name.startswith(("numba_", "NRT_", "Py")):
            raise TypeError(f"{function.__name__} needs {symbol.name}: it allocates or raises")
    return bytes(machine.emit_object(module))


def _type_of(value: Any, pointer: Any) -> Any:
    if isinstance(value, np.ndarray):
        return pointer(numba.from_dtype(value.dtype))
    if isinstance(value, tuple):
        members = [_type_of(member, pointer) for member in value]
        return types.BaseTuple.from_types(members, type(value))
    return types.float32 if isinstance(value, float) else types.int64


def _unpack(context: Any, builder: Any, kind: Any, words: Any, position: list[int]) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = [_unpack(context, builder, member, words, position) for member in kind]
        return context.make_tuple(builder, kind, members)
    word = builder.load(builder.gep(words, [WORD(position[0])]))
    position[0] += 1
    if isinstance(kind, CheckedPointer):
        return checked_pointers.from_extent(builder, context.get_value_type(kind), word)
    if isinstance(kind, types.CPointer):
        return builder.inttoptr(word, context.get_value_type(kind))
    if kind == types.float32:
        return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
    return word
