"""What the names in a Python file stand for, as far as its syntax shows."""

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

_LIBRARIES = {"torch", "tensorflow", "jax", "flax", "keras", "numpy", "math"}
_INFINITIES = {"inf": math.inf, "Inf": math.inf, "infty": math.inf, "NINF": -math.inf}
_ARITHMETIC: dict[type[ast.AST], Callable[..., float]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements that a compound statement holds."""
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    for clause in clauses:
        for field in ("body", "orelse", "finalbody"):
            if block := getattr(clause, field, None):
                yield block


class Scope:
    """A module or a function."""

    def __init__(self, node: ast.AST, outer: "Scope | None" = None) -> None:
        self.node = node
        # Names of the numerical libraries, such as "F": "torch.nn.functional".
        self.imports: dict[str, str] = {}
        self._numbers: dict[str, float] = {}
        self._inner: dict[ast.AST, Scope] = {}
        self._bound = Counter(_bound_names(node))
        if outer is not None:
            self.imports = {k: v for k, v in outer.imports.items() if k not in self._bound}
            self._numbers = {k: v for k, v in outer._numbers.items() if k not in self._bound}
        for statement in getattr(node, "body", ()):
            self._learn(statement)

    def inside(self, statement: ast.stmt) -> "Scope":
        if not isinstance(statement, _FUNCTIONS):
            return self
        if statement not in self._inner:
            self._inner[statement] = Scope(statement, self)
        return self._inner[statement]

    def qualified(self, node: ast.AST) -> str | None:
        """The full name of something that was imported from a numerical library."""
        if isinstance(node, ast.Attribute):
            owner = self.qualified(node.value)
            return owner and f"{owner}.{node.attr}"
        return self.imports.get(node.id) if isinstance(node, ast.Name) else None

    def number(self, node: ast.AST) -> float | None:
        """The value of a constant expression, such as `-float("inf")`."""
        try:
            return self._evaluate(node)
        except (ArithmeticError, TypeError, ValueError):
            return None

    def block_end(self, statement: ast.stmt) -> int:
        block, _ = self._places[statement]
        return block[-1][0].end_lineno or 0

    def lines_with_same_value(self, name: str, statement: ast.stmt) -> list[int]:
        """The first and last line on which the name means what it does in the statement."""
        block, at = self._places[statement]
        first = last = at
        while first > 0 and name not in block[first - 1][1]:
            first -= 1
        while last + 1 < len(block) and name not in block[last][1]:
            following, written = block[last + 1]
            # An assignment reads its value before it binds its targets.
            if name in written and not (
                isinstance(following, ast.Assign) and name not in _written_names(following.value)
            ):
                break
            last += 1
        return [block[first][0].lineno, block[last][0].end_lineno or 0]

    @cached_property
    def _places(self) -> dict[ast.stmt, tuple[list[tuple[ast.stmt, set[str]]], int]]:
        """For each statement: its block, with the names that each one writes, and its index."""
        places = {}
        pending = list(blocks_of(self.node))
        while pending:
            block = [(each, _written_names(each)) for each in pending.pop()]
            for at, (statement, _) in enumerate(block):
                places[statement] = (block, at)
                if not isinstance(statement, _FUNCTIONS):
                    pending += blocks_of(statement)
        return places

    def _learn(self, statement: ast.stmt) -> None:
        imported: dict[str, str] = {}
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                root = alias.name.partition(".")[0]
                imported[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            imported = {a.asname or a.name: f"{statement.module}.{a.name}" for a in statement.names}
        elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            name = statement.targets[0].id
            number = self.number(statement.value)
            if self._bound[name] == 1 and number is not None:
                self._numbers[name] = number
            elif self._bound[name] == 1 and (full_name := self.qualified(statement.value)):
                self.imports[name] = full_name
        for name, full_name in imported.items():
            if full_name.partition(".")[0] in _LIBRARIES and not self._bound[name] and name != "*":
                self.imports[name] = full_name
            else:
                self.imports.pop(name, None)

    def _evaluate(self, node: ast.AST) -> float:
        if full_name := self.qualified(node):
            if (infinity := _INFINITIES.get(full_name.rpartition(".")[2])) is not None:
                return infinity
        elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return float(node.value)  # type: ignore[arg-type]
        elif isinstance(node, ast.Name) and node.id in self._numbers:
            return self._numbers[node.id]
        elif isinstance(node, ast.UnaryOp) and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](self._evaluate(node.operand))
        elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](self._evaluate(node.left), self._evaluate(node.right))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "float":
            (argument,) = node.args
            text = argument.value if isinstance(argument, ast.Constant) else None
            return float(text) if isinstance(text, str) else self._evaluate(argument)
        raise ValueError


def _bound_names(scope: ast.AST) -> Iterator[str]:
    """The names that the scope binds other than by an import, once for each binding."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
            for inner in ast.walk(node):
                if isinstance(inner, ast.Global | ast.Nonlocal):
                    yield from inner.names
        else:
            pending += ast.iter_child_nodes(node)


def _written_names(statement: ast.AST) -> set[str]:
    """The names that a statement binds, or whose values it may change in place."""
    written: list[ast.AST] = []
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            written.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            # A call whose result is dropped probably changes its object or its arguments.
            written += [node.value.func, *node.value.args]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("_"):
            written.append(node.func)
        elif isinstance(node, ast.keyword) and node.arg == "out":
            written.append(node.value)
    for node in written:
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Name):
            names.add(node.id)
    return names
