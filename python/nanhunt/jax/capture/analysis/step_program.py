"""Turns the logged calls into one program, and keeps track of which array is which variable."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.inline import Inliner, Shard
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.calls.callbacks import CallbackLog
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.core import arrays
from nanhunt.jax.core.annotations import unrounded
from nanhunt.jax.core.program import Eqn, Fill, Var
from nanhunt.jax.core.sources import Region, Source, Sources
from nanhunt.jax.core.trees import NamedArray, Path, parse_path
from nanhunt.trace.names import UniqueNames

_logger = logging.getLogger("nanhunt")


class NamedVar(NamedTuple):
    path: Path
    var: Var

    @property
    def name(self) -> str:
        return ".".join(self.path)


class CallPosition(NamedTuple):
    """An operand or a result of a call. Fetches do not count as calls."""

    call: int
    is_result: bool
    at: int


class StepProgram:
    def __init__(
        self,
        calls: Sequence[LoggedCall],
        opaque_reason: str | None = None,
        test: LoggedCall | None = None,
    ) -> None:
        """With an `opaque_reason`, each call becomes one opaque op.

        `test` is the read whose value made Python raise.
        """
        self._opaque_reason = opaque_reason
        self.sources = Sources()
        self.leaves: dict[Var, Callable[[], arrays.Host]] = {}
        # What the real step computed.
        self.native: dict[Var, HeldArray] = {}
        self.places: dict[Var, CallPosition] = {}
        # The arguments and results of the functions that the program compiled itself.
        self.arguments: list[NamedVar] = []
        self.results: list[NamedVar] = []
        self.has_opaque_calls = False
        self._inliner = Inliner(self.sources, self._constant)
        self.program, self.fetched = self._inliner.block, self._inliner.fetched
        self.notes: list[str] = []
        # The equation of `test`, and the results of a call that `jax_debug_nans` stopped.
        self.test: Eqn | None = None
        self.stopped: list[Var] = []
        self.last_results: list[Var] = []
        self._vars: dict[HeldArray, Var] = {}
        self._by_identity: dict[int, tuple[Any, Var]] = {}
        self._roots = UniqueNames()
        self._call_count = 0
        for call in calls:
            self._add(call, call is test)
        # The inliner refers to this object, and a cycle would keep the step's arrays alive.
        del self._inliner

    def find(self, array: Any) -> Var | None:
        return self._by_identity.get(id(array), (None, None))[1]

    def named(self, entries: Iterable[NamedArray], declared: bool = False) -> list[NamedVar]:
        """The variables of the arrays. One that the step did not touch becomes a new leaf."""
        found = []
        for path, array in entries:
            var = self.find(array)
            if var is None and declared and not isinstance(array, jax.Array):
                var = self._leaf_equal_to(array)
            if var is None and (declared or isinstance(array, jax.Array)):
                var = self._var(HeldArray(array))
            if var is not None and var.dtype is not None:
                found.append(NamedVar(path, var))
        return found

    def is_readable(self, var: Var) -> bool:
        return var not in self.native or not self.native[var].is_lost()

    def _leaf_equal_to(self, array: Any) -> Var | None:
        """Matches by content, since the copy that `jnp.asarray` makes is not logged."""
        wanted = arrays.host_copy(array)
        for var, read in self.leaves.items():
            alike = (var.shape, var.jax_type) == (wanted.shape, wanted.dtype)
            if alike and self.is_readable(var) and read().tobytes() == wanted.tobytes():
                return var
        return None

    def _constant(self, array: Any) -> Var:
        array = array if hasattr(array, "dtype") else np.asarray(array)
        return self.find(array) or self._var(HeldArray(array, is_exact=True))

    def _var(self, held: HeldArray) -> Var:
        if held not in self._vars:
            known = self.find(held.array) if isinstance(held.array, jax.Array) else None
            var = known or Var(held.dtype, held.shape)
            if known is None:
                self.leaves[var] = held.data
            self._bind(held, var)
        return self._vars[held]

    def _bind(self, held: HeldArray, var: Var) -> None:
        self._vars[held] = var
        if (array := held.array) is not None:
            self._by_identity[id(array)] = array, var
        if var not in self.native or self.native[var].is_lost():
            self.native[var] = held

    def _operand(self, operand: Any, aval: Any) -> Var:
        if isinstance(operand, HeldArray):
            return self._var(operand)
        return Fill((aval or jax.typeof(operand)).dtype, (), unrounded(operand))

    def _add(self, call: LoggedCall, is_test: bool) -> None:
        source = self.sources.of(call.source_info, Source())
        if call.has_several_equations:
            source = replace(source, region=Region(call.name, source.stack))
        avals = call.params["jaxpr"].in_avals if call.kind == "jit" else [None] * len(call.operands)
        args = [self._operand(*pair) for pair in zip(call.operands, avals, strict=True)]
        if call.kind == "fetch":
            is_computed = args[0] not in self.leaves and not isinstance(args[0], Fill)
            if is_computed or is_test:
                self.program.steps.append(Eqn("fetch", args, [], source, tuple, kind="fetch"))
                self.test = self.program.steps[-1] if is_test else self.test
                self.fetched += args
            self.last_results = []
            return
        length = len(self.program.steps)
        self._inliner.error, self._inliner.callbacks = call.error, call.callbacks or CallbackLog()
        self._inliner.keeps_prints = call.bad_print_count > 0
        try:
            results: Sequence[Var | None] = self._inline(call, args, source)
            self._inliner.drop_unread_joins([var for var in results if var], length)
        except Exception as problem:
            _logger.debug("a call is opaque", exc_info=True)
            del self.program.steps[length:]
            self._inliner.block = self.program
            results = self._opaque(call, args, source, str(problem))
        self.last_results = [var for var in results if var and var.dtype and call.results]
        if value_errors.is_from_debug_nans(call.error):
            self.stopped += filter(None, results)
        for at, arg in enumerate(args):
            self.places.setdefault(arg, CallPosition(self._call_count, False, at))
        for at, (held, var) in enumerate(zip(call.results or (), results, strict=False)):
            if held is not None and var is not None:
                self._bind(held, var)
                self.places.setdefault(var, CallPosition(self._call_count, True, at))
        self._call_count += 1
        if call.is_users_function and (results or call.error is None):
            self._add_signature(call, args, results)

    def _inline(self, call: LoggedCall, args: list[Var], source: Source) -> Sequence[Var | None]:
        if self._opaque_reason is not None:
            raise ValueError(self._opaque_reason)
        if call.error is not None and not value_errors.may_be_about_value(call.error):
            return []
        if call.kind == "compiled":
            raise ValueError("it was compiled ahead of time; call the jitted function instead")
        if call.kind == "jit":
            return self._inliner.call(call.params["jaxpr"], args, source)
        if call.results is None:
            types = [jax.core.ShapedArray(arg.shape, arg.jax_type) for arg in args]
            avals = jax.tree.leaves(call.primitive.abstract_eval(*types, **call.params)[0])
        else:
            # A result of None is the operand in the same position, returned unchanged.
            like = [held or args[at] for at, held in enumerate(call.results)]
            avals = [
                jax.ShapeDtypeStruct(x.shape, x.jax_type if isinstance(x, Var) else x.dtype)
                for x in like
            ]
        (own,) = self._inliner.primitive(
            call.primitive, call.params, [args], avals, [Shard(source)]
        )
        return own

    def _opaque(
        self, call: LoggedCall, args: list[Var], source: Source, reason: str
    ) -> list[Var | None]:
        self.has_opaque_calls = True
        if not any(note.endswith(f": {reason}.") for note in self.notes):
            self.notes.append(f"The call of {call.name} is one opaque op: {reason}.")
        results = [
            None if held is None else Var(held.dtype, held.shape) for held in call.results or ()
        ]
        if outputs := [var for var in results if var is not None]:
            run = partial(_recorded_results, call)
            self.program.steps.append(Eqn(f"call {call.name}", args, outputs, source, run))
        return results

    def _add_signature(
        self, call: LoggedCall, args: list[Var], results: Sequence[Var | None]
    ) -> None:
        names, paths = internals.signature(call.params.get("jaxpr"), len(args), len(results))
        for name, var in zip(names, args, strict=True):
            if var in self.leaves and var.dtype is not None:
                self.arguments.append(NamedVar(parse_path(name), var))
        root = self._roots.take("result")
        for path, result in zip(paths, results, strict=True):
            if result is not None and result.dtype is not None:
                self.results.append(NamedVar((root, *parse_path(path)[1:]), result))


def _recorded_results(call: LoggedCall, *operands: Any) -> list[Any]:
    data = [(held.data(), held.dtype) for held in call.made]
    return [internals.wrap_key(x, dtype) if arrays.is_key_type(dtype) else x for x, dtype in data]
