"""A rollback checks the version that it goes back to."""

from pathlib import Path

import pytest
from days import publish, update
from helpers import model_bytes, write

import fmstream
from fmstream.errors import DamagedError


def test_a_rollback_does_not_make_a_damaged_version_live():
    publish(0)
    update()
    earlier = Path("store/model.safetensors").resolve()
    publish(1)
    update()
    live, content = model_bytes("store"), bytearray(earlier.read_bytes())
    content[-100] ^= 1
    write(earlier, bytes(content))
    with pytest.raises(DamagedError, match=earlier.name):
        fmstream.rollback("store")
    assert model_bytes("store") == live
