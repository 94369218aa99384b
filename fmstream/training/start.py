"""The parameters that a `train` run starts from: its parent's, or fresh ones."""

import functools
from dataclasses import dataclass

from fmstream.config import Settings
from fmstream.state.parameters import Parameters
from fmstream.state.spec import ModelSpec
from fmstream.training.admission import Admission, Layout, lay_out
from fmstream.training.data.ids import IdCounts
from fmstream.training.engine import Engine
from fmstream.training.first_weights import continued_parameters, fresh_parameters
from fmstream.training.parent import Parent
from fmstream.training.trainer import Schedule


@dataclass
class Start:
    """Nothing is worked out until it is needed, as a resumed run may never start over."""

    engine: Engine
    spec: ModelSpec
    schedule: Schedule
    settings: Settings
    parent: Parent[Settings] | None
    ids: IdCounts | None = None

    @functools.cached_property
    def layout(self) -> Layout:
        ids, self.ids = self.ids or self.engine.id_counts(), None
        admission = Admission.of(self.settings, self.schedule.hyperparameters.min_count)
        return lay_out(self.spec, ids, admission, self.parent.parameters() if self.parent else None)

    def parameters(self) -> Parameters:
        used = self.schedule.hyperparameters
        if self.parent:
            return continued_parameters(self.parent.parameters(), self.layout, used)
        return fresh_parameters(self.spec, self.layout, used, self.schedule.mean or 0.0)
