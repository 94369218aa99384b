"""The JIT policy: compile with Numba once, then run cached machine code without it.

Importing Numba and opening its own cache costs half a second a process, and that cache misses
closures and edits to callees. So kernels are compiled to object files, keyed by the sources of
this package and the CPU, and later processes load those with llvmlite alone.

A kernel takes integers, floats (as float32), C-contiguous arrays (as flat pointers, with no
length) and tuples of these. It returns an integer, never allocates or raises, and runs without
the GIL. FMSTREAM_CHECK_BOUNDS=1 selects a slower build that checks every access: see `bounds`.
"""

import contextlib
import ctypes
import functools
import logging
import os
import struct
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import xxhash

from fmstream.kernels.runtime import bounds

Function = TypeVar("Function", bound=Callable[..., Any])
Entry = Callable[[bytes], int]

KERNEL_PACKAGES = ("kernels", "objectives", "models")  # All whose code is compiled.

log = logging.getLogger("fmstream")
_lock = threading.RLock()
_engines: list[llvm.ExecutionEngine] = []  # They own the machine code.
unregistered: list[Callable[..., Any]] = []


def inline(function: Function) -> Function:
    """Mark a helper that kernels may call."""
    unregistered.append(function)
    return function


class Kernel:
    """A function that is compiled for each combination of argument types it meets.

    `variant` tells apart the closures that one factory makes.
    """

    def __init__(self, function: Callable[..., int], variant: object = None) -> None:
        self._function = function
        self._checked = bounds.is_checked()
        self._name = f"{function.__module__}.{function.__qualname__}{variant}{self._checked}"
        self._entries: dict[tuple[object, ...], Entry] = {}

    def __call__(self, *arguments: Any) -> int:
        return self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], int]:
        """Pack the arguments once, for calls that cannot spare the microseconds."""
        words: list[bytes] = []
        kinds = _pack(arguments, words)
        entry = self._entries.get(kinds) or self._load(kinds, arguments)
        if self._checked:
            entry = functools.partial(bounds.call_checked, entry, self._function, arguments)
        call = functools.partial(entry, b"".join(words))
        call.arguments = arguments  # type: ignore[attr-defined]  # Keeps the arrays alive.
        return call

    def _load(self, kinds: tuple[object, ...], arguments: tuple[Any, ...]) -> Entry:
        with _lock:
            if kinds not in self._entries:
                path = _cache_folder() / xxhash.xxh3_128_hexdigest(f"{self._name}{kinds}".encode())
                code = _read_cached(path)
                if code is None:
                    code = _compiler()(self._function, arguments, _target_machine(), self._checked)
                    _write_cached(path, code)
                self._entries[kinds] = _link(code)
            return self._entries[kinds]


def kernel(function: Callable[..., int]) -> Kernel:
    return Kernel(function)


def _pack(values: tuple[Any, ...], words: list[bytes]) -> tuple[object, ...]:
    kinds: list[object] = []
    for value in values:
        if isinstance(value, np.ndarray):
            if not value.flags.c_contiguous:
                raise ValueError("kernels take C-contiguous arrays")
            words.append(struct.pack("Q", value.ctypes.data))
            kinds.append(value.dtype)
        elif isinstance(value, tuple):
            kinds.append(_pack(value, words))
        elif isinstance(value, float):
            words.append(struct.pack("d", value))
            kinds.append("float")
        else:
            words.append(struct.pack("q", int(value)))
            kinds.append("int")
    return tuple(kinds)


@functools.cache
def _compiler() -> Callable[..., bytes]:
    log.info("Compiling kernels for this CPU. This happens once; later runs start at once.")
    from fmstream.kernels.runtime.compiler import compile_kernel

    return compile_kernel


@functools.cache
def _cpu() -> tuple[str, str]:
    name = os.environ.get("NUMBA_CPU_NAME")
    if name:
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = _cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=3, jit=True)


def _link(code: bytes) -> Entry:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(engine.get_function_address("entry"))


@functools.cache
def _cache_folder() -> Path:
    """The first usable folder that belongs to this user, since what is in it gets executed."""
    digest = xxhash.xxh3_64(f"{_cpu()}{llvmlite.__version__}".encode())
    for package in KERNEL_PACKAGES:
        for source in sorted((Path(__file__).parents[2] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (
        Path(os.environ.get("FMSTREAM_CACHE_DIR") or Path(user_cache, "fmstream")),
        Path(tempfile.gettempdir(), f"fmstream-{os.getuid()}"),
    ):
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.lstat().st_uid == os.getuid():
                folder = root / digest.hexdigest()
                folder.mkdir(mode=0o700, exist_ok=True)
                return folder
    return Path(os.devnull)  # Nothing can be stored under it, so every run compiles.


def _read_cached(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    return None


def _write_cached(path: Path, code: bytes) -> None:
    # A torn write fails its checksum, and a failed one only costs the next run a compile.
    with contextlib.suppress(OSError):
        path.write_bytes(xxhash.xxh3_64_digest(code) + code)
