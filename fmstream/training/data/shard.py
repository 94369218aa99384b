"""One process's share of the training and validation rows."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fmstream.config import Settings, UpdateSettings
from fmstream.errors import DamagedError, DiskFullError
from fmstream.features.cells import pooled
from fmstream.features.encoder import Audit, Encoded, encode_all
from fmstream.kernels import holdout
from fmstream.kernels.blocks import LABEL, SPLIT_KEY, Block, Renumbering, draw_uniform
from fmstream.kernels.hashed_rows import HashedRows
from fmstream.parallel import in_order
from fmstream.progress import Progress, log
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.sources.dataset import Dataset
from fmstream.state.file import Tensor, TensorFile, write_tensors
from fmstream.state.parameters import Parameters
from fmstream.state.spec import ModelSpec
from fmstream.system import in_units
from fmstream.training.admission import memory_for, slots_in_epoch
from fmstream.training.data.counter import IdCounter, NumberedIds
from fmstream.training.data.digest import RowDigest
from fmstream.training.data.ids import IdCounts, KeyedRows
from fmstream.training.data.rows import Rows, changed_input
from fmstream.training.data.stats import DatasetStats
from fmstream.training.epoch import Epoch

FILES_OF_WEIGHTS = 3  # A checkpoint, its successor and the best epoch may all be on disk.
INDEX_FILE = "index.safetensors"  # Beside the spill: all that a resumed run needs to use it.
SpillChecksum = str | None


def _with_hashes(encoded: Encoded) -> tuple[HashedRows, np.ndarray]:
    """The usable rows, and a hash of each one's features."""
    rows = encoded.usable
    return rows, HashedRows(np.zeros_like(rows.header), rows.codes, rows.lists).hashes()


def _repeats_by_nature(spec: ModelSpec) -> bool:
    """A user meets an item again, in the future too. Holding pairs out whole cost 1.2% there."""
    return (
        spec.objective.counts_events and len(spec.schema.fields) == spec.schema.single_valued == 2
    )


class _Numbered:
    """Hashed rows as blocks. Counting repeats exactly, so a second pass gives the same numbers."""

    def __init__(
        self, hashed: Callable[[], Iterator[HashedRows]], counter: Callable[[], IdCounter]
    ) -> None:
        self._hashed, self._new_counter = hashed, counter
        self.known: NumberedIds | None = None
        self.so_far = self.rows = 0

    @property
    def ids(self) -> NumberedIds:
        assert self.known
        return self.known

    def blocks(self) -> Iterator[Block]:
        counter, known, rows = self._new_counter(), self.known, 0
        for hashed in self._hashed():
            block, rows = hashed.block(counter.number, pooled), rows + hashed.rows
            self.so_far = int(counter.numbered.sum())
            if known and (counter.numbered >= np.diff(known.starts)).any():
                raise changed_input(self.rows)
            yield block
        found = counter.finish()
        if not known:
            self.known, self.rows = found, rows
        elif not np.array_equal(found.keys, known.keys):
            raise changed_input(self.rows)


class Shard:
    def __init__(
        self,
        dataset: Dataset,
        valid: Dataset | None,
        spec: ModelSpec,
        settings: Settings,
        folder: Path,
        progress: Progress,
        number: int = 0,
    ) -> None:
        self._dataset, self._valid, self._spec = dataset, valid, spec
        self._settings, self._folder, self._progress = settings, folder, progress
        self._seed = (settings.seed + 7919 * number) % 2**31
        self._limit = math.inf if settings.spill_limit is None else settings.spill_limit * 1e9
        self.audit, self._digest = Audit(settings.skip_bad_rows), RowDigest()
        self._counter = functools.partial(IdCounter, len(spec.schema.fields), memory_for(settings))
        keeps_one_offs = settings.min_count == 1
        self._own = _Numbered(self._training_rows, lambda: self._counter(keeps_one_offs))
        self._held_ids = self._own
        self.rows = Rows(self._own.blocks, spec.schema, folder / "train")
        self.held: Rows | None = None
        self._slots: tuple[object, object, np.ndarray] = (
            None,
            None,
            np.empty(0),
        )  # The last found.
        self._checksum: SpillChecksum = None

    def _draws(self, first_row: int, rows: int, purpose: int) -> np.ndarray:
        draws = np.empty(rows, np.float32)
        draw_uniform(first_row, rows, 2 * self._seed + purpose + 2, draws)
        return draws

    def _training_rows(self) -> Iterator[HashedRows]:
        """Draws depend on the rows and their order alone, so every copy of a table trains alike."""
        self.audit = Audit(self._settings.skip_bad_rows)
        schema, keep, row = self._spec.schema, self._settings.keep_negatives, 0
        recent = np.zeros(holdout.PLACES * holdout.WORDS, np.uint64)
        for hashed, hashes in encode_all(self._dataset, schema, True, self.audit, _with_hashes):
            if isinstance(self._settings, UpdateSettings):
                self._digest.add(hashed)
            draws = self._draws(row, hashed.rows, 0)
            if not _repeats_by_nature(self._spec):
                # Not the shard's own seed: copies of a row may be in different shards.
                seed, labels = self._settings.seed % 2**31, hashed.header[LABEL]
                holdout.draw_by_features(recent, hashes, labels, hashed.rows, seed, draws)
            hashed.column(SPLIT_KEY)[:] += draws
            first, row = row, row + hashed.rows
            if keep < 1:
                is_kept = self._draws(first, hashed.rows, 1) < keep
                hashed = hashed.where((hashed.column(LABEL) > 0) | is_kept)
            yield hashed

    def scan(self) -> DatasetStats:
        """Read, hash and count every row, into the spill if it fits."""
        stats, memory = DatasetStats(), memory_for(self._settings)

        def observe(block: Block) -> int:
            stats.add(block)
            self._progress.advance(block.rows)
            self._progress.stop_if_asked()
            return FILES_OF_WEIGHTS * min(self._own.so_far * self._spec.slot_size, memory)

        self.rows.fill(self._limit, observe)
        stats.skipped, stats.digest, self._digest = self.audit.skipped, self._digest, RowDigest()
        if not self.rows.spill and self.rows.window_count > 1:
            self._announce_streaming(stats)
        return stats

    def _announce_streaming(self, stats: DatasetStats) -> None:
        cause = f"A spill of {in_units(self.rows.size)} of rows does not fit in {self._folder}"
        if stats.is_sorted_by_label and not self._settings.no_shuffle:
            raise DiskFullError(
                f"{cause}, and the rows are sorted by label, so they cannot be learned unshuffled. "
                "Give a --spill-dir with more room."
            )
        log.warning(
            f"{cause}: streaming the source again in each epoch, shuffled only within windows."
        )

    def checksum(self) -> SpillChecksum:
        """Write the spill's index, by whose checksum `resume` can trust both."""
        if (spill := self.rows.spill) and not self._checksum:
            arrays = self._own.ids._asdict() | {"offsets": spill.offsets}
            tensors = {name: Tensor.of(array) for name, array in arrays.items()}
            about = {"rows": self.rows.count, "size": self.rows.size, "pages": spill.checksum}
            self._checksum = write_tensors(spill.folder / INDEX_FILE, tensors, about)
        return self._checksum

    def _adopt(self, checksum: str) -> bool:
        with contextlib.suppress(FileNotFoundError, DamagedError):
            file = TensorFile(self.rows.folder / INDEX_FILE)
            if file.checksum == checksum:
                count, size, pages = (file.about[key] for key in ("rows", "size", "pages"))
                if self.rows.adopt(count, size, file.array("offsets"), pages):
                    self._own.known = NumberedIds(*map(file.array, NumberedIds._fields))
                    self._checksum = checksum
        return self._checksum is not None

    def resume(self, checksum: SpillChecksum) -> None:
        """Get the rows back in the form that the checkpoint's position refers to."""
        if checksum is None:
            self._limit = -1
        elif self._adopt(checksum):
            log.info("The spill is whole, and is used again.")
            return
        self.scan()
        if checksum and not self.rows.spill and self.rows.window_count > 1:
            raise DiskFullError(
                f"No room in {self._folder} to rebuild the spill that this run began with."
            )

    def _validation_rows(self) -> Iterator[HashedRows]:
        schema, audit = (
            self._spec.schema.with_target(time=None),
            Audit(self._settings.skip_bad_rows),
        )
        if self._valid and self._valid.pieces:
            yield from encode_all(self._valid, schema, True, audit, lambda e: e.usable)
            audit.report()

    def hold_out(self, cutoff: float) -> int:
        """Set the validation rows apart, and count them."""
        ids = self._own.ids

        def newest() -> Iterator[Block]:
            for block in self.rows.blocks(ids.unchanged()):
                yield block.where(block.column(SPLIT_KEY) >= cutoff)

        def observe(block: Block) -> int:
            self._progress.stop_if_asked()
            return 0

        if self.held:
            self.held.close()
        if self._valid:
            self._held_ids = _Numbered(self._validation_rows, lambda: self._counter(True))
        source = self._held_ids.blocks if self._valid else newest
        self.held = Rows(source, self._spec.schema, self._folder / "valid")
        self.held.fill(self._limit, observe)
        return self.held.count

    def id_counts(self) -> IdCounts:
        ids = self._own.ids
        held = np.zeros(len(ids.keys), np.uint32)
        if self.held and not self._valid:
            for block in self.held.blocks(ids.renumbering()):
                block.count_ids(held)
        return IdCounts(ids.keys, ids.counts, held.astype(np.float32), ids.unlisted)

    def _part(self, held: bool) -> tuple[Rows, NumberedIds]:
        return (self.held, self._held_ids.ids) if held and self.held else (self.rows, self._own.ids)

    def rows_for(self, parameters: Parameters, epoch: Epoch) -> tuple[Rows, Renumbering]:
        """The rows of an epoch, and how their numbers become these parameters' slots."""
        rows, ids = self._part(epoch.held)
        if self._slots[:2] != (parameters.vocabulary, rows):
            self._slots = parameters.vocabulary, rows, parameters.vocabulary.slots_of(ids.keys)
        return rows, ids.renumbering(slots_in_epoch(parameters, self._slots[2], epoch))

    def sample(self, count: int, held: bool) -> KeyedRows:
        rows, ids = self._part(held)
        return KeyedRows.of(
            rows.sample(count, self._seed, ids.renumbering()), ids.keys, len(ids.unlisted)
        )

    def validate(self, parameters: Parameters, negatives_kept: float) -> Metrics:
        scorer, metrics = parameters.scorer, Metrics(parameters.spec.objective)

        def score(block: Block) -> Scored:
            return Scored.of(block, scorer.scores(block), negatives_kept)

        if self.held:
            ids = self._held_ids.ids
            slots = slots_in_epoch(parameters, parameters.vocabulary.slots_of(ids.keys), None)
            windows = self.held.windows(None, ids.renumbering(slots))
            threads = self._dataset.threads if self.held.window_count > 1 else 1
            for scored in in_order(lambda window: score(window()), windows, threads):
                metrics.add(scored)
        return metrics

    def close(self) -> None:
        for rows in filter(None, (self.rows, self.held)):
            rows.close()
