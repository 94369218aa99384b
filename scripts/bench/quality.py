"""The quality table of docs/quality.md, from a folder of data sets.

Each subfolder with a train.* and a test.* file is a set. The peers get the roles and bins that
fmstream chose, as exact vocabularies, and choose their settings on a tenth of the training rows.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from harness import print_table, timed

import fmstream

LABELS = {"click": "logistic", "income": "logistic", "watched": "logistic", "rating": "squared"}
LABELS |= {"label": "logistic"}
VARIANTS: dict[str, dict[str, str]] = {
    "FM": {},
    "FM, FTRL": {"optimizer": "ftrl"},
    "FwFM": {"model": "fwfm"},
    "FFM": {"model": "ffm"},
    "Poly2": {"model": "poly2"},
    "Linear": {"model": "linear"},
}
XLEARN_GRID = list(itertools.product((0.03, 0.1, 0.2), (2e-5, 2e-4, 2e-3, 2e-2)))
VW_GRID = list(itertools.product((0.05, 0.2, 0.5), (1, 4)))
Scores = Callable[[str], Path]  # Writes a fitted peer's scores for "valid" or "test".


class Prepared:
    """A set as the peers' text files."""

    def __init__(self, model: Path, train: Path, test: Path, binary: bool, work: Path) -> None:
        self.binary, self.work = binary, work
        parts = [[*peers.slots_of(model, path)] for path in (train, test)]
        labels = np.concatenate([labels for part in parts for labels, _ in part])
        slots = np.concatenate([slots for part in parts for _, slots in part], axis=1)
        count = sum(len(labels) for labels, _ in parts[0])
        order = np.random.default_rng(0).permutation(count)
        rows = {"valid": order[: count // 10], "fit": order[count // 10 :]}
        rows["test"] = np.arange(count, len(labels))
        # Values that the fit never sees share a last number, whose weights stay as they began.
        known = np.unique(slots[:, rows["fit"]])
        numbers = np.where(np.isin(slots, known), known.searchsorted(slots), len(known))
        self.labels = {name: labels[chosen] for name, chosen in rows.items()}
        for (name, chosen), form in itertools.product(rows.items(), ("libsvm", "libffm", "vw")):
            peers.write_text(
                work / f"{name}.{form}", form, labels[chosen], [*numbers[:, chosen]], binary
            )

    def tuned(self, fits: Iterator[Scores]) -> float:
        """The test loss of the fit that does best on the validation rows."""

        def loss(scores: Scores, part: str) -> float:
            return peers.loss_of(scores(part), self.labels[part], self.binary)

        best = min(fits, key=lambda scores: np.nan_to_num(loss(scores, "valid"), nan=np.inf))
        return loss(best, "test")

    def _scores(self, command: Callable[[str], list[str]], part: str) -> Path:
        timed(command(part))
        return self.work / "scores"

    def xlearn(self, kind: str, rate: float, penalty: float) -> Scores:
        form, model = "libffm" if kind == "ffm" else "libsvm", self.work / f"x-{rate}-{penalty}"
        options = peers.XLEARN_BEST | {"lr": rate, "lambda": penalty, "epoch": 40, "nthread": 1}
        options |= {"task": "binary" if self.binary else "reg", "k": 4 if kind == "ffm" else 16}
        files = {"train": self.work / f"fit.{form}", "valid": self.work / f"valid.{form}"}
        timed(peers.command("xlearn-train", kind=kind, model=model, options=options, **files))
        predict = partial(peers.command, "xlearn-predict", kind=kind, out=self.work / "scores")
        return partial(self._scores, lambda p: predict(data=self.work / f"{p}.{form}", model=model))

    def vw(self, rate: float, passes: int) -> Scores:
        def command(flags: str) -> list[str]:
            return peers.command("vw", arguments=flags.split())

        work, loss = self.work, "logistic" if self.binary else "squared"
        model, fit = work / f"vw-{rate}-{passes}", f"-d {work}/fit.vw -c -k --holdout_off -b 22"
        timed(command(f"{fit} --loss_function {loss} -l {rate} --passes {passes} -f {model}"))
        return partial(
            self._scores, lambda p: command(f"-d {work}/{p}.vw -t -i {model} -p {work}/scores")
        )


def row(folder: Path, with_peers: bool) -> Iterator[Any]:
    train, test = (next(folder.glob(f"{part}.*")) for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as scratch:
        for label, loss in LABELS.items():
            try:
                fmstream.train(train, Path(scratch, "FM"), label=label, loss=loss)
                break
            except fmstream.errors.DataError as error:
                if "has no column" not in str(error):
                    raise
        else:
            raise SystemExit(f"{train} has none of the labels {', '.join(LABELS)}: give --label.")
        yield folder.name
        for name, settings in VARIANTS.items():
            model = fmstream.train(train, Path(scratch, name), label=label, loss=loss, **settings)
            yield f"{model.evaluate(test)['log_loss' if loss == 'logistic' else 'rmse']:.4f}"
        if with_peers:
            text = Prepared(Path(scratch, "FM"), train, test, loss == "logistic", Path(scratch))
            for kind in ("fm", "ffm"):
                yield f"{text.tuned(text.xlearn(kind, *point) for point in XLEARN_GRID):.4f}"
            yield f"{text.tuned(text.vw(*point) for point in VW_GRID):.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--label", action="append", default=[], metavar="COL[:squared]")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    LABELS = dict([*f"{given}:logistic".split(":")][:2] for given in arguments.label) | LABELS
    sets = sorted({path.parent for path in arguments.folder.glob("*/train.*")})
    rivals = () if arguments.no_peers else ("xLearn FM", "xLearn FFM", "Vowpal Wabbit")
    print_table(("Set", *VARIANTS, *rivals), ([*row(path, bool(rivals))] for path in sets))
