"""Python stacks: captured cheaply for every op, and described only when a trace is written."""

import inspect
import itertools
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

# Innermost first: the identity of a code object, then the offset of its instruction, and so on.
Stack = tuple[int, ...]

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep
_MAX_FRAMES = 96


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), PACKAGE_FOLDER]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


@cache
def is_user_file(file: str, framework_folder: str | None = None) -> bool:
    if file.startswith("<"):
        # Notebook cells, `python -c` and the prompt are the user's; frozen modules are not.
        return not file.startswith("<frozen")
    if framework_folder is not None and file.startswith(framework_folder):
        return False
    path = os.path.realpath(file)
    installed = {"site-packages", "dist-packages"}.intersection(Path(path).parts)
    return not installed and not path.startswith(_library_folders())


class Line(NamedTuple):
    """A frame that is known only by its place in a file."""

    file: str
    number: int
    function: str
    columns: tuple[int, int] | None


# Maps a frame of generated code to the lines of the source that it was generated from.
Expansion = Callable[[FrameType], Iterable[Line]]


class StackTable:
    """Captures stacks, leaving out nanhunt's frames and the code for which `is_hidden` holds."""

    def __init__(
        self,
        framework_folder: str,
        is_hidden: Callable[[CodeType], bool],
        expansion_of: Callable[[CodeType], Expansion | None] = lambda code: None,
    ) -> None:
        self._expansion_of = expansion_of
        self._framework_folder = framework_folder
        self._is_hidden = is_hidden
        # Keyed by identity, because hashing a code object reads all of it.
        self._codes: dict[int, CodeType] = {}
        self._shown: dict[int, bool | Expansion] = {}
        self._line_keys: dict[Line, int] = {}
        self._lines: dict[int, Line] = {}
        self._stacks: dict[Stack, Stack] = {}

    def capture(
        self, frame: FrameType | None, stop: FrameType | None = None, beyond: Stack = ()
    ) -> Stack:
        """The frames from `frame` outward. At `stop` the walk ends, and `beyond` is appended."""
        entries: list[int] = []
        while frame is not None and frame is not stop:
            key = id(frame.f_code)
            shown = self._shown.get(key)
            if shown is None:
                shown = self._add_code(frame.f_code)
            if shown is True:
                entries += (key, frame.f_lasti)
            elif shown:
                entries += (item for line in shown(frame) for item in (self._key_of(line), 0))
            frame = frame.f_back
        stack = (tuple(entries) + (() if frame is None else beyond))[: 2 * _MAX_FRAMES]
        return self._stacks.setdefault(stack, stack)

    def _add_code(self, code: CodeType) -> bool | Expansion:
        self._codes[id(code)] = code
        hidden = code.co_filename.startswith(PACKAGE_FOLDER) or self._is_hidden(code)
        self._shown[id(code)] = self._expansion_of(code) or not hidden
        return self._shown[id(code)]

    def _key_of(self, line: Line) -> int:
        if line not in self._line_keys:
            code = _position.__code__.replace(co_filename=line.file, co_name=line.function)
            self._codes[id(code)], self._lines[id(code)] = code, line
            self._line_keys[line] = id(code)
        return self._line_keys[line]

    def files(self, stack: Stack) -> list[str]:
        return [self._codes[key].co_filename for key in stack[::2]]

    def functions(self, stack: Stack) -> list[str]:
        return [self._codes[key].co_name for key in stack[::2]]

    def describe(self, key: int, instruction: int) -> dict[str, Any]:
        """One entry of the trace's `frames`."""
        code = self._codes[key]
        line, end_line, begin, end = _position(code, instruction)
        if known := self._lines.get(key):
            line = end_line = known.number
            begin, end = known.columns or (None, None)
        frame = describe_line(code.co_filename, line, code.co_name, self._framework_folder)
        if "code" in frame:
            length = len(frame["code"].encode(errors="replace"))
            end = end if end_line == line else length
            if begin is not None and end is not None and begin < end <= length:
                frame["columns"] = [begin, end]
        return frame


def describe_line(
    file: str, line: int, function: str, framework_folder: str | None = None
) -> dict[str, Any]:
    """One entry of the trace's `frames`, without columns."""
    frame: dict[str, Any] = {
        "file": os.path.abspath(file) if os.path.exists(file) else file,
        "line": line,
        "function": function,
    }
    # Notebooks register their cells with linecache.
    text = linecache.getline(file, line).rstrip()
    if text:
        frame["code"] = text
    if not is_user_file(file, framework_folder):
        frame["user"] = False
    return frame


def _position(code: CodeType, instruction: int) -> tuple[int, int | None, int | None, int | None]:
    """The first line, last line, first column and end column of an instruction."""
    if hasattr(code, "co_positions"):
        positions = itertools.islice(code.co_positions(), max(instruction, 0) // 2, None)
        line, end_line, begin, end = next(positions)
        return line or code.co_firstlineno, end_line, begin, end
    for start, stop, line in code.co_lines():
        if start <= instruction < stop and line is not None:
            return line, None, None, None
    return code.co_firstlineno, None, None, None


def local_variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A frame's variables, without keeping them alive.

    Before Python 3.13, reading `f_locals` leaves a copy of the variables in the frame. That copy
    would keep a tensor's memory after the program has deleted the tensor, so it is emptied here.
    """
    copy, code, own = frame.f_locals, frame.f_code, dict[str, Any]()
    variables = list(copy.items())
    # A debugger, or the program through `locals()`, may be using the same copy.
    is_unshared = sys.getrefcount(copy) == sys.getrefcount(own) + 1 and sys.gettrace() is None
    if type(copy) is dict and code.co_flags & inspect.CO_OPTIMIZED and is_unshared:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return variables


def user_variables(frame: FrameType | None) -> list[tuple[str, Any]]:
    """The variables that the user's code can see from `frame` outward, innermost first."""
    variables: list[tuple[str, Any]] = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            variables += [*local_variables(frame), *frame.f_globals.items()]
        frame = frame.f_back
    named = (entry for entry in variables if not str(entry[0]).startswith(("__", "@")))
    # Private names go last, so a value is called by a public name if it has one.
    return sorted(named, key=lambda entry: str(entry[0]).startswith("_"))
