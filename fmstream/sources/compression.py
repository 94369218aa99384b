"""A file's content, whatever it is compressed with."""

import contextlib
import lzma
import re
import zipfile
from collections.abc import Iterator

import pyarrow as pa

from fmstream.errors import DataError
from fmstream.sources.listing import DataFile

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)|(?P<zip>PK\x03\x04|PK\x05\x06)"
)
_DOCUMENTS = {
    "xl/workbook.xml": "an Excel workbook",
    "xl/workbook.bin": "an Excel workbook",
    "content.xml": "an OpenDocument file",
}


def codec_of(file: DataFile) -> str | None:
    with file.open() as source:
        match = _MAGIC.match(source.read(10))
    return match.lastgroup if match else None


def _only_member(name: str, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    for member, document in _DOCUMENTS.items():
        if member in archive.namelist():
            raise DataError(f"{name} is {document}. Save it as CSV or Parquet.")
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not re.search(r"(^|/)(\.[^./]|__MACOSX/)", member.filename)
    ]
    if len(members) != 1:
        raise DataError(f"{name} is a zip archive of {len(members)} files, not of one. Unpack it.")
    if members[0].flag_bits & 1:
        raise DataError(f"{name} is a zip archive with a password. Unpack it.")
    return members[0]


@contextlib.contextmanager
def decompressed(name: str, source: pa.NativeFile, codec: str | None) -> Iterator[pa.NativeFile]:
    if codec == "zip":
        with zipfile.ZipFile(source) as archive, archive.open(_only_member(name, archive)) as inner:
            yield pa.PythonFile(inner, "r")
    elif codec == "xz":
        with lzma.open(source) as unpacked:
            yield pa.PythonFile(unpacked, "r")
    else:
        yield pa.CompressedInputStream(source, codec) if codec else source
