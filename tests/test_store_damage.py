"""A store finds out that store.json is wrong before it removes anything."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from days import publish, update
from helpers import ROOT, model_bytes, run, write
from test_update_faults import DIES_AT_STEP

import fmstream
from fmstream.errors import DamagedError
from fmstream.retraining.store import Store

LEDGER = Path("store/store.json")


def files():
    return {path: path.read_bytes() for path in Path("store").rglob("*.safetensors")}


def with_next_digit(text, place):
    return text[:place] + str((int(text[place]) + 1) % 10) + text[place + 1 :]


def as_released(text):
    stored = json.loads(text) | {"format_version": 1}
    del stored["checksum"]
    return json.dumps(stored)


@pytest.fixture
def ledgers(in_own_folder):
    """store.json after each of three updates."""
    texts = []
    for day in range(3):
        publish(day)
        update()
        texts.append(LEDGER.read_text())
    return texts


@pytest.fixture
def released(in_own_folder):
    shutil.copytree(ROOT / "tests/released/0.1.0/store", "store", symlinks=True)


@pytest.mark.parametrize("form", [str, as_released])
def test_an_old_ledger_is_found_out(ledgers, form):
    before = files()
    for old in ledgers[:2]:
        LEDGER.write_text(form(old))
        for command in (update, lambda: fmstream.rollback("store")):
            with pytest.raises(DamagedError, match=r"does not know version 3.*Put back"):
                command()
    assert files() == before
    LEDGER.write_text(form(ledgers[2]))
    publish(3)
    assert update()["live"] == 4


def test_a_ledger_from_before_a_rollback_is_found_out(released):
    old = LEDGER.read_text()
    fmstream.rollback("store")
    LEDGER.write_text(old)
    before = files()
    publish(0)
    assert "3.safetensors is missing" in run("update", "log", "--store", "store", code=8).stderr
    assert files() == before
    assert fmstream.rollback("store")["live"] == 2


def test_any_changed_digit_is_found_out(released):
    fmstream.rollback("store")
    text = LEDGER.read_text()
    for digit in re.finditer(r"\d", text):
        changed = with_next_digit(text, digit.start())
        if not _has_same_value(changed, text):
            LEDGER.write_text(changed)
            with pytest.raises(DamagedError):
                fmstream.history("store")


def _has_same_value(one, other):
    """The last digit of a float may make no difference."""
    try:
        return json.loads(one) == json.loads(other)
    except ValueError:
        return False


def test_any_changed_version_in_a_released_store_is_found_out(released):
    text, before = LEDGER.read_text(), files()
    numbers = list(re.finditer(r'version": (\d)', text))
    assert len(numbers) == 11
    for number in numbers:
        for digit in set("0123456789") - {number[1]}:
            LEDGER.write_text(text[: number.start(1)] + digit + text[number.end(1) :])
            with pytest.raises(DamagedError):
                Store.open(Path("store")).settle()
    assert files() == before


@pytest.mark.parametrize(
    "change", [{"versions": [{}]}, {"runs": [3]}, {"rejected": {"plan": 1}}, {"ledger": None}]
)
def test_a_record_of_another_shape_is_damage(released, change):
    LEDGER.write_text(json.dumps(json.loads(LEDGER.read_text()) | change))
    with pytest.raises(DamagedError, match=next(iter(change))):
        fmstream.history("store")


def test_only_the_stores_own_files_are_removed(released):
    names = ["000003.safetensors.bak", "best1.safetensors", "3.safetensors"]
    for name in names:
        write(f"store/versions/{name}", "mine")
    fmstream.rollback("store", before="date=2026-01-02")
    kept = ["000001.safetensors", "000001.held.safetensors"]
    assert sorted(os.listdir("store/versions")) == sorted(names + kept)


def test_a_file_in_place_of_the_link_is_replaced_only_if_it_is_a_version(released):
    link, live = Path("store/model.safetensors"), model_bytes("store")
    link.unlink()
    shutil.copy(ROOT / "tests/released/0.1.0/fm.safetensors", link)
    with pytest.raises(DamagedError, match="none of the versions"):
        fmstream.rollback("store")
    link.write_bytes(live)
    assert fmstream.rollback("store")["live"] == 2


@pytest.mark.parametrize("step", range(5))
def test_sigkill_before_every_change_of_a_rollback(released, step):
    command = [sys.executable, "-c", DIES_AT_STEP, str(step), "rollback", "store"]
    assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    store = Store.open(Path("store"))
    store.settle()
    assert store.live == (3 if step == 0 else 2)
    assert model_bytes("store") == store.model_path(store.live).read_bytes()
    assert len(os.listdir("store/versions")) == 2 * store.live
