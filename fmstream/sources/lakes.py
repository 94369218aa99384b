"""Find the tables among folders: those whose log, and not their listing, says what they hold."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from pyarrow import fs

from fmstream.errors import DataError
from fmstream.sources.delta import COPY, Snapshot, read_log

# The folder that each format keeps in a table's root. A table that is two formats is the first.
MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\da-f-]+)(\.gz)?\.metadata\.json(\.gz)?")


class Lake:
    """The tables of one file system. Each log is read once, so a run sees one version of it."""

    def __init__(self, filesystem: fs.FileSystem, scheme: str = "", query: str = "") -> None:
        self.filesystem, self._scheme, self._query = filesystem, scheme, query
        self._formats: dict[str, str | None] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._real_folders: dict[str, str] = {}

    def real_path(self, path: str) -> str:
        """Past any links. A folder is resolved once, for it may hold many files."""
        if self._scheme:
            return path
        if os.path.islink(path):
            return os.path.realpath(path)
        folder, _, name = path.rpartition("/")
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(f"{folder}/").rstrip("/")
        return f"{self._real_folders[folder]}/{name}"

    def roots(self, folder: str, below: Iterable[fs.FileInfo]) -> list[str]:
        """The tables that a folder is in, and those that a listing of it shows."""
        marked = [os.path.dirname(info.path) for info in below if info.base_name in MARKERS]
        above = [str(path) for path in PurePosixPath(folder, "_").parents if path.name]
        return [root for root in dict.fromkeys(marked + above) if self._format(root)]

    def snapshot(self, root: str) -> Snapshot:
        if (name := self._format(root)) != "Delta":
            raise DataError(
                f"{self._scheme}{root} is an Apache {name} table, which cannot be read: "
                f"its files hold deleted rows too. {COPY}"
            )
        if root not in self._snapshots:
            self._snapshots[root] = read_log(root, self._scheme, self._query)
        return self._snapshots[root]

    def _format(self, folder: str) -> str | None:
        if folder not in self._formats:
            found = (name for marker, name in MARKERS.items() if self._has(folder, marker))
            self._formats[folder] = next(found, None)
        return self._formats[folder]

    def _has(self, folder: str, marker: str) -> bool:
        path = f"{folder}/{marker}"
        try:
            if self.filesystem.get_file_info(path).type != fs.FileType.Directory:
                return False
            return marker != "metadata" or any(
                _ICEBERG_METADATA.fullmatch(info.base_name)
                for info in self.filesystem.get_file_info(fs.FileSelector(path))
            )
        except OSError as error:
            # A user may be allowed to read the data, and nothing above it.
            if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
                return False
            raise
