"""Peak memory does not grow with the rows."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import COMMAND, QUICK, clicks, execute, flags, write

GROUP_ROWS, FEW, MANY = 250_000, 8, 40  # Both are more than every buffer holds.
# A child's peak starts from its parent's, so the parent must be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_bytes(*words):
    done = execute([sys.executable, "-c", MEASURE, *COMMAND, *words, "--threads", 1])
    assert done.returncode == 0, done.stderr
    return int(done.stdout) * (1 if sys.platform == "darwin" else 1024)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("memory"), clicks(GROUP_ROWS)
    for groups in (FEW, MANY):
        with pq.ParquetWriter(folder / f"{groups}.parquet", table.schema) as writer:
            for _ in range(groups):
                writer.write_table(table)
    return folder / f"{FEW}.parquet", folder / f"{MANY}.parquet"


@pytest.mark.parametrize("command", ["train", "predict", "evaluate"])
def test_peak_memory_is_flat(logs, log, model_folder, command):
    def peak(data):
        words = {
            "train": [data, "--out", data.stem, *flags(**QUICK | {"epochs": 1})],
            "predict": [model_folder, data, "--out", "scores.parquet"],
            "evaluate": [model_folder, data],
        }
        return peak_bytes(command, *words[command])

    peak(log)  # Compiling a kernel takes more memory than the work does.
    few, many = map(peak, logs)
    print("PEAK", command, few / 1e6, many / 1e6)
    # Keeping even one float32 for each row would be too much.
    assert many - few < 3 * (MANY - FEW) * GROUP_ROWS


def test_one_row_of_long_lists_takes_memory_for_its_own_items_only():
    def peaks(items):
        lists = [list(range(items)), *([n % 7] for n in range(1999))]
        columns = {f"list{n}": lists for n in range(10)} | {"click": [0, 1] * 1000}
        data, out = write(f"{items}.parquet", pa.table(columns)), str(items)
        return (
            peak_bytes("train", data, "--out", out, *flags(**QUICK, tags="list*")),
            peak_bytes("predict", out, data, "--out", f"{items}.csv"),
        )

    peaks(2)  # Compiles the kernels.
    for short, long in zip(peaks(3), peaks(100_000), strict=True):
        assert long - short < 300e6
