"""What the search, sampling, sparsity and each kind of model give on the click log."""

import itertools
from collections.abc import Iterator
from typing import Any

from harness import HEADLINE, LABEL, ROWS, Bench, fmstream, print_table


def search(bench: Bench) -> None:
    """The defaults, against a nine-point grid on all the rows."""
    grid = []
    for rate, l2 in itertools.product((0.03, 0.1, 0.3), (0.1, 1, 10)):
        report = bench.train(bench.log(), *LABEL, "--learning-rate", rate, "--l2", l2).report
        grid.append((report["validation"]["log_loss"], bench.test_loss()))

    def rows() -> Iterator[tuple[Any, ...]]:
        yield "Best of the grid, 2M rows", "", "", f"{min(grid)[1]:.4f}"
        for count in (10_000, ROWS, 10 * ROWS):
            timing = bench.train(bench.log(count), *LABEL)
            seconds = timing.report["seconds"]["searching"], timing.seconds
            yield f"Defaults, {count:,} rows", *seconds, f"{bench.test_loss():.4f}"

    print_table(("Run", "Search, s", "Whole run, s", "Test log loss"), rows())


def models(bench: Bench) -> None:
    """The headline settings at 22 bits, with one thing changed."""
    choices = [
        "--model fm",
        *(f"--model {model}" for model in ("linear", "poly2", "fwfm", "ffm --rank 4")),
        *(f"--optimizer {optimizer}" for optimizer in ("sgd", "ftrl")),
        "--group-lasso 20",
        "--keep-negatives 0.1",
    ]

    def row(choice: str) -> tuple[Any, ...]:
        flags = [*HEADLINE, "--bits", 22, *choice.split()]
        bench.train(bench.log(1000), *flags)
        timing = bench.train(bench.log(), *flags)
        test = fmstream("evaluate", bench.folder / "model", bench.test, "--json").report
        figures = f"{test['log_loss']:.4f}", f"{test['calibration']:.3f}"
        return f"`{choice}`", timing.seconds, timing.report["bytes"] / 1e6, *figures

    heading = ("Flags", "Seconds", "File, MB", "Test log loss", "Predicted / observed")
    print_table(heading, map(row, choices))
