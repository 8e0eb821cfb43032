"""The statements behind a trace's ops, parsed, so that `nanhunt bisect` can write a patch."""

import ast
import io
import itertools
import os
import time
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import xxhash

from nanhunt.trace.expressions import Expressions
from nanhunt.trace.scopes import Scope, blocks_of

# A file that was saved after the program started may differ from the code that runs.
_STARTED = time.time()
_MAX_FILE_BYTES = 1 << 20
_MAX_STATEMENT_BYTES = 4000
_NAME_FIELDS = ("id", "arg", "name", "asname")

Entry = dict[str, Any]


def with_statements(
    frames: Sequence[Entry], stacks: Sequence[Sequence[int]]
) -> tuple[list[Entry], list[Entry]]:
    """The trace's `frames` and `statements`. Only the innermost user frame of a stack gets one."""
    linked = list(frames)
    numbers: dict[Expressions, int] = {}
    statements: list[Entry] = []
    innermost = {next((n for n in stack if frames[n].get("user", True)), None) for stack in stacks}
    for number in sorted(n for n in innermost if n is not None):
        frame = frames[number]
        try:
            file = _read(frame["file"])
            found = file.find(frame) if file else None
        except Exception:  # A trace without a patch is worth more than none.
            continue
        if found:
            expressions, statement, calls = found
            if expressions not in numbers:
                numbers[expressions] = len(statements)
                statements.append(statement)
            linked[number] = {**frame, "statement": numbers[expressions], "calls": calls}
    return linked, statements


def _read(path: str) -> "_SourceFile | None":
    status = os.stat(path)
    if status.st_mtime > _STARTED or status.st_size > _MAX_FILE_BYTES:
        return None
    return _parse(os.path.abspath(path), status.st_mtime_ns)


@lru_cache(maxsize=32)
def _parse(path: str, _modified: int) -> "_SourceFile | None":
    with open(path, "rb") as file:
        data = file.read()
    # Python ends a line at a lone CR, and `patch` does not.
    if b"\r" in data.replace(b"\r\n", b""):
        return None
    try:
        return _SourceFile(data)
    except (SyntaxError, ValueError):
        return None


class _SourceFile:
    def __init__(self, data: bytes) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python showed them when it ran the file.
            module = ast.parse(data)
        self._hash = xxhash.xxh3_64_hexdigest(data)
        self._lines = data.splitlines(keepends=True)
        self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self._scope = Scope(module)
        used = [getattr(node, field, None) for node in ast.walk(module) for field in _NAME_FIELDS]
        names = (f"logits_{number}" if number > 1 else "logits" for number in itertools.count(1))
        self._spare_name = next(name for name in names if name not in used)
        self._parsed: dict[ast.stmt, tuple[Expressions, Entry] | None] = {}

    def find(self, frame: Entry) -> tuple[Expressions, Entry, list[int]] | None:
        """The frame's statement, and those of its expressions that can be the frame's call."""
        line = frame["line"]
        if self._lines[line - 1].decode(self._encoding).rstrip() != frame.get("code"):
            return None
        found = []
        statements = list(_statements_at(line, self._scope.node, self._scope))
        for statement, scope in statements:
            if statement not in self._parsed:
                self._parsed[statement] = self._describe(statement, scope)
            if parsed := self._parsed[statement]:
                calls = parsed[0].calls_at(line, frame.get("columns"))
                found += [(*parsed, calls)] if calls else []
        is_unambiguous = len(found) == 1 and ("columns" in frame or len(statements) == 1)
        return found[0] if is_unambiguous else None

    def _describe(self, statement: ast.stmt, scope: Scope) -> tuple[Expressions, Entry] | None:
        # `git apply` needs one line of context after a change, and none before it.
        lines = self._lines[statement.lineno - 1 : (statement.end_lineno or 0) + 1]
        text = b"".join(lines)
        is_utf8 = self._encoding.startswith("utf-8") and not text.startswith(b"\xef\xbb\xbf")
        if len(text) > _MAX_STATEMENT_BYTES or not (is_utf8 or text.isascii()):
            return None
        expressions = Expressions(statement, lines, scope)
        return expressions, {
            "xxh3": self._hash,
            "line": statement.lineno,
            "block_end": scope.block_end(statement),
            "text": text.decode(),
            "spare_name": self._spare_name,
            "imports": scope.imports,
            "expressions": expressions.entries,
        }


def _statements_at(line: int, node: ast.AST, scope: Scope) -> Iterator[tuple[ast.stmt, Scope]]:
    """The simple statements that cover the line."""
    for block in blocks_of(node):
        for statement in block:
            if statement.lineno <= line <= (statement.end_lineno or 0):
                if any(blocks_of(statement)):
                    yield from _statements_at(line, statement, scope.inside(statement))
                else:
                    yield statement, scope
