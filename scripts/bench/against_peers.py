"""fmstream on raw files, beside xLearn and Vowpal Wabbit on text that is hashed for them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peers
import pyarrow.parquet as pq
from harness import HEADLINE, Bench, Timing, fmstream, print_table, timed

MORE_EPOCHS = 10
FFM = ["--model", "ffm", "--rank", 4]


def _text(bench: Bench, data: Path, form: str) -> Path:
    """The features of fmstream's own model, so that both sides learn from the same ones."""
    path = data.with_suffix(f".{form}")
    if not path.exists():
        for labels, slots in peers.slots_of(bench.folder / "fm", data):
            peers.write_text(path, form, 2 * labels - 1 if form == "vw" else labels, slots)
    return path


def _loss(bench: Bench, scores: Path) -> float:
    signs = 2 * pq.read_table(bench.test, columns=["label"])["label"].to_numpy() - 1
    return float(np.logaddexp(0, -signs * np.loadtxt(scores)).mean())


def compare(bench: Bench) -> None:
    """Whole processes, side by side."""
    log, folder, scores = bench.log(), bench.folder, bench.folder / "scores.txt"
    bench.train(log, *HEADLINE, out="fm")
    forms = {"fm": "libsvm", "ffm": "libffm"}

    def xlearn(kind: str, epochs: int = 3, name: str = "") -> Callable[[], Timing]:
        options = {"task": "binary", "epoch": epochs, "nthread": 2, "k": 16 if kind == "fm" else 4}
        files = {"train": _text(bench, log, forms[kind]), "model": folder / f"x{name or kind}"}
        options |= peers.XLEARN_BEST
        return partial(timed, peers.command("xlearn-train", kind=kind, options=options, **files))

    def xlearn_predict(kind: str, data: Path) -> Timing:
        files = {"data": _text(bench, data, forms[kind]), "model": folder / f"x{kind}"}
        return timed(peers.command("xlearn-predict", kind=kind, out=scores, **files))

    def vw(*arguments: object) -> Timing:
        return timed(peers.command("vw", arguments=[*map(str, arguments)]))

    passes = ["--passes", 3, "-c", "-k", "--holdout_off", "-b", 20, "--loss_function", "logistic"]
    longer = 3 + MORE_EPOCHS
    _text(bench, log, "libsvm")
    times = bench.medians({
        "fm": partial(bench.train, log, *HEADLINE, out="fm"),
        "csv": partial(bench.train, bench.log(suffix="csv"), *HEADLINE, out="csv"),
        "xfm": xlearn("fm"),
        "longer": partial(bench.train, log, *HEADLINE, "--epochs", longer),
        "xlonger": xlearn("fm", longer, "longer"),
        "predict": partial(fmstream, "predict", folder / "fm", log, "--out", folder / "p.parquet"),
        "xpredict": partial(xlearn_predict, "fm", log),
        "ffm": partial(bench.train, log, *HEADLINE, *FFM, out="ffm"),
        "xffm": xlearn("ffm"),
        "linear": partial(bench.train, log, *HEADLINE, "--model", "linear", out="linear"),
        "vw": partial(vw, "-d", _text(bench, log, "vw"), "-f", folder / "vw", "-l", 0.1, *passes),
    })  # fmt: skip
    losses = {name: bench.test_loss(name) for name in ("fm", "csv", "ffm", "linear")}
    for kind in forms:
        xlearn_predict(kind, bench.test)
        losses[f"x{kind}"] = _loss(bench, scores)
    vw("-d", _text(bench, bench.test, "vw"), "-t", "-i", folder / "vw", "-p", scores)
    losses["vw"] = _loss(bench, scores)
    for name, base in (("longer", "fm"), ("xlonger", "xfm")):
        each = (times[name].seconds - times[base].seconds) / MORE_EPOCHS
        times[name] = times[name]._replace(seconds=each)
    pairs = {
        "FM, 3 epochs from Parquet": ("fm", "xfm"),
        "FM, 3 epochs from CSV": ("csv", "xfm"),
        "FM, each further epoch": ("longer", "xlonger"),
        "FM, predict": ("predict", "xpredict"),
        "FFM, 3 epochs": ("ffm", "xffm"),
        "Linear, 3 epochs (peer: Vowpal Wabbit)": ("linear", "vw"),
    }
    print_table(
        ("Job", "fmstream, s", "Peer, s", "Ratio", "Peak MB", "Test log loss"),
        (
            (
                title,
                times[ours].seconds,
                times[theirs].seconds,
                f"{times[theirs].seconds / times[ours].seconds:.1f}x",
                f"{times[ours].megabytes:,.0f} against {times[theirs].megabytes:,.0f}",
                f"{losses[ours]:.4f} against {losses[theirs]:.4f}" if ours in losses else "",
            )
            for title, (ours, theirs) in pairs.items()
        ),
    )
