"""fmstream and Vowpal Wabbit on the same files of Vowpal Wabbit's text."""

from functools import partial
from pathlib import Path
from typing import Any

import peers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from against_peers import VW_EPOCHS, vw
from harness import FIXED, Bench, print_table

LAYOUTS = {"one": "One namespace", "each": "A namespace for each column"}


def text_of(log: Path, layout: str) -> Path:
    """The log's own values. In one namespace, they carry their column's name."""
    path = log.with_suffix(f".{layout}.vw")
    if path.exists():
        return path
    unfinished = path.with_name(f"partial-{path.name}")
    with unfinished.open("w") as file:
        for batch in pq.ParquetFile(log).iter_batches():
            cells = [pc.if_else(pc.equal(batch["label"], 1), "1", "-1")]
            if layout == "one":
                cells.append("|f")
            for name in batch.drop_columns("label").column_names:
                prefix = f"{name}_" if layout == "one" else f"|{name} "
                cells.append(pc.binary_join_element_wise(prefix, batch[name].cast(pa.string()), ""))
            lines = pc.binary_join_element_wise(*cells, " ", null_handling="skip")
            file.write("\n".join([*lines.to_pylist(), ""]))
    return unfinished.rename(path)


def compare(bench: Bench) -> None:
    """Three linear epochs from the same text, as whole processes."""
    model, scores = bench.folder / "vw", bench.folder / "scores.txt"
    labels = pq.read_table(bench.test, columns=["label"])["label"].to_numpy()

    def row(layout: str) -> tuple[Any, ...]:
        data, test = text_of(bench.log(), layout), text_of(bench.test, layout)
        bench.train(test, *FIXED, "--model", "linear")  # Compiles.
        ours, theirs = bench.medians({
            "fmstream": partial(bench.train, data, *FIXED, "--model", "linear"),
            "vw": partial(vw, "-d", data, "-f", model, *VW_EPOCHS),
        }).values()  # fmt: skip
        vw("-d", test, "-t", "-i", model, "-p", scores)
        losses = bench.test_loss(test=test), peers.loss_of(scores, labels, binary=True)
        ratio = f"{theirs.seconds / ours.seconds:.1f}x"
        compared = "{:.4f} against {:.4f}".format(*losses)
        return LAYOUTS[layout], ours.seconds, theirs.seconds, ratio, compared

    heading = ("File", "fmstream, s", "Vowpal Wabbit, s", "Ratio", "Test log loss")
    print_table(heading, map(row, LAYOUTS))
