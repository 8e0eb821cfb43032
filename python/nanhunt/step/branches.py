"""Reads from bytecode whether a test is why a `raise` ran."""

import bisect
import dis
import itertools
from types import CodeType

_METADATA = ("shape", "ndim", "size", "dtype")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Branches:
    """The control flow of one function. Instructions are given by their offsets."""

    def __init__(self, code: CodeType) -> None:
        # Python 3.14 marks the way past a branch, on the line of its condition.
        self._all = [x for x in dis.get_instructions(code) if x.opname != "NOT_TAKEN"]
        self._offsets = [instruction.offset for instruction in self._all]
        spans = list(code.co_lines())
        starts = [start for start, _, _ in spans]
        self._lines = [spans[bisect.bisect_right(starts, x) - 1][2] for x in self._offsets]

    def is_raise(self, offset: int) -> bool:
        return self._all[self._at(offset)].opname == "RAISE_VARARGS"

    def loads(self) -> list[tuple[int, str]]:
        """Where a variable is read for more than its shape or type, with its name."""
        return [
            (load.offset, name)
            for load, after in itertools.pairwise(self._all)
            if load.opname.startswith("LOAD_") and after.argval not in _METADATA
            for name in (load.argval if isinstance(load.argval, tuple) else (load.argval,))
            if load.opname not in ("LOAD_CONST", "LOAD_ATTR", "LOAD_METHOD")
        ]

    def always_reaches(self, target: int) -> bool:
        return self._leads_only_to(0, self._at(target))

    def follows_handler(self, target: int) -> bool:
        """Whether an `except` leads there once its loop is over, as when a retry is given up."""
        handlers = (i for i, x in enumerate(self._all) if x.opname == "PUSH_EXC_INFO")
        # Python 3.10 names them in the instructions that open the blocks.
        opened = (self._at(x.argval) for x in self._all if x.opname == "SETUP_FINALLY")
        return any(
            self._leads_only_to(handler, self._at(target)) for handler in (*handlers, *opened)
        )

    def decides(self, test: int, target: int) -> bool:
        """Whether the value that `test` gave decides a branch that always leads to `target`.

        In `bad = x.isnan().any()`, `if bad: raise E`, the call of `any` decides the `raise`.
        """
        goal, has_value = self._at(target), True
        holders: set[object] = set()
        for at in range(self._at(test), goal):
            instruction = self._all[at]
            name, argument = instruction.opname, instruction.argval
            variables = argument if isinstance(argument, tuple) else (argument,)
            if "_IF_" in name:
                if has_value and any(self._leads_only_to(x, goal) for x in self._next(at)):
                    return True
                # The rest of the line is more of the same condition.
                has_value &= self._lines[at + 1] == self._lines[at]
            elif name.startswith("STORE_") or name == "POP_TOP":
                holders.update(variables if has_value else ())
                has_value = False
            elif name.startswith("LOAD_") and name != "LOAD_CONST":
                has_value |= not holders.isdisjoint(variables)
        return False

    def _at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _next(self, at: int) -> list[int]:
        """The instructions that may follow. A loop is taken not to repeat."""
        instruction = self._all[at]
        if instruction.opcode not in _JUMPS:
            return [at + 1]
        to = self._at(instruction.argval)
        targets = [to] if to > at or self._all[to].opname == "FOR_ITER" else []
        goes_on = "_IF_" in instruction.opname or instruction.opname.startswith("SETUP_")
        return [at + 1, *targets] if goes_on else targets

    def _leads_only_to(self, start: int, goal: int) -> bool:
        seen, waiting = {start}, [start]
        for at in waiting:
            name = self._all[at].opname
            if at == goal or name == "RERAISE":
                continue
            if name.startswith("RETURN_") or name == "RAISE_VARARGS":
                return False
            waiting += [x for x in self._next(at) if x not in seen]
            seen.update(waiting)
        return goal in seen
