"""A pytest plugin that fails the run unless every kernel ran in it, bounds-checked."""

import ast
from pathlib import Path

import pytest

import fmstream
from fmstream.kernels.runtime import bounds

PACKAGE = Path(fmstream.__file__).parent
reached = set()


def declared():
    """The file and name of each function that is decorated with `kernel` or given to `Kernel`."""
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name == "runtime":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if "kernel" in map(ast.unparse, getattr(node, "decorator_list", ())):
                yield str(path), node.name
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Kernel":
                yield str(path), ast.unparse(node.args[0])


def pytest_sessionstart():
    call_checked = bounds.call_checked

    def noted(entry, function, *rest):
        reached.add((function.__code__.co_filename, function.__name__))
        return call_checked(entry, function, *rest)

    bounds.call_checked = noted


def pytest_sessionfinish(session):
    for path, name in sorted(set(declared()) - reached):
        print(f"\nNever ran bounds-checked: {name} in {path}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
