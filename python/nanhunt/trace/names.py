"""Names for a trace's inputs and outputs, no two of which may be the same."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern may leave out the beginning of a path: "recall" matches "result.recall"."""
    return any(fnmatchcase(name, start + text) for text in patterns for start in ("", "*[./]"))
