"""Model families. Each name in `config.ModelName` is a module here, with a FAMILY."""

import importlib

from fmstream.models.base import Family


def family_named(name: str) -> type[Family]:
    family: type[Family] = importlib.import_module(f"{__name__}.{name}").FAMILY
    return family
