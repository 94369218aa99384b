"""The files of a `train` folder. The user may keep others there, which are never touched."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from fmstream.config import Settings
from fmstream.errors import DamagedError, UsageError
from fmstream.files import write_text
from fmstream.progress import log
from fmstream.records import to_stored
from fmstream.sources.dataset import Dataset, Piece
from fmstream.sources.listing import DataFile
from fmstream.state.file import TensorFile, is_tensor_file
from fmstream.state.saved import MODEL_FILE, STORE_FILE
from fmstream.training.checkpoints import CHECKPOINT_FILE, Fingerprint

RUN_FILE = "run.json"
CONFIG_FILES = ("config.toml", "fmstream-config.toml")  # The second if the user has the first.
CONFIG_MARK = "# Written by fmstream train, which replaces this file unless it is edited: "


@dataclass(frozen=True)
class FinishedRun:
    fingerprint: Fingerprint
    checksum: str  # Of the model.


def _finished_run(out: Path) -> FinishedRun | None:
    try:
        return msgspec.json.decode((out / RUN_FILE).read_bytes(), type=FinishedRun)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


def _marked(config: str) -> str:
    return f"{CONFIG_MARK}{xxhash.xxh3_64_hexdigest(config.encode())}\n{config}"


def config_path(out: Path) -> Path:
    for path in (out / name for name in CONFIG_FILES):
        if not path.exists():
            return path
        text = path.read_text(errors="replace")
        if text == _marked(text.partition("\n")[2]):
            return path
    raise UsageError(f"{path} was edited, and would be replaced. Move it, or give another --out.")


def check_owned(out: Path) -> None:
    """Refuse, before any work, to write where another's file has one of our names."""
    if (out / STORE_FILE).exists():
        raise UsageError(f"{out} is a store, which only `update` writes. Give another --out.")
    is_ours = {
        MODEL_FILE: is_tensor_file,
        CHECKPOINT_FILE: is_tensor_file,
        RUN_FILE: lambda _: _finished_run(out) is not None,
    }
    for name, test in is_ours.items():
        if (path := out / name).exists() and path.stat().st_size and not test(path):
            raise UsageError(
                f"{path} was not written by fmstream, or is damaged, and would be replaced. "
                "Move it, or give another --out."
            )
    if _is_export(out / MODEL_FILE):
        raise UsageError(
            f"{out / MODEL_FILE} is an export, and would be replaced. "
            "Move it, or give another --out."
        )
    config_path(out)


def _is_export(path: Path) -> bool:
    with contextlib.suppress(DamagedError, FileNotFoundError):
        file = TensorFile(path, verify=False)
        return "counts" not in file and "state" not in file
    return False


def without_own_files(dataset: Dataset, out: Path) -> Dataset:
    """The output may lie in a folder of data, and is none of it."""
    names = (MODEL_FILE, CHECKPOINT_FILE, RUN_FILE, *CONFIG_FILES)
    own = {os.path.realpath(out / name) for name in names}

    def is_own(piece: Piece) -> bool:
        path = piece.source.path if isinstance(piece.source, DataFile) else ""
        return path.endswith(names) and os.path.realpath(path) in own

    pieces = [piece for piece in dataset.pieces if not is_own(piece)]
    return dataset.with_pieces(pieces) if 0 < len(pieces) < len(dataset.pieces) else dataset


def is_finished(out: Path, fingerprint: Fingerprint) -> bool:
    run = _finished_run(out)
    if run and not fingerprint.differences(run.fingerprint):
        with contextlib.suppress(DamagedError, FileNotFoundError):
            return bool(TensorFile(out / MODEL_FILE).checksum == run.checksum)
    return False


def mark_finished(out: Path, run: FinishedRun, config: str) -> None:
    path = config_path(out)
    if path.name != CONFIG_FILES[0]:
        log.info(f"{out / CONFIG_FILES[0]} is left as it is. This run's settings are in {path}.")
    write_text(path, _marked(config))
    write_text(out / RUN_FILE, json.dumps(to_stored(run)))
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)


def best_file(out: Path, epoch: int) -> Path:
    return out / f".fmstream-best-{epoch}.safetensors"


def best_files(out: Path) -> list[Path]:
    return list(out.glob(".fmstream-best-*.safetensors"))


def adopt_best(out: Path, epoch: int) -> None:
    """Release 0.1.0 kept its checkpoint's best epoch under a name that users choose too."""
    released = out / f"best-{epoch}.safetensors"
    if (
        released.is_file()
        and is_tensor_file(released)
        and not TensorFile(released).about.keys() - {"design"}
    ):
        released.rename(best_file(out, epoch))


def spill_folder(out: Path, settings: Settings) -> Path:
    """A folder of the run's own, since it is removed with all that is in it."""
    if settings.spill_dir is None:
        return out.absolute() / ".spill"
    name = xxhash.xxh3_64_hexdigest(str(out.resolve()).encode())
    return Path(settings.spill_dir).absolute() / f"fmstream-spill-{name}"


@contextlib.contextmanager
def scratch_folder(out: Path, settings: Settings) -> Iterator[Path]:
    """The spill's folder, which outlives the run only if a checkpoint refers to it."""
    folder, note = spill_folder(out, settings), out / ".spill-dir"
    earlier = Path(note.read_text()) if note.exists() else folder
    for stale in {earlier, out.absolute() / ".spill"} - {folder}:
        if stale.name.startswith(("fmstream-spill-", ".spill")):
            shutil.rmtree(stale, ignore_errors=True)
    shutil.rmtree(folder / "streams", ignore_errors=True)
    if settings.spill_dir:
        write_text(note, str(folder))
    try:
        yield folder
    finally:
        if not (out / CHECKPOINT_FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            for path in (note, *best_files(out)):
                path.unlink(missing_ok=True)
