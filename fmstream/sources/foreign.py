"""Files that fmstream does not read, named by their first bytes."""

import re

from fmstream.errors import DataError

_CONVERT, _UNPACK = "Save it as Parquet or CSV.", "Unpack it."
_KINDS = [
    (re.compile(start, re.DOTALL), kind)
    for start, kind in (
        (rb"PAR1\x15", "Parquet, which is not read when packed or under another --format."),
        (rb"ORC.{0,64}[\0-\x08]", f"an ORC file. {_CONVERT}"),
        (rb"Obj\x01", f"an Avro file. {_CONVERT}"),
        (rb"ARROW1\0|FEA1.{0,64}\0", f"a Feather (Arrow IPC) file. {_CONVERT}"),
        (rb"\xff{4}..\0\0", f"an Arrow IPC stream. {_CONVERT}"),
        (rb"SQLite format 3\0", f"an SQLite database. {_CONVERT}"),
        (rb".{8}DUCK.\0", f"a DuckDB database. {_CONVERT}"),
        (rb"\xd0\xcf\x11\xe0", f"an Excel workbook or another Office file. {_CONVERT}"),
        (rb"\x89HDF", f"an HDF5 file. {_CONVERT}"),
        (rb"\x93NUMPY", f"a NumPy array. {_CONVERT}"),
        (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][c\]}(]", f"a Python pickle. {_CONVERT}"),
        (rb"RD[XA][23]\n|X\n\0\0\0", f"an R data file. {_CONVERT}"),
        (rb"SEQ\x06", f"a Hadoop sequence file. {_CONVERT}"),
        (rb"<stata_dta>", f"a Stata file. {_CONVERT}"),
        (rb"%PDF-", "a PDF document."),
        (rb"\x89PNG|\xff\xd8\xff", "an image."),
        (rb".{257}ustar[\0 ]", f"a tar archive. {_UNPACK}"),
        (rb"7z\xbc\xaf", f"a 7z archive. {_UNPACK}"),
        (rb"Rar!\x1a", f"a RAR archive. {_UNPACK}"),
        (rb"PK\x03\x04|\x1f\x8b", f"compressed twice. {_UNPACK}"),
        (rb"\xff\x06\0\0sNaPpY", f"compressed with Snappy. {_UNPACK}"),
        (rb"\x89LZO", f"compressed with LZO. {_UNPACK}"),
        (rb"version https://git-lfs", "a Git LFS pointer. Fetch the data with git lfs pull."),
        (rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html)", f"XML or HTML. {_CONVERT}"),
        (rb"(?i)(?:%[^\n]*\n|\s)*+@relation\s", f"an ARFF file. {_CONVERT}"),
        (
            rb"(?:\xef\xbb\xbf)?\s*\[\s*[\[{]",
            "a JSON array. Save it as JSON Lines, with one object on each line.",
        ),
        (
            rb"(?:\xef\xbb\xbf)?\s*\{[ \t]*\r?\n",
            "JSON on several lines. Save it as JSON Lines, with one object on each line.",
        ),
    )
]


def refuse_foreign(name: str, head: bytes) -> None:
    for start, kind in _KINDS:
        if start.match(head):
            raise DataError(f"{name} is {kind}")
