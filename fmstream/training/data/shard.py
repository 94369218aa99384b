"""One process's share of the training and validation rows."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fmstream.config import Settings, UpdateSettings
from fmstream.errors import DiskFullError
from fmstream.features.encoder import Audit, encode_all
from fmstream.kernels.blocks import LABEL, SPLIT_KEY, Block, draw_uniform
from fmstream.parallel import in_order
from fmstream.progress import Progress, log
from fmstream.scoring.metrics import Metrics, Scored
from fmstream.sources.dataset import Dataset
from fmstream.state.scorer import Scorer
from fmstream.state.spec import ModelSpec
from fmstream.system import in_units
from fmstream.training.data.digest import RowDigest
from fmstream.training.data.rows import Rows
from fmstream.training.data.stats import DatasetStats

FILES_OF_WEIGHTS = 3  # A checkpoint, its successor and the best epoch may all be on disk.
SpillChecksum = list[str] | None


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
        self.rows = Rows(self._training_blocks, spec.schema, folder / "train")
        self.held: Rows | None = None

    def _draws(self, first_row: int, rows: int, purpose: int) -> np.ndarray:
        draws = np.empty(rows, np.float32)
        draw_uniform(first_row, rows, 2 * self._seed + purpose + 2, draws)
        return draws

    def _training_blocks(self) -> Iterator[Block]:
        """Draws depend on a row's position alone, so every copy of a table trains alike."""
        self.audit = Audit(self._settings.skip_bad_rows)
        schema, keep, row = self._spec.schema, self._settings.keep_negatives, 0
        for block in encode_all(self._dataset, schema, True, self.audit, lambda e: e.usable):
            if isinstance(self._settings, UpdateSettings):
                self._digest.add(block)
            block.column(SPLIT_KEY)[:] += self._draws(row, block.rows, 0)
            first, row = row, row + block.rows
            if keep < 1:
                block = block.where(
                    (block.column(LABEL) > 0) | (self._draws(first, block.rows, 1) < keep)
                )
            yield block

    def scan(self) -> DatasetStats:
        """Read and hash every row, into the spill if it fits."""
        stats = DatasetStats(len(self._spec.schema.fields))

        def observe(block: Block) -> int:
            stats.add(block)
            self._progress.advance(block.rows)
            self._progress.stop_if_asked()
            slots = min(stats.distinct.sum(), 1 << (self._settings.bits or 31))
            return int(FILES_OF_WEIGHTS * slots * self._spec.slot_size)

        self.rows.reuse(None)
        self.rows.fill(self._limit, observe)
        stats.skipped, stats.digest, self._digest = self.audit.skipped, self._digest, RowDigest()
        if not self.rows.spill and self.rows.window_count > 1:
            self._announce_streaming(stats)
        return stats

    def _announce_streaming(self, stats: DatasetStats) -> None:
        cause = f"A spill of {in_units(self.rows.size)} does not fit in {self._folder}"
        if stats.is_sorted_by_label and not self._settings.no_shuffle:
            raise DiskFullError(
                f"{cause}, and the rows are sorted by label, so they cannot be learned unshuffled. "
                "Give a --spill-dir with more room."
            )
        log.warning(
            f"{cause}: streaming the source again in each epoch, shuffled only within windows."
        )

    @property
    def checksum(self) -> SpillChecksum:
        return self.rows.spill.checksum if self.rows.spill else None

    def resume(self, checksum: SpillChecksum) -> None:
        """Get the rows back in the form that the checkpoint's position refers to."""
        if checksum is None:
            self._limit = 0
        elif self.rows.reuse(checksum):
            log.info("The spill is whole, and is used again.")
            return
        self.scan()
        if checksum and not self.rows.spill and self.rows.window_count > 1:
            raise DiskFullError(
                f"No room in {self._folder} to rebuild the spill that this run began with."
            )

    def hold_out(self, cutoff: float) -> int:
        """Set the validation rows apart, and count them."""

        def given() -> Iterator[Block]:
            schema = self._spec.schema.with_target(time=None)
            audit = Audit(self._settings.skip_bad_rows)
            if self._valid and self._valid.pieces:
                yield from encode_all(self._valid, schema, True, audit, lambda e: e.usable)
                audit.report()

        def newest() -> Iterator[Block]:
            return (block.where(block.column(SPLIT_KEY) >= cutoff) for block in self.rows.blocks())

        def observe(block: Block) -> int:
            self._progress.stop_if_asked()
            return 0

        if self.held:
            self.held.close()
        self.held = Rows(
            given if self._valid else newest, self._spec.schema, self._folder / "valid"
        )
        self.held.reuse(None)
        self.held.fill(self._limit, observe)
        return self.held.count

    def rows_of(self, held: bool) -> Rows:
        return self.held if held and self.held else self.rows

    def sample(self, rows: int, held: bool) -> Block:
        return self.rows_of(held).sample(rows, self._seed)

    def validate(self, scorer: Scorer, negatives_kept: float) -> Metrics:
        def score(block: Block) -> Scored:
            return Scored.of(block, scorer.scores(block), negatives_kept)

        metrics = Metrics(scorer.spec.objective)
        if self.held:
            threads = self._dataset.threads if self.held.window_count > 1 else 1
            for scored in in_order(
                lambda window: score(window()), self.held.windows(None), threads
            ):
                metrics.add(scored)
        return metrics

    def close(self) -> None:
        for rows in filter(None, (self.rows, self.held)):
            rows.close()
