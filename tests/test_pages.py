"""The spill gives back what it was given, notices damage, and is small."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK, StopAfter
from hypothesis import given
from hypothesis import strategies as st

import fmstream
from fmstream.errors import DamagedError, StoppedError
from fmstream.kernels.blocks import ENTRY, ENTRY_COUNT, FIELD, HEADER, ID, Block, Renumbering
from fmstream.training.data.spill import Spill

IDS, FIELDS = 1 << 17, 7
SAME = Renumbering.of(np.arange(IDS, dtype=np.uint32), FIELDS)


def random_block(seed, rows, fields, longest):
    """Each column varies in a run of bits of its own."""
    random = np.random.default_rng(seed)

    def words(count, width):
        changes = random.integers(2 ** random.integers(33, size=width), size=(count, width))
        first = random.integers(2**32, size=width)
        return (first ^ changes << random.choice([0, 0, 1, 9, 31], width)).astype(np.uint32)

    records = words(rows, HEADER + fields)
    records[:, HEADER:] %= IDS
    records[:, ENTRY_COUNT] = random.integers(longest + 1, size=rows)
    entries = words(int(records[:, ENTRY_COUNT].sum()), ENTRY)
    entries[:, ID] %= IDS
    entries[:, FIELD] %= FIELDS
    return Block.of(records, entries)


def spilled(folder, page_words, *blocks):
    spill = Spill(Path(folder), blocks[0].width, page_words)
    for block in blocks:
        spill.append(block)
    spill.flush()
    return closing(spill)


@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(1, 300),
    fields=st.integers(0, 6),
    longest=st.sampled_from([0, 1, 40]),
    page_words=st.integers(1, 2000),
    cut=st.integers(0, 300),
)
def test_pages_round_trip_however_the_rows_arrive(seed, rows, fields, longest, page_words, cut):
    block, cut = random_block(seed, rows, fields, longest), min(cut, rows)
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        spilled(f"{folder}/whole", page_words, block) as whole,
        spilled(f"{folder}/cut", page_words, block.part(0, cut), block.part(cut, rows)) as spill,
    ):
        assert spill.checksum == whole.checksum
        pages = np.arange(spill.pages)
        backwards = Block.join([spill.read(pages[n : n + 1], SAME) for n in pages[::-1]])
        for found, given_ in (
            (spill.read(pages, SAME), block),
            (spill.read(pages[::-1], SAME), backwards),
        ):
            np.testing.assert_array_equal(found.records, given_.records)
            np.testing.assert_array_equal(found.entries, given_.entries)


def test_each_field_is_renumbered_by_its_own_part_of_the_table():
    block = random_block(1, 100, 3, 4)
    ids = Renumbering(np.arange(2 * IDS, dtype=np.uint32)[::-1].copy(), np.arange(FIELDS) * 1000)
    with spilled("spill", 200, block) as spill:
        read = spill.read(np.arange(spill.pages), ids)
    records, entries = block.records.copy(), block.entries.copy()
    records[:, HEADER:] = ids.table[records[:, HEADER:] + ids.starts[:3]]
    entries[:, ID] = ids.table[entries[:, ID] + ids.starts[entries[:, FIELD]]]
    for found in (read, block.renumbered(ids)):
        np.testing.assert_array_equal(found.records, records)
        np.testing.assert_array_equal(found.entries, entries)


def test_any_changed_byte_and_a_lost_end_are_noticed():
    with spilled("spill", 60, random_block(0, 10, 2, 2)) as spill:
        whole = Path("spill/pages").read_bytes()
        changed = [
            whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :] for at in range(len(whole))
        ]
        for content in (*changed, whole[:-1], b""):
            Path("spill/pages").write_bytes(content)
            with pytest.raises(DamagedError, match="is damaged"):
                spill.read(np.arange(spill.pages), SAME)


def test_a_click_log_takes_half_of_four_bytes_a_value():
    random, rows = np.random.default_rng(0), 100_000
    sizes = [3, 10, 20, 30, 100, 300, 600, 1500, 5000, 15_000, 100_000, 10**6, 10**7] * 2
    columns = {f"c{n}_id": random.zipf(1.1, rows) % size for n, size in enumerate(sizes)}
    columns |= {f"count{n}": random.geometric(0.5 / (n + 1) ** 2, rows) for n in range(13)}
    table = pa.table(columns | {"click": random.random(rows) < 0.25})
    settings = QUICK | {"binned": "count*", "holdout": 0.1, "spill_dir": "scratch"}
    with pytest.raises(StoppedError):
        fmstream.train(table, "out", progress=StopAfter(1), **settings)
    [pages] = Path("scratch").rglob("train/pages")
    assert rows * len(columns) / 2 < pages.stat().st_size <= rows * (4 * len(columns) + 16) / 2
