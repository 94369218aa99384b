"""xLearn and Vowpal Wabbit, and the prepared text that they need.

Run as a script, this is the peer's whole process: `peers.py xlearn-train JSON`, and so on.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# xLearn's defaults (rate 0.2, normalised rows) are far worse on this kind of data.
XLEARN_BEST = {"lr": 0.03, "init": 0.05, "lambda": 2e-5, "opt": "adagrad"}


def command(tool: str, **arguments: Any) -> list[str]:
    return [sys.executable, __file__, tool, json.dumps(arguments, default=str)]


def slots_of(model: Path, data: Path) -> Iterator[tuple[Any, list[Any]]]:
    """The labels of batches of the data, and a number for each field's feature.

    That is its place among all the regions of a model with --bits, and else its key. Rare ids keep
    theirs: which of them deserve weights is for the peer to decide.
    """
    import numpy as np

    from fmstream.config import Reading
    from fmstream.features.encoder import Audit, encode_all
    from fmstream.scoring.batch import request_of
    from fmstream.sources.inputs import open_data
    from fmstream.state.saved import SavedModel
    from fmstream.state.vocabulary import indices_of, keys_of, within_regions

    spec = SavedModel(model).spec

    def numbers(field: int, codes: Any) -> Any:
        keys = within_regions(keys_of(np.full(len(codes), field), codes), spec.sizes)
        return indices_of(keys) + sum(spec.sizes[:field]) if spec.sizes[field] else keys

    with open_data(data, request_of(spec.schema, Reading())) as dataset:
        for rows in encode_all(dataset, spec.schema, True, Audit(0), lambda e: e.hashed):
            yield rows.labels, [numbers(*field) for field in enumerate(rows.codes)]


def write_text(path: Path, form: str, labels: Any, columns: list[Any], binary: bool) -> None:
    """Append rows whose features are already numbered, as libsvm, libffm or vw text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def text(values: Any) -> Any:
        return pa.array(values).cast(pa.string())

    if form == "vw":
        cells = [text(2 * labels - 1 if binary else labels), "|", *map(text, columns)]
    else:
        prefixes = [f"{field}:" if form == "libffm" else "" for field in range(len(columns))]
        join = pc.binary_join_element_wise
        cells = [
            text(labels),
            *(join(p, text(c), ":1", "") for p, c in zip(prefixes, columns, strict=True)),
        ]
    with path.open("a") as file:
        file.write("\n".join([*pc.binary_join_element_wise(*cells, " ").to_pylist(), ""]))


def loss_of(scores: Path, labels: Any, binary: bool) -> float:
    """Of a peer's file of scores, by the formula that fmstream is judged by."""
    import numpy as np

    from fmstream.objectives import objective_named
    from fmstream.scoring.metrics import Scored

    objective = objective_named("logistic" if binary else "squared")
    return Scored(np.loadtxt(scores), labels, np.ones(len(labels))).metric(objective)


def _xlearn(kind: str) -> Any:
    os.environ.setdefault("USER", "benchmark")  # It aborts without one.
    import xlearn

    model = xlearn.create_ffm() if kind == "ffm" else xlearn.create_fm()
    model.disableNorm()
    return model


def xlearn_train(
    kind: str, train: str, model: str, options: dict[str, Any], valid: str = ""
) -> None:
    learner = _xlearn(kind)
    learner.setTrain(train)
    if valid:
        learner.setValidate(valid)
    else:
        learner.setQuiet()
    for cache in Path(train).parent.glob("*.bin"):  # A night's data is new each time.
        cache.unlink()
    learner.fit(options, model)


def xlearn_predict(kind: str, data: str, model: str, out: str) -> None:
    learner = _xlearn(kind)
    learner.setTest(data)
    Path(f"{data}.bin").unlink(missing_ok=True)
    learner.predict(model, out)


def vw(arguments: list[str]) -> None:
    import vowpalwabbit

    vowpalwabbit.Workspace(arg_list=[*arguments, "--quiet"]).finish()


if __name__ == "__main__":
    tools: dict[str, Any] = {
        "xlearn-train": xlearn_train,
        "xlearn-predict": xlearn_predict,
        "vw": vw,
    }
    tools[sys.argv[1]](**json.loads(sys.argv[2]))
