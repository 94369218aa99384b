"""Time whole processes, and print Markdown tables."""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import clicklog
import peers
import pyarrow as pa

ROWS = 2_000_000
LABEL = ["--label", "label"]
FIXED = [*LABEL, "--holdout", 0, "--no-tune", "--epochs", 3]
HEADLINE = [*FIXED, "--bits", 20, "--threads", 2]
# A small process in between, since a child's peak memory starts at its parent's.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - started} {usage.ru_maxrss}", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    output: str

    @property
    def report(self) -> Any:
        return json.loads(self.output)


def timed(command: Sequence[Any], **options: Any) -> Timing:
    words = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    seconds, kilobytes = done.stderr.split()[-2:]
    return Timing(float(seconds), int(kilobytes) * 1024 / 1e6, done.stdout)


def fmstream(*words: Any, **options: Any) -> Timing:
    return timed([Path(sys.executable).with_name("fmstream"), *words], **options)


@dataclass
class Bench:
    folder: Path  # Generated data is kept here between runs.
    repeats: int

    def data(self, name: str, parts: Callable[[], Iterator[pa.Table]], **options: Any) -> Path:
        path = self.folder / name
        if not path.exists():
            clicklog.write(partial := path.with_name(f"partial-{name}"), parts(), **options)
            partial.rename(path)
        return path

    def log(self, rows: int = ROWS, suffix: str = "parquet", seed: int = 1) -> Path:
        return self.data(f"log-{rows}-{seed}.{suffix}", lambda: clicklog.tables(rows, seed))

    @property
    def test(self) -> Path:
        return self.log(300_000, seed=2)

    def text(self, data: Path, form: str) -> Path:
        """The data as a peer's text, hashed as for fmstream's headline model."""
        path = data.with_suffix(f".{form}")
        if not path.exists():
            self.train(self.log(), *HEADLINE, out="features")
            for labels, slots in peers.slots_of(self.folder / "features", data):
                peers.write_text(path, form, labels, slots, binary=True)
        return path

    def empty(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def train(self, data: Path, *flags: Any, out: str = "model") -> Timing:
        return fmstream("train", data, "--out", self.empty(out), "--json", *flags)

    def test_loss(self, out: str = "model", test: Path | None = None) -> float:
        report = fmstream("evaluate", self.folder / out, test or self.test, "--json").report
        return float(report["log_loss"])

    def medians(self, jobs: dict[Any, Callable[[], Timing]]) -> dict[Any, Timing]:
        """The jobs take turns, so that a noisy minute costs them all alike."""
        rounds = [{name: job() for name, job in jobs.items()} for _ in range(self.repeats)]
        return {name: statistics.median_low(turn[name] for turn in rounds) for name in jobs}


def print_table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    for row in (heading, ["---"] * len(heading)):
        print("|", " | ".join(row), "|")
    for values in rows:
        print("|", " | ".join(map(cell, values)), "|", flush=True)
    print()
