"""fmstream on raw files, beside xLearn and Vowpal Wabbit on text that is hashed for them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import pyarrow.parquet as pq
from harness import HEADLINE, Bench, Timing, fmstream, print_table, timed

MORE_EPOCHS = 10
FFM = ["--model", "ffm", "--rank", 4]
VW_EPOCHS = ["--passes", 3, "-c", "-k", "--holdout_off", "-b", 20, "-l", 0.1]
VW_EPOCHS += ["--loss_function", "logistic"]


def vw(*arguments: object) -> Timing:
    return timed(peers.command("vw", arguments=[*map(str, arguments)]))


def compare(bench: Bench) -> None:
    """Whole processes, side by side."""
    log, folder, scores = bench.log(), bench.folder, bench.folder / "scores.txt"
    bench.train(log, *HEADLINE, out="fm")
    forms = {"fm": "libsvm", "ffm": "libffm"}

    def xlearn(kind: str, epochs: int = 3, name: str = "") -> Callable[[], Timing]:
        options = {"task": "binary", "epoch": epochs, "nthread": 2, "k": 16 if kind == "fm" else 4}
        files = {"train": bench.text(log, forms[kind]), "model": folder / f"x{name or kind}"}
        options |= peers.XLEARN_BEST
        return partial(timed, peers.command("xlearn-train", kind=kind, options=options, **files))

    def xlearn_predict(kind: str, data: Path) -> Timing:
        files = {"data": bench.text(data, forms[kind]), "model": folder / f"x{kind}"}
        return timed(peers.command("xlearn-predict", kind=kind, out=scores, **files))

    longer = 3 + MORE_EPOCHS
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
        "vw": partial(vw, "-d", bench.text(log, "vw"), "-f", folder / "vw", *VW_EPOCHS),
    })  # fmt: skip
    labels = pq.read_table(bench.test, columns=["label"])["label"].to_numpy()
    losses = {name: bench.test_loss(name) for name in ("fm", "csv", "ffm", "linear")}
    for kind in forms:
        xlearn_predict(kind, bench.test)
        losses[f"x{kind}"] = peers.loss_of(scores, labels, binary=True)
    vw("-d", bench.text(bench.test, "vw"), "-t", "-i", folder / "vw", "-p", scores)
    losses["vw"] = peers.loss_of(scores, labels, binary=True)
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
