"""This checkout beside an earlier one, with the same interpreter, libraries and data."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import many_ids
from harness import FIXED, HEADLINE, LABEL, Bench, Timing, print_table, timed

ROOT = Path(__file__).resolve().parents[2]
MORE_EPOCHS = 2
MODELS = {
    "FM": "fm",
    "FM at 20 bits": "fm --bits 20",
    "FFM at 20 bits": "ffm --rank 4 --bits 20",
    "FwFM at 20 bits": "fwfm --bits 20",
}


def _size(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # The run removes its spill as it ends.
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


class Checkout:
    def __init__(self, bench: Bench, name: str, root: Path) -> None:
        self._bench, self._name, self._root = bench, name, root

    def _run(self, *words: Any) -> Timing:
        command = [sys.executable, "-P", "-m", "fmstream", *words, "--json"]
        return timed(command, env=os.environ | {"PYTHONPATH": str(self._root)})

    def train(self, data: Path, *flags: Any) -> Timing:
        return self._run("train", data, "--out", self._bench.empty(self._name), *flags)

    def test_loss(self, test: Path) -> float:
        return float(
            self._run("evaluate", self._bench.folder / self._name, test).report["log_loss"]
        )

    def spill_megabytes(self, data: Path) -> float:
        """The most that is seen while a run lasts."""
        folder, largest = self._bench.empty("spill"), 0
        folder.mkdir()
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(self.train, data, *HEADLINE, "--spill-dir", folder)
            while not run.done():
                largest = max(largest, _size(folder))
                time.sleep(0.01)
            run.result()
        return largest / 1e6


def compare(bench: Bench, earlier: Path) -> None:
    """The defaults, an epoch of each family, and the spill."""
    sides = Checkout(bench, "this", ROOT), Checkout(bench, "earlier", earlier)

    def medians(data: Path, *flags: Any) -> list[Timing]:
        return [*bench.medians({s: partial(s.train, data, *flags) for s in sides}).values()]

    def defaults(title: str, data: Path, test: Path) -> Iterator[tuple[Any, ...]]:
        for side in sides:
            side.train(test, *LABEL)  # Compiles.
        times = medians(data, *LABEL)
        yield f"{title}, s", *(timing.seconds for timing in times)
        yield f"{title}, peak MB", *(timing.megabytes for timing in times)
        yield f"{title}, test log loss", *(f"{side.test_loss(test):.5f}" for side in sides)

    def epoch(model: str) -> list[float]:
        flags = [*FIXED, "--threads", 2, "--model", *model.split(), "--epochs"]
        for side in sides:
            side.train(bench.test, *flags, 1)  # Compiles.
        short, long = (
            [t.report["seconds"]["training"] for t in medians(bench.log(), *flags, epochs)]
            for epochs in (1, 1 + MORE_EPOCHS)
        )
        return [(more - one) / MORE_EPOCHS for one, more in zip(short, long, strict=True)]

    def rows() -> Iterator[tuple[Any, ...]]:
        yield from defaults("The click log with only `--label`", bench.log(), bench.test)
        log = many_ids.log(bench, many_ids.NARROW_ROWS, many_ids.NARROW)
        test = many_ids.test_log(bench, many_ids.NARROW)
        yield from defaults("37M ids with only `--label`", log, test)
        for title, model in MODELS.items():
            yield f"{title}, each further epoch, s", *epoch(model)
        yield "The click log's spill, MB", *(side.spill_megabytes(bench.log()) for side in sides)

    print_table(
        ("Measure", "This checkout", "The earlier one", "Earlier / this"),
        ((title, new, old, f"{float(old) / float(new):.3f}") for title, new, old in rows()),
    )
