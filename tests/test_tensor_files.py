"""A malformed file is refused, and one that is overwritten while open never gives garbage."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import clicks, write
from safetensors.numpy import load_file

import fmstream
from fmstream.errors import DamagedError
from fmstream.state import file as tensor_files
from fmstream.state.file import DTYPES, Tensor, TensorFile, write_tensors


def test_every_type_comes_back_whole_and_in_pieces(monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE", 50)
    monkeypatch.setattr(tensor_files, "STEP", 16)
    arrays = {code: np.arange(93).astype(dtype).reshape(31, 3) for code, dtype in DTYPES.items()}
    assert {"U64", "U16", "F64"} <= arrays.keys()
    arrays["empty"] = np.zeros((4, 0), np.float32)
    write_tensors(Path("f"), {name: Tensor.of(array) for name, array in arrays.items()}, {})
    file = TensorFile(Path("f"))
    assert file.content == Path("f").read_bytes()
    for name, array in arrays.items():
        pieced = np.zeros_like(array)
        for rows, piece in file.pieces(name):
            pieced[rows] = piece
        for found in (file.array(name), pieced, load_file("f")[name]):
            np.testing.assert_array_equal(found, array, strict=True)
    with pytest.raises(DamagedError, match="no tensor 'absent'"):
        file.array("absent")


METADATA = {"checksum": "0", "format_version": "1"}
SOUND = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def opened(header):
    text = json.dumps(header).encode()
    return TensorFile(write("f", len(text).to_bytes(8, "little") + text + bytes(8)), verify=False)


@pytest.mark.parametrize(
    "change",
    [
        {"a": SOUND | {"dtype": "BF16"}},
        {"a": SOUND | {"shape": [3]}},
        {"a": SOUND | {"shape": [-1, -2]}},
        {"a": SOUND | {"shape": [2.0]}},
        {"a": SOUND | {"shape": [1] * 99 + [2]}},
        {"a": SOUND | {"shape": [1], "data_offsets": [4, 8]}},
        {"a": SOUND | {"shape": [3], "data_offsets": [-4, 8]}},
        {"a": SOUND | {"shape": [4], "data_offsets": [0, 16]}},
        {"a": None},
        {"b": SOUND},
        {"b": SOUND | {"shape": [0, 2**62], "data_offsets": [8, 8]}},
        {"__metadata__": []},
        {"__metadata__": METADATA | {"format_version": "x"}},
        {"__metadata__": METADATA | {"design": "[" * 100_000}},
    ],
)
def test_a_malformed_header_is_damage(change):
    header = {"__metadata__": METADATA, "a": SOUND}
    assert opened(header).array("a").tolist() == [0, 0]
    with pytest.raises(DamagedError):
        opened(header | change)


def invert(path):
    """In place, as cp writes, and at the same size."""
    path.write_bytes((~np.frombuffer(path.read_bytes(), np.uint8)).tobytes())


def truncate(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("overwrite", [invert, truncate])
@pytest.mark.parametrize("verify", [True, False])
def test_a_model_in_use_keeps_its_scores(model_folder, overwrite, verify):
    path, table = Path(shutil.copy2(model_folder / "model.safetensors", "served")), clicks(20)
    model, rows = fmstream.load(path, verify), table.to_pylist()

    def scores():
        one, several = model.predict_one(rows[0]), model.predict_candidates({}, rows)
        return [one, *several, *model.predict(table)]

    before = scores()
    overwrite(path)
    assert scores() == before
    for needs_the_file in (lambda: model.save("copy"), lambda: pickle.dumps(model)):
        with pytest.raises(DamagedError, match="overwritten while it was open"):
            needs_the_file()
    assert not Path("copy").exists()


def test_a_later_read_is_verified_even_if_the_file_looks_untouched():
    path = Path("f")
    write_tensors(path, {"a": Tensor.of(np.ones(9, np.float32))}, {})
    file, status = TensorFile(path), path.stat()
    invert(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for read in (file.array, lambda name: list(file.pieces(name))):
        with pytest.raises(DamagedError, match="overwritten"):
            read("a")
