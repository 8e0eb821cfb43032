"""Where an equation came from: its call in the program, and the transformations around it."""

import ast
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

import jax.numpy as jnp

from nanhunt.jax import internals
from nanhunt.jax.core.annotations import RULE_BOUNDARY, RuleScope, Vmap
from nanhunt.trace.source import StackTable, is_user_file

# The identity of a code object and the offset of an instruction, innermost first.
Frames = tuple[tuple[int, int], ...]
_Raw = list[tuple[CodeType, int]]

_LIBRARY = re.compile(r"_src.(numpy|nn|scipy|lax|random|image|ops|third_party)\b(?!.control_flow)")
_PLUMBING = re.compile(r"<|__|(op|meth|wrapped|wrapper|deferring_binary_op)$|.*_(rule|with_trace)$")
_DECORATION = re.compile(r"^_*(operator_(r(?=add|sub|mul|truediv|floordiv|mod|pow|matmul))?)?")
_OPTIMIZER = re.compile(r"(optax|optimizers?)[/\\.](?!losses|.*\bloss(es)?\.py)")
_CROSS_ENTROPY = re.compile(r"cross_?entropy|xent|nll", re.IGNORECASE)


class Region(NamedTuple):
    """A call that XLA compiled as a whole."""

    name: str
    stack: Frames


@dataclass(frozen=True, eq=False)
class Source:
    # The frames outside JAX.
    stack: Frames = ()
    # The part of the stack that an equation shares with its derivatives, wherever they are moved.
    call: Frames = ()
    # Shared by a forward op and its gradient ops. It is `call`, except inside a function with a
    # custom derivative, where it is the call of that function.
    link_key: Frames = ()
    in_custom_call: bool = False
    is_handwritten: bool = False
    # The function of JAX that was called, if the stack shows it.
    function: str | None = None
    # Transformations and scopes, outermost first.
    names: tuple[Any, ...] = ()
    # The whole stack, JAX's frames included. Two invocations from a Python loop have the same
    # `path`, and only `invocation` tells them apart.
    path: Frames = ()
    invocation: object = None
    shard: int = 0
    # Under a pmap or a shard_map of a whole mesh, the device's place in it.
    devices: tuple[int, ...] = ()
    region: Region | None = None

    @property
    def vmaps(self) -> list[Vmap]:
        found = {id(name.name): name.name for name in self.names if isinstance(name.name, Vmap)}
        return list(found.values())

    @cached_property
    def transforms(self) -> list[str]:
        return [name.name for name in self.names if not isinstance(name, internals.Scope)]

    @cached_property
    def stage(self) -> str:
        """`transposed`, `recomputed` for a checkpoint, or `primal`."""
        for name in reversed(self.names):
            if name.name == "rematted_computation":
                return "recomputed"
            if name.name == "transpose" and not isinstance(name, internals.Scope):
                return "transposed"
        return "primal"

    @cached_property
    def scope(self) -> str:
        scopes = [name.name for name in self.names if isinstance(name, internals.Scope)]
        # einsum opens a scope named after its formula.
        own = re.compile(r"custom_rule|rematted_computation|checkpoint|.*->.*")
        return ".".join(name for name in scopes if not own.fullmatch(name))


class Sources(StackTable):
    def __init__(self) -> None:
        super().__init__(internals.JAX_FOLDER, lambda code: _is_plumbing(code.co_filename))
        # Keyed by identity, so each entry keeps its traceback alive.
        self._raw: dict[int, tuple[Any, _Raw]] = {}
        self._located: dict[tuple[Any, ...], Source] = {}

    def of(self, source_info: Any, parent: Source) -> Source:
        """The source of an equation in a jaxpr that an equation from `parent` calls."""
        names = source_info.name_stack.stack
        rules = {id(name.name): name.name for name in names if isinstance(name.name, RuleScope)}
        source = parent
        for rule in rules.values():
            source = self._locate(rule.call_site, source, opens_rule=True)
        source = self._locate(source_info.traceback, source)
        return replace(source, names=parent.names + names)

    def mentions_optimizer(self, source: Source) -> bool:
        innermost = self._codes[source.stack[0][0]].co_filename if source.stack else ""
        installed = innermost.rpartition("-packages")[2]
        return not is_user_file(innermost) and _OPTIMIZER.search(installed) is not None

    def mentions_cross_entropy(self, source: Source) -> bool:
        codes = (self._codes[key] for key, _ in source.stack)
        named = (code.co_name for code in codes if not is_user_file(code.co_filename))
        return any(map(_CROSS_ENTROPY.search, named))

    def typed_function(self, source: Source) -> str | None:
        """The name in the source text, for the functions that leave no frame of their own."""
        frame = self.describe(*source.stack[0]) if source.stack else {}
        if "columns" not in frame:
            return None
        try:
            call = ast.parse(frame["code"].encode()[slice(*frame["columns"])], mode="eval").body
        except (SyntaxError, ValueError):
            return None
        callee = call.func if isinstance(call, ast.Call) else None
        name = getattr(callee, "attr", None) or getattr(callee, "id", None)
        return name if name in vars(jnp) else None

    def _locate(self, traceback: Any, parent: Source, opens_rule: bool = False) -> Source:
        key = (id(traceback), parent, opens_rule)
        if key not in self._located:
            self._located[key] = self._build(self._own_frames(traceback), parent, opens_rule)
        return self._located[key]

    def _build(self, raw: _Raw, parent: Source, opens_rule: bool) -> Source:
        own = self._outside_jax(raw)
        custom_calls = [
            position
            for position, (code, _) in enumerate(raw)
            if code.co_name.startswith("process_custom_")
        ]
        if own:
            path = tuple((id(code), offset) for code, offset in raw)
            source = replace(
                parent, stack=own + parent.stack, call=own, path=path, invocation=object()
            )
            source = replace(source, function=self._library_function(raw))
        else:
            source = replace(parent, function=parent.function or self._library_function(raw))
        if parent.in_custom_call:
            return replace(source, is_handwritten=parent.is_handwritten or opens_rule)
        if not custom_calls and not opens_rule:
            return replace(source, link_key=source.call)
        site = raw[custom_calls[-1] :] if custom_calls else raw
        link_key = self._outside_jax(site) or parent.call
        # JAX's own functions have custom JVPs, and hardly any a custom VJP.
        is_handwritten = opens_rule or link_key != source.call or "vjp" in site[0][0].co_name
        return replace(
            source, link_key=link_key, in_custom_call=True, is_handwritten=is_handwritten
        )

    def _own_frames(self, traceback: Any) -> _Raw:
        """The frames inside the traced function. In a cached jaxpr the outer ones are stale."""
        if id(traceback) not in self._raw:
            raw = []
            for code, offset in internals.raw_frames(traceback):
                if code is RULE_BOUNDARY or code.co_name.startswith("trace_to_jaxpr"):
                    break
                raw.append((code, offset))
            self._raw[id(traceback)] = (traceback, raw)
        return self._raw[id(traceback)][1]

    def _is_shown(self, code: CodeType) -> bool:
        shown = self._shown.get(id(code))
        return bool(self._add_code(code) if shown is None else shown)

    def _outside_jax(self, raw: _Raw) -> Frames:
        return tuple((id(code), offset) for code, offset in raw if self._is_shown(code))

    def _library_function(self, raw: _Raw) -> str | None:
        function = None
        for code, _ in raw:
            if self._is_shown(code):
                break
            if _LIBRARY.search(code.co_filename) and not _PLUMBING.match(code.co_name):
                function = _DECORATION.sub("", code.co_name)
        return function


def _is_plumbing(file: str) -> bool:
    wrappers = (f"{os.sep}contextlib.py", f"{os.sep}functools.py")
    return file.startswith(internals.JAX_FOLDER) or file.endswith(wrappers)
