"""Where an output file goes, here or on S3, and the one guard on what it may replace."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyarrow import fs

from fmstream.errors import FmstreamError, UsageError, refuse_credentials
from fmstream.files import is_stream, is_uri
from fmstream.sources.listing import list_files
from fmstream.state.file import TensorFile
from fmstream.state.saved import MODEL_FILE, STORE_FILE

# What `train` and `update` keep in their folders. Other files there are the user's.
KEPT = (
    MODEL_FILE,
    STORE_FILE,
    "checkpoint.safetensors",
    "best-*.safetensors",
    ".fmstream-best-*.safetensors",
    "run.json",
    "config.toml",
    "fmstream-config.toml",
    ".lock",
    ".spill*",
    "versions",
)


def name_of(out: str | os.PathLike[str]) -> str:
    """The file's name as it was given, which decides its format."""
    text = os.fspath(out)
    if is_uri(text):
        text = text.partition("?")[0]
    return Path(text).name


@contextlib.contextmanager
def destination(
    out: str | os.PathLike[str], inputs: Sequence[str] = (), model: TensorFile | None = None
) -> Iterator[Path]:
    """The local path to write `out` at. Refused if that would replace an input or a model."""
    out = os.fspath(out)
    refuse_credentials(out)
    if out.startswith("s3://"):
        with _uploaded(out, inputs) as path:
            yield path
    elif is_uri(out):
        raise UsageError(f"{out}: only local paths, and s3:// URIs given as text, can be written.")
    else:
        # Past its links, so that they stay and point at the new file.
        path = Path(os.path.realpath(out))
        if path.is_dir() or out.endswith("/"):
            raise UsageError(f"{out} is a folder; name a file to write.")
        if reason := _protection(path, inputs, model):
            raise UsageError(f"{out} is {reason}, and would be replaced. Give another name.")
        if path.is_file() and not os.access(path, os.W_OK):
            raise FmstreamError(f"{out} is write-protected.")
        yield Path(out) if is_stream(Path(out)) else path


def _protection(path: Path, inputs: Sequence[str], model: TensorFile | None) -> str | None:
    """Why the file at this real path must stay, if it must."""
    for entry in (path, *path.parents):
        if any(map(entry.match, KEPT)) and _is_managed(entry.parent):
            return f"one of the files that fmstream keeps in {entry.parent}"
    if not path.is_file():
        return None
    status = path.stat()
    if model and any(os.path.samestat(status, other) for other in _files_of_model(model)):
        return "the model itself, or one of its files"
    for location in inputs:
        if _is_read_from(location, path):
            return "one of the inputs"
    return None


def _is_managed(folder: Path) -> bool:
    """Whether this is a store, or the folder of a finished or unfinished `train`."""
    if (folder / STORE_FILE).exists() or (folder / "checkpoint.safetensors").exists():
        return any((folder / name).exists() for name in (".lock", MODEL_FILE))
    return (folder / "run.json").exists() and (folder / MODEL_FILE).exists()


def _files_of_model(model: TensorFile) -> Iterator[os.stat_result]:
    """By identity, which a hard link shares."""
    yield model.status
    paths, folder = [model.path], model.path.parent
    if _is_managed(folder):
        for pattern in (*KEPT, "versions/*"):
            paths += folder.glob(pattern)
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield path.stat()


def _is_read_from(location: str, path: Path) -> bool:
    if location == "-":
        return os.path.samestat(path.stat(), os.fstat(0))
    if is_uri(location):
        return False
    source = Path(location).expanduser()
    if source.is_dir() and any(map(source.samefile, path.parents)):
        return True
    if source.exists() and not source.is_dir():
        return source.samefile(path)
    return any(path.samefile(file.path) for file in list_files(location))


@contextlib.contextmanager
def _uploaded(uri: str, inputs: Sequence[str]) -> Iterator[Path]:
    """Written here first, since S3 would publish what a failed run had sent so far."""
    key, mark, options = uri.removeprefix("s3://").partition("?")
    bucket = key.partition("/")[0]
    folder, _, name = key.rpartition("/")
    if not bucket or not folder or not name:
        raise UsageError(f"{uri} is a folder; name a file to write.")
    filesystem, _ = fs.FileSystem.from_uri(f"s3://{bucket}{mark}{options}")
    if filesystem.get_file_info(bucket).type == fs.FileType.NotFound:
        raise UsageError(f"{uri}: there is no bucket '{bucket}'.")
    found = filesystem.get_file_info(key).type
    if found == fs.FileType.Directory:
        raise UsageError(f"{uri} is a folder; name a file to write.")
    if found == fs.FileType.File:
        for location in filter(is_uri, inputs):
            prefix = location.removeprefix("s3://").partition("?")[0].rstrip("/") + "/"
            if key.startswith(prefix) or key in (file.path for file in list_files(location)):
                raise UsageError(
                    f"{uri} is one of the inputs, and would be replaced. Give another name."
                )
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        yield path
        # A large ONNX graph has its weights in a file beside it, which must be there first.
        companions = [other for other in Path(scratch).iterdir() if other != path]
        for written in (*companions, path):
            fs.copy_files(
                str(written), f"{folder}/{written.name}", destination_filesystem=filesystem
            )
