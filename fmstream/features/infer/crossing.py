"""The names in `--cross A:B`, which may hold colons themselves."""

from collections.abc import Callable


def crossed_names(spec: str, is_column: Callable[[str], bool]) -> list[str]:
    """Each name is the longest run of parts that is a column, short of the whole."""
    parts, names = spec.split(":"), []
    longest = len(parts) - 1
    while parts:
        runs = range(min(longest, len(parts)), 1, -1)
        length = next((n for n in runs if is_column(":".join(parts[:n]))), 1)
        names.append(":".join(parts[:length]))
        parts = parts[length:]
    return names
