"""What training minimises. Each name in `config.LossName` is a module here, with an OBJECTIVE."""

import importlib

from fmstream.objectives.base import Objective


def objective_named(name: str) -> Objective:
    objective: Objective = importlib.import_module(f"{__name__}.{name}").OBJECTIVE
    return objective
