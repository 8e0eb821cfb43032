"""The expressions of one statement, as docs/trace-format.md lists them."""

import ast
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanhunt.trace.scopes import Scope

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.MatMult: "@",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.USub: "neg",
    ast.Invert: "~",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_PRIMARIES = (ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Constant)
_Node = ast.expr | ast.stmt


class Expressions:
    """A statement's syntax tree as a list. Each entry follows its arguments; the root is last."""

    def __init__(self, statement: ast.stmt, lines: Sequence[bytes], scope: Scope) -> None:
        self.entries: list[dict[str, Any]] = []
        self._statement = statement
        self._lines = lines
        self._starts = [0, *itertools.accumulate(map(len, lines))]
        self._scope = scope
        self._calls: dict[int, _Node] = {}
        self._add(statement)

    def calls_at(self, line: int, columns: Sequence[int] | None) -> list[int]:
        """The calls and operators that Python reports at this place; without columns, all."""
        return [
            number
            for number, node in self._calls.items()
            if columns is None or self._is_at(node, line, *columns)
        ]

    def _is_at(self, node: _Node, line: int, begin: int, end: int) -> bool:
        starts = [(node.lineno, node.col_offset)]
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            # In a chain over several lines, a call is placed at its method's name.
            starts.append((method.end_lineno or 0, (method.end_col_offset or 0) - len(method.attr)))
        line_end = len(self._lines[line - self._statement.lineno].rstrip())
        own_end = node.end_col_offset if node.end_lineno == line else line_end
        return (line, begin) in starts and end == own_end

    def _add(self, node: _Node, keyword: str | None = None) -> int:
        entry, arguments, place = self._classify(node)
        numbers = [self._add(argument) for argument in arguments]
        if isinstance(node, ast.Call) and entry["kind"] != "number":
            numbers += [self._add(each.value, each.arg) for each in node.keywords]
        first = self._statement.lineno
        entry["span"] = [
            self._starts[node.lineno - first] + node.col_offset,
            self._starts[(node.end_lineno or 0) - first] + (node.end_col_offset or 0),
        ]
        entry.update((k, v) for k, v in (("arguments", numbers), ("keyword", keyword)) if v)
        if entry["kind"] in ("function", "method", "operator"):
            self._calls[len(self.entries)] = place
        self.entries.append(entry)
        return len(self.entries) - 1

    def _classify(self, node: _Node) -> tuple[dict[str, Any], Sequence[ast.expr], _Node]:
        """The node's entry, its positional arguments, and where Python places its call."""
        if (value := self._scope.number(node)) is not None:
            return {"kind": "number", "value": value}, (), node
        if full_name := self._scope.qualified(node):
            return {"kind": "primary", "name": full_name}, (), node
        if isinstance(node, ast.Name):
            lines = self._scope.lines_with_same_value(node.id, self._statement)
            return {"kind": "variable", "name": node.id, "lines": lines}, (), node
        if isinstance(node, ast.Call):
            return *self._classify_call(node), node
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
            parts = (target.value, target.slice, node.value)
            return {"kind": "operator", "name": "[]="}, parts, target
        arguments = () if isinstance(node, ast.JoinedStr) else _inner_expressions(node)
        operators = getattr(node, "ops", [getattr(node, "op", None)])
        if len(operators) == 1 and type(operators[0]) in _OPERATORS:
            name = _OPERATORS[type(operators[0])] + "=" * isinstance(node, ast.AugAssign)
            return {"kind": "operator", "name": name}, arguments, node
        return {"kind": "primary" if isinstance(node, _PRIMARIES) else "other"}, arguments, node

    def _classify_call(self, call: ast.Call) -> tuple[dict[str, Any], Sequence[ast.expr]]:
        unpacks = any(isinstance(argument, ast.Starred) for argument in call.args)
        if not unpacks and all(keyword.arg for keyword in call.keywords):
            if full_name := self._scope.qualified(call.func):
                return {"kind": "function", "name": full_name}, call.args
            if isinstance(call.func, ast.Attribute) and _is_tensor_method(call.func.attr):
                return {"kind": "method", "name": call.func.attr}, [call.func.value, *call.args]
        return {"kind": "call"}, [call.func, *call.args]


def _is_tensor_method(name: str) -> bool:
    # A patch rewrites only tensor methods, so the names of other methods are not stored.
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return name != "backward" and (hasattr(np.ndarray, name) or hasattr(tensor, name))


def _inner_expressions(node: ast.AST) -> list[ast.expr]:
    found = []
    for child in ast.iter_child_nodes(node):
        found += [child] if isinstance(child, ast.expr) else _inner_expressions(child)
    return found
