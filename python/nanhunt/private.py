"""Looks up a framework's private names, which any release may move, and says what is lost.

Each framework's `internals.py` lists its names here, and no other file uses one. A path is
`module:attribute.attribute`.
"""

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal, NamedTuple, NoReturn

from nanhunt import runlog
from nanhunt.messages import say

# `nanhunt.watch` and the callbacks, `nanhunt record`, and `with nanhunt.record(...)`.
Mode = Literal["watch", "record", "block"]
# An owner, and the name of its attribute.
Attribute = tuple[Any, str]

_NO_DEFAULT: Any = object()


class Unsupported(RuntimeError):
    """This release of a framework lacks something that nanhunt needs."""


class Limitation(NamedTuple):
    """What stops working if a private name is missing."""

    text: str
    stops: tuple[Mode, ...] = ()
    # `nanhunt record` then still runs, but cannot call a run clean.
    hides_failures: bool = False
    # It concerns few programs, so it is reported only once `PrivateNames.need` is called.
    is_deferred: bool = False


EVERYTHING = Limitation("no step is checked or recorded", ("watch", "record", "block"))
WATCH = Limitation("`watch` and the callbacks check no step", ("watch",))
RECORD = Limitation("`nanhunt record` checks no step", ("record",))
CHECKS = Limitation("only `with nanhunt.record` blocks work", ("watch", "record"))


class PrivateNames:
    def __init__(self, framework: str, title: str, version: str) -> None:
        self.release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.listed: dict[str, Limitation] = {}
        # The message for each limitation that applies.
        self.missing: dict[Limitation, str] = {}
        self._deferred: dict[Limitation, str] = {}
        self._framework = framework
        self._title = f"{title} {version}"

    def refuse_before(self, oldest: tuple[int, int]) -> None:
        if self.release < oldest:
            self.note_missing(
                "is older than {}.{}, which nanhunt needs".format(*oldest), EVERYTHING
            )

    def place(
        self,
        path: str,
        limitation: Limitation = EVERYTHING,
        older: str | None = None,
        of_instances: bool = False,
    ) -> Attribute | None:
        """`older` is the path that earlier releases have instead."""
        self.listed[path] = limitation
        found = locate(path, of_instances) or (locate(older, of_instances) if older else None)
        if found is None:
            self.note_missing(f"has no {path.replace(':', '.')}", limitation)
        return found

    def find(
        self,
        path: str,
        limitation: Limitation = EVERYTHING,
        default: Any = _NO_DEFAULT,
        older: str | None = None,
    ) -> Any:
        """The object at the path. If that is missing: the default, or a stub that raises."""
        place = self.place(path, limitation, older)
        if place is not None:
            return getattr(*place)
        return self._refusal(limitation) if default is _NO_DEFAULT else default

    def getter(
        self,
        path: str,
        limitation: Limitation = EVERYTHING,
        default: Any = _NO_DEFAULT,
        older: str | None = None,
    ) -> Callable[[Any], Any]:
        """Reads the path's last attribute from an instance, which may lack it given a default."""
        place = self.place(path, limitation, older, of_instances=True)
        if place is None:
            return self._refusal(limitation) if default is _NO_DEFAULT else lambda owner: default
        if default is _NO_DEFAULT:
            return attrgetter(place[1])
        return lambda owner: getattr(owner, place[1], default)

    def later(
        self, look_up: Callable[..., Any], path: str, limitation: Limitation, *default: Any
    ) -> Callable[[], Any]:
        """Defers `find` or `getter`, for a module that only the program should import."""
        self.listed[path] = limitation
        return functools.cache(lambda: look_up(path, limitation, *default))

    def note_missing(self, problem: str, limitation: Limitation) -> None:
        sentence = f"{self._title} {problem}, so {limitation.text}"
        if limitation.is_deferred:
            self._deferred.setdefault(limitation, sentence)
        else:
            self._tell(sentence, limitation)

    def need(self, limitation: Limitation) -> None:
        if limitation in self._deferred:
            self._tell(self._deferred[limitation], limitation)

    def _tell(self, sentence: str, limitation: Limitation) -> None:
        if limitation in self.missing:
            return
        # After EVERYTHING, say no more. It is printed, since many programs filter warnings.
        if self.has(EVERYTHING):
            say(f"nanhunt: {sentence}")
        self.missing[limitation] = sentence
        if limitation.hides_failures:
            runlog.note_blind(sentence, self._framework)

    def has(self, limitation: Limitation) -> bool:
        """Whether all the names that are listed with this limitation were found."""
        return limitation not in self.missing and limitation not in self._deferred

    def require(self, mode: Mode) -> None:
        for limitation, sentence in self.missing.items():
            if mode in limitation.stops:
                raise Unsupported(sentence)

    def notes(self, *needed: Limitation) -> list[str]:
        """The messages, as notes for a trace, whose reader has not seen the training's output."""
        told = {x: self._deferred[x] for x in needed if x in self._deferred} | self.missing
        return [f"{sentence}." for sentence in told.values()]

    def _refusal(self, limitation: Limitation) -> Any:
        sentence = self.missing[limitation]

        # A class, since it may be a base or be given to `isinstance`.
        class Missing:
            def __init__(self, *args: Any, **kwargs: Any) -> NoReturn:
                raise Unsupported(sentence)

        return Missing


def locate(path: str, of_instances: bool = False) -> Attribute | None:
    module, _, attributes = path.partition(":")
    parents, _, name = attributes.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{parents}")
    except (ImportError, AttributeError):
        return None
    exists = hasattr(owner, name) or (of_instances and _methods_use(owner, name))
    return (owner, name) if exists else None


def _methods_use(owner: Any, name: str) -> bool:
    """Whether a class's methods use the name, since it does not list its instances' attributes."""
    members = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any(name in method.__code__.co_names for method in filter(inspect.isfunction, methods))
