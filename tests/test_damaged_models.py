"""A file with a valid checksum may still not fit together. Kernels must never see it."""

import numpy as np
import pytest
from helpers import clicks

import fmstream
from fmstream.errors import DamagedError
from fmstream.state.file import Tensor, TensorFile, write_tensors

WEIGHTS = ("factors", "linear", "meets", "bias", "keys")


def rewritten(folder, spec=None, **tensors):
    file = TensorFile(folder / "model.safetensors")
    arrays = {name: tensors.get(name, np.copy)(file.array(name)) for name in file.names}
    design = file.about["design"] | (spec(file.about["design"]) if spec else {})
    stored = {name: Tensor.of(array) for name, array in arrays.items()}
    write_tensors(path := folder.cwd() / "changed", stored, file.about | {"design": design})
    return path


def test_an_unchanged_copy_opens(model_folder, model):
    copy = fmstream.load(rewritten(model_folder))
    np.testing.assert_array_equal(copy.predict(clicks(9)), model.predict(clicks(9)))


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: {"sizes": spec["sizes"][:-1]},
        lambda spec: {"sizes": [-1, *spec["sizes"][1:]]},
        lambda spec: {"sizes": [2**32] * len(spec["sizes"])},
        lambda spec: {"groups": [0]},
        lambda spec: {"groups": [0, 1, 2, 900]},
        lambda spec: {"meetings": [[0, 5]]},
        lambda spec: {"rank": 64},
        lambda spec: {"rank": "16"},
        lambda spec: {"model": "ffm"},
        lambda spec: {"model": "deep"},
        lambda spec: {"schema": None},
    ],
)
def test_a_spec_that_does_not_fit(model_folder, change):
    with pytest.raises(DamagedError, match="is damaged"):
        fmstream.load(rewritten(model_folder, change)).predict(clicks(9))


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("change", [lambda a: a[1:], lambda a: a.astype(np.int32)])
def test_a_tensor_of_another_shape_or_type(model_folder, name, change):
    with pytest.raises(DamagedError, match="does not fit"):
        fmstream.load(rewritten(model_folder, **{name: change}))


def test_optimizer_state_of_another_shape(model_folder):
    path = rewritten(model_folder, counts=lambda counts: counts[1:])
    with pytest.raises(DamagedError, match="do not fit"):
        fmstream.train(clicks(99), warm_start=path)
