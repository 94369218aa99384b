"""Turn the fields of a settings class into a command's flags."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fmstream.config import Names, Reading, flag_of, kind_of

Command = Callable[..., None]


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind, text, metavar = kind_of(field), field.metadata["help"], field.metadata["metavar"]
    choices = typing.get_args(kind)
    if choices and kind != Names:
        kind, metavar = str, "|".join(choices)
    if field.default:
        text += f" Default: {field.default}."
    option = typer.Option(
        flag_of(field.name), help=text, metavar=metavar or None, show_default=False
    )
    annotation = Annotated[(list[str] if kind == Names else kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def split_names(values: list[str] | None) -> list[str]:
    return [name for value in values or () for name in value.split(",")]


def with_flags(settings: type[Reading]) -> Callable[[Command], Command]:
    """The command gets the flags that were given as its `**` argument."""
    fields = settings.options()
    # A class's own settings say most about the command, so they come before inherited ones.
    owners = [inspect.get_annotations(kind) for kind in settings.__mro__]
    ordered = [field for owner in owners for field in fields if field.name in owner]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            for field in fields:
                if values[field.name] is None or values[field.name] == []:
                    del values[field.name]
                elif field.metadata["metavar"] == "COLS":
                    values[field.name] = split_names(values[field.name])
            command(**values)

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, ordered)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
