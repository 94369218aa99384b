"""What a Delta table's log says, through the `deltalake` library."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow as pa

from fmstream.errors import DataError, ReadError, require_extra
from fmstream.sources.batch import key_of
from fmstream.sources.tables import flat_names

# Reader features under which a live file means what plain Parquet means. The first two do so
# only while they are not in use.
KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
COPY = "Export its rows as plain Parquet, or pass a reader of them to the Python interface."

Constants = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A table at one version."""

    root: str  # Within the file system.
    uri: str
    options: dict[str, str]
    version: int
    # Each live file, oldest first, with its partition values, and nulls for columns it may lack.
    files: dict[str, Constants]

    def has_removed(self, path: str) -> bool:
        return path.startswith(f"{self.root}/") and path not in self.files

    def appended(self) -> set[str]:
        """The files that came after the last commit that may have rewritten rows."""
        with _opened(self.uri, self.options) as table:
            for commit in table.history():
                if commit["version"] <= self.version and not _only_appends(commit):
                    table.load_as_version(commit["version"])
                    return self.files.keys() - _live_files(table, self.root).keys()
        return set()


def read_log(root: str, scheme: str, query: str) -> Snapshot:
    """`query` holds the options of an S3 URI, as Arrow spells them."""
    uri, given, options = scheme + root, dict(parse_qsl(query)), {}
    if "region" in given:
        options["aws_region"] = given["region"]
    if endpoint := given.get("endpoint_override"):
        url = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint_url": url, "aws_allow_http": "true"}
    with _opened(uri, options) as table:
        if feature := _unreadable_feature(table):
            raise DataError(f"{uri} is a Delta table with {feature}, which cannot be read. {COPY}")
        return Snapshot(root, uri, options, table.version(), _live_files(table, root))


@contextlib.contextmanager
def _opened(uri: str, options: dict[str, str]) -> Iterator[Any]:
    require_extra("delta", f"{uri} is a Delta table, and reading it", "deltalake")
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        yield DeltaTable(uri, storage_options=options)
    except (DeltaError, OSError) as error:
        kind = DataError if isinstance(error, DeltaError) else ReadError
        cause = " ".join(str(error).split())
        raise kind(f"The log of the Delta table {uri} cannot be read: {cause}") from None


def _unreadable_feature(table: Any) -> str | None:
    features = set(table.protocol().reader_features or ())
    if unknown := features - KNOWN_FEATURES:
        return f"the feature {min(unknown)}"
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if "deletionVectors" in features and any(part.num_rows for part in table.deletion_vectors()):
        return "deletion vectors"
    return None


def _live_files(table: Any, root: str) -> dict[str, Constants]:
    schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    names = (name for field in schema for name in flat_names(field.name, field.type))
    nulls = tuple((key_of(name), None) for name in names if name not in keys)
    actions = pa.table(table.get_add_actions(flatten=True))
    if not actions.num_rows:
        return {}
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    values = {
        key_of(key): actions[f"partition.{key}"].cast(pa.string()).fill_null("").to_pylist()
        for key in keys
    }
    files: dict[str, Constants] = {}
    for place, path in enumerate(actions["path"].to_pylist()):
        if path.startswith("/") or ":/" in path:
            raise DataError(f"The Delta table {root} has files elsewhere, as a clone has. {COPY}")
        partition = tuple((key, column[place]) for key, column in values.items())
        files[f"{root}/{unquote(path)}"] = partition + nulls
    return files


def _only_appends(commit: dict[str, Any]) -> bool:
    operation, parameters = commit.get("operation", ""), commit.get("operationParameters") or {}
    mode = parameters.get("mode") or parameters.get("outputMode")
    is_append = operation in ("WRITE", "STREAMING UPDATE") and mode == "Append"
    return is_append or operation.startswith("VACUUM")
