"""The user's lines and modules behind the nodes of a graph."""

import linecache
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from nanhunt.torch import internals
from nanhunt.trace.source import Expansion, Line, local_variables

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)\n(?:(.*)\n( *[~^]+)$)?', re.MULTILINE)
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")
# As Dynamo names a local or a global variable.
_VARIABLE = re.compile(r"([LG])\['(\w+)'\]")


def lines_of(node: Node | None) -> list[Line]:
    """A node's source lines, innermost first. Dynamo keeps them only as the text of a traceback."""
    return _parse((node and node.stack_trace) or "")


@lru_cache(maxsize=4096)
def _parse(traceback: str) -> list[Line]:
    lines = []
    for file, number, function, shown, marks in _FRAME.findall(traceback):
        text, columns = linecache.getline(file, int(number)), None
        if marks and text.isascii() and text.strip() == shown.strip():
            shift = _indent(text) - _indent(shown)
            columns = _indent(marks) + shift, len(marks) + shift
        lines.append(Line(file, int(number), function, columns))
    return lines[::-1]


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def function_name(name: str) -> str:
    """The user's name of a function. Dynamo renames the rest of it after a graph break."""
    return _RESUMED.sub(r"\1", name)


def expansion_of(code: CodeType) -> Expansion | None:
    """For code that runs a graph: a function from a frame to its current node's source lines."""
    if code is Interpreter.run_node.__code__:
        return lambda frame: lines_of(dict(local_variables(frame)).get(code.co_varnames[1]))
    if not code.co_filename.startswith("<eval_with_key>"):
        return None
    lines: dict[str, list[Line]] = {}

    def find(frame: FrameType) -> list[Line]:
        if not lines and isinstance(graph := dict(local_variables(frame)).get("self"), GraphModule):
            lines.update((node.name, lines_of(node)) for node in graph.graph.nodes)
        name = re.match(r"\s*(\w*)", linecache.getline(code.co_filename, frame.f_lineno))
        return lines.get(name[1] if name else "", [])

    return find


def compiled_frame(frame: FrameType) -> FrameType:
    """The nearest frame that Dynamo has rewritten to call a graph."""
    found: FrameType | None = frame
    while found and not any(name.startswith("__compiled_fn") for name in found.f_code.co_names):
        found = found.f_back
    return found or frame


def module_paths(node: Node) -> list[str]:
    """The node's modules, outermost first, as Dynamo's paths such as `L['self'].head`."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def variables_of(paths: Iterable[str], frame: FrameType) -> dict[str, Any]:
    """The variables from which those paths start."""
    scopes = {"L": dict(local_variables(frame)), "G": frame.f_globals}
    starts = filter(None, map(_VARIABLE.search, paths))
    return {start[0]: scopes[start[1]].get(start[2]) for start in starts}


def module_at(path: str, variables: Mapping[str, Any]) -> torch.nn.Module | None:
    start = _VARIABLE.search(path)
    item = variables.get(start[0]) if start else None
    for name in re.findall(r"[\w-]+", path[start.end() :] if start else ""):
        item = item if name == "__dict__" else _member(item, name)
    return item if isinstance(item, torch.nn.Module) else None


def _member(item: Any, name: str) -> Any:
    """An item or attribute, found without running any of the program's code."""
    if type(item) in (list, tuple):
        return item[int(name)] if name.isdigit() and int(name) < len(item) else None
    if isinstance(item, dict):
        return dict.get(item, name)
    children = internals.module_tables(item)[2] if internals.is_initialised(item) else {}
    return children[name] if name in children else getattr(item, "__dict__", {}).get(name)
