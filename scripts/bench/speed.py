"""The speed and memory benchmarks of the docs. Run nothing else while they do."""

import argparse
import tempfile
from pathlib import Path

import against_checkout
import against_peers
import learning
import many_ids
import nights
import on_cluster
import scaling
import serving
import shapes
import vw_text
from harness import Bench

SECTIONS = {
    "peers": against_peers.compare,
    "vw": vw_text.compare,
    "matrix": shapes.matrix,
    "formats": shapes.formats,
    "memory": scaling.memory,
    "ids": many_ids.ids,
    "threads": scaling.threads,
    "start": scaling.start,
    "checkpoints": scaling.checkpoints,
    "order": scaling.order,
    "search": learning.search,
    "models": learning.models,
    "online": serving.online,
    "update": serving.update,
    "year": nights.year,
    "cluster": on_cluster.scaling,
    "merges": on_cluster.merges,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Default: all of {', '.join(SECTIONS)}.")
    parser.add_argument("--work", type=Path, help="Keep generated data here. All need 40 GB.")
    parser.add_argument("--repeats", type=int, default=3, help="Times are medians of so many.")
    parser.add_argument(
        "--against-checkout",
        type=Path,
        metavar="DIR",
        help="Compare with the fmstream in this clone, and run only the sections that are named.",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    earlier = arguments.against_checkout
    if earlier and not (earlier / "fmstream/__main__.py").is_file():
        parser.error(f"{earlier} is not a checkout of fmstream")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((arguments.work or Path(scratch)).absolute(), arguments.repeats)
        bench.folder.mkdir(parents=True, exist_ok=True)
        if earlier:
            print(f"## --against-checkout: {against_checkout.compare.__doc__}\n", flush=True)
            against_checkout.compare(bench, earlier.absolute())
        for name in arguments.sections or ([] if earlier else SECTIONS):
            print(f"## {name}: {SECTIONS[name].__doc__}\n", flush=True)
            SECTIONS[name](bench)
