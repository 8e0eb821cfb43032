"""Turns jaxprs into one program.

Under `shard_map` a jaxpr runs once for each shard, so this works on lists of shards throughout.
Elsewhere there is one shard.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax import lax

from nanhunt.jax import internals
from nanhunt.jax.capture.analysis.collectives import COLLECTIVES, Joins, ShardLayout
from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.capture.calls.callbacks import CallbackLog
from nanhunt.jax.core import arrays
from nanhunt.jax.core.annotations import unrounded
from nanhunt.jax.core.program import Block, Cond, Control, Eqn, Fill, Scan, Var, While, reads
from nanhunt.jax.core.sources import Source, Sources
from nanhunt.jax.lowering.registry import RULES

# The parameter that holds the jaxpr.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "composite", "xla_metadata_call"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), "call"),
    "eval_jaxpr": "call_jaxpr",
    "remat_opt": "fwd_jaxpr",
    "linear_call": "callee",
}
_IDENTITIES = frozenset(
    (
        *("copy", "copy_p", "stage", "name", "stop_gradient", "optimization_barrier"),
        *("device_put", "sharding_constraint", "layout_constraint", "reshard", "mesh_cast"),
        *("pvary", "preduced", "reduced_vary_cast_p", "vary_unreduced_cast_p", "random_clone"),
        *("reduced_vary_cast", "vary_unreduced_cast", "relayout", "xla_metadata_value"),
    )
)
_ON_REFS = frozenset(("new_ref", "empty_ref", "get", "swap", "addupdate", "run_state"))
_RANDOM = frozenset(("threefry2x32", "threefry4x32", "rng_bit_generator", "rng_uniform"))
_KEEP_FILLS = frozenset(("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"))
_ZEROS = frozenset(("empty", "empty2", "zeros_like"))
# Eigenvectors and singular vectors are unique only up to sign, so their bodies also get the
# recorded ones as inputs.
_SIGNED_RESULTS = {"eigh": slice(0, 1), "svd": slice(1, 3)}

# For each shard, a list of variables.
Sharded = list[list[Var]]


@dataclass
class Shard:
    parent: Source
    position: dict[Any, int] = field(default_factory=dict)
    env: dict[Any, Var] = field(default_factory=dict)


def new_var(aval: Any) -> Var:
    return Var(getattr(aval, "dtype", None), getattr(aval, "shape", ()))


class Inliner:
    def __init__(self, sources: Sources, leaf: Callable[[Any], Var]) -> None:
        """`leaf` gives the variable of an array that a jaxpr closes over."""
        self.block = Block()
        # Of the call that is being added: its error, its callbacks, and whether prints become ops.
        self.error: Exception | None = None
        self.callbacks = CallbackLog()
        self.keeps_prints = False
        self.fetched: list[Var] = []
        self._sources = sources
        self._leaf = leaf
        self._sizes: dict[Any, int] = {}
        self._shared: Joins = {}

    def call(self, closed: Any, args: Sequence[Var], parent: Source) -> list[Var]:
        return self._jaxpr(closed, [list(args)], [Shard(parent)])[0]

    def drop_unread_joins(self, results: Sequence[Var], since: int) -> None:
        """Removes unused `shard_map` joins from the steps after `since`, which gave `results`."""
        if self._sizes:
            added = Block(steps=self.block.steps[since:], results=list(results))
            _drop_unread_joins(added)
            self.block.steps[since:] = added.steps
            # A later call starts from the joined arrays.
            self._shared.clear()

    def function(self, fn: Callable[..., Any], args: Sequence[Var], source: Source) -> list[Var]:
        """Adds the equations of a function of ours, as if they came from `source`."""
        types = [jax.ShapeDtypeStruct(arg.shape, arg.jax_type) for arg in args]
        return self.call(jax.make_jaxpr(fn)(*types), args, source)

    def _jaxpr(self, closed: Any, args: Sharded, callers: Sequence[Shard]) -> Sharded:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self._leaf(constant) for constant in getattr(closed, "consts", ())]
        shards = [replace(caller, env={}) for caller in callers]
        for shard, own in zip(shards, args, strict=True):
            variables = (*jaxpr.constvars, *jaxpr.invars)
            shard.env.update(zip(variables, (*constants, *own), strict=True))
        # Each shard runs alone as far as it can, so that the equations of a call stay together.
        joint = len(shards) > 1
        for together, run in groupby(jaxpr.eqns, lambda eqn: joint and _communicates(eqn)):
            eqns = list(run)
            for group in [shards] if together else [[shard] for shard in shards]:
                for eqn in eqns:
                    self._equation(eqn, group)
        return [[self._read(shard, atom) for atom in jaxpr.outvars] for shard in shards]

    def _read(self, shard: Shard, atom: Any) -> Var:
        if not isinstance(atom, internals.Literal):
            return shard.env[atom]
        if atom.aval.shape or arrays.trace_type(atom.aval.dtype) is None:
            return self._leaf(atom.val)
        return Fill(atom.aval.dtype, (), unrounded(atom.val))

    def _equation(self, eqn: Any, shards: list[Shard]) -> None:
        args = [[self._read(shard, atom) for atom in eqn.invars] for shard in shards]
        inner = [
            replace(shard, parent=self._sources.of(eqn.source_info, shard.parent))
            for shard in shards
        ]
        avals = [var.aval for var in eqn.outvars]
        results = self.primitive(eqn.primitive, eqn.params, args, avals, inner)
        for shard, own in zip(shards, results, strict=True):
            shard.env.update(zip(eqn.outvars, own, strict=True))

    def primitive(
        self, primitive: Any, params: Any, args: Sharded, avals: Sequence[Any], shards: list[Shard]
    ) -> Sharded:
        name = primitive.name
        if name in _ON_REFS:
            raise NotImplementedError("it uses a jax.Ref")
        if name in _CALLS:
            # Older releases call the parameter of `eval_jaxpr` "jaxpr".
            return self._jaxpr(params.get(_CALLS[name]) or params["jaxpr"], args, shards)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            args = [own[first : first + lengths.solve] + own[sum(lengths) :] for own in args]
            return self._jaxpr(params["jaxprs"].solve, args, shards)
        if name == "shard_map":
            pairs = zip(args, shards, strict=True)
            return [self._shard_map(params, own, shard) for own, shard in pairs]
        if name in COLLECTIVES or name == "axis_index":
            positions = [shard.position for shard in shards]
            source = replace(shards[0].parent, function=name, devices=())
            emit = partial(self.function, source=source)
            return ShardLayout(self._sizes, positions, emit).collective(name, params, args)
        if name not in RULES and (closed := _expansion(primitive, params, args[0], avals)):
            # Its derivative is linked to the call as a whole.
            inner = [replace(x, parent=replace(x.parent, in_custom_call=True)) for x in shards]
            return self._jaxpr(closed, args, inner)
        outputs = [[new_var(aval) for aval in avals] for _ in shards]
        if name == "scan":
            self._scan(params, args, outputs, shards)
        elif name == "while":
            self._while(params, args, outputs, shards)
        elif name == "cond":
            self._cond(params, args, outputs, shards)
        else:
            run = partial(internals.bind, primitive, internals.without_shardings(params))
            return [self._plain(Eqn(name, args[0], outputs[0], shards[0].parent, run, params))]
        return outputs

    def _plain(self, eqn: Eqn) -> list[Var]:
        if eqn.name in _IDENTITIES:
            return eqn.inputs
        is_effect = all(out.jax_type is None for out in eqn.outputs)
        is_shown = eqn.name in internals.PRINTING or (eqn.name == "io_callback" and is_effect)
        for var in eqn.inputs if self.keeps_prints and is_shown else ():
            if var.is_inexact and not isinstance(var, Fill):
                self.block.steps.append(
                    Eqn("print", [var], [], eqn.source, lambda _: (), kind="fetch")
                )
                self.fetched.append(var)
        if is_effect and not value_errors.may_have_raised(eqn, self.error):
            return eqn.outputs
        if eqn.is_callback:
            if eqn.name == "io_callback" and eqn.outputs:
                eqn.kept_results = self.callbacks.results_of(eqn.params["callback"])
            self.block.steps.append(replace(eqn, run=value_errors.callback_runner(eqn, self.error)))
            return eqn.outputs
        if (folded := _folded(eqn)) is not None:
            return [folded]
        variables = eqn.inputs + eqn.outputs
        is_random = eqn.name in _RANDOM or any(arrays.is_key_type(v.jax_type) for v in variables)
        if is_random and not any(var.is_inexact for var in eqn.inputs):
            eqn.kind = "random"
        elif eqn.name == "platform_index":
            eqn.kind = "constant"
        elif eqn.name in _SIGNED_RESULTS:
            eqn = self._with_recorded_vectors(eqn)
        self.block.steps.append(eqn)
        return eqn.outputs

    def _with_recorded_vectors(self, eqn: Eqn) -> Eqn:
        chosen = _SIGNED_RESULTS[eqn.name]
        vectors = [Var(var.jax_type, var.shape) for var in eqn.outputs[chosen]]
        if not vectors:
            return eqn
        self.block.steps.append(
            replace(eqn, outputs=vectors, run=lambda a: eqn.run(a)[chosen], kind="constant")
        )
        return replace(eqn, inputs=eqn.inputs + vectors, run=lambda a, *_: eqn.run(a))

    def _nested(
        self, closed: Any, args: Sharded, shards: list[Shard], branch: tuple[Var, int] | None = None
    ) -> tuple[Block, Sharded]:
        outer, joins = self.block, self._shared
        self.block, self._shared = Block(), dict(joins)
        try:
            pairs = zip(self._jaxpr(closed, args, shards), shards, strict=True)
            return self.block, [self._handed_on(own, shard.parent, branch) for own, shard in pairs]
        finally:
            self.block, self._shared = outer, joins

    def _handed_on(
        self, variables: list[Var], source: Source, branch: tuple[Var, int] | None = None
    ) -> list[Var]:
        """Gives each constant NaN or Inf an op that makes it, so that it is not taken for an input.

        `branch` is a cond's index variable and the branch's number. The op then reads that index.
        """
        made = []
        for var in variables:
            if isinstance(var, Fill) and not np.isfinite(var.value):
                own = replace(source, function="cond" if branch else "full", invocation=var)
                index, number = branch or (Fill(np.dtype("int32"), (), 0), 0)
                (var,) = self.function(partial(_fill_if, var, number), [index], own)
            made.append(var)
        return made

    def _scan(self, params: Any, args: Sharded, outputs: Sharded, shards: list[Shard]) -> None:
        constants, carries = internals.scan_counts(params)
        avals = params["jaxpr"].in_avals[constants:]
        variables = [[new_var(aval) for aval in avals] for _ in shards]
        inner = [own[:constants] + more for own, more in zip(args, variables, strict=True)]
        body, results = self._nested(params["jaxpr"], inner, shards)
        body.params, body.results = _joined(variables, carries), _joined(results, carries)
        inputs = _joined([own[constants:] for own in args], carries)
        source = _of_all(shards)
        self.block.steps.append(
            Scan(
                *(self._handed_on(inputs, source), _joined(outputs, carries), [body], source),
                carries=carries * len(shards),
                length=params["length"],
                reverse=params["reverse"],
            )
        )

    def _while(self, params: Any, args: Sharded, outputs: Sharded, shards: list[Shard]) -> None:
        source = _of_all(shards)
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        variables = [[Var(var.jax_type, var.shape) for var in own] for own in outputs]
        pairs = list(zip(args, variables, strict=True))
        tested = [own[:middle] + carried for own, carried in pairs]
        test, verdicts = self._nested(params["cond_jaxpr"], tested, shards)
        stepped = [own[middle:end] + carried for own, carried in pairs]
        body, results = self._nested(params["body_jaxpr"], stepped, shards)
        test.results, body.params, body.results = verdicts[0], _joined(variables), _joined(results)
        if test.results[0].shape:
            self._hold_finished_rows(test, body, source)
        inputs = self._handed_on(_joined([own[end:] for own in args]), source)
        self.block.steps.append(While(inputs, _joined(outputs), [test, body], source, len(inputs)))

    def _hold_finished_rows(self, test: Block, body: Block, source: Source) -> None:
        """Under vmap a loop runs until all its rows are done, and each keeps its own last value."""
        (running,) = test.results
        outer, self.block = self.block, body
        source = replace(source, function="while_loop")
        body.results = [
            self.function(_select_rows, [running, new, old], source)[0]
            for new, old in zip(body.results, body.params, strict=True)
        ]
        self.block = outer

    def _cond(self, params: Any, args: Sharded, outputs: Sharded, shards: list[Shard]) -> None:
        branches = []
        for number, closed in enumerate(params["branches"]):
            operands = [own[1:] for own in args]
            branch, results = self._nested(closed, operands, shards, (args[0][0], number))
            branch.results = _joined(results)
            branches.append(branch)
        self.block.steps.append(Cond(args[0][:1], _joined(outputs), branches, _of_all(shards)))

    def _shard_map(self, params: Any, args: list[Var], caller: Shard) -> list[Var]:
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        sizes = {axis: size for axis, size in params["mesh"].shape.items() if axis in manual}
        self._sizes.update(sizes)
        positions = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
        source = replace(caller.parent, function="shard_map")
        layout = ShardLayout(sizes, positions, partial(self.function, source=source))
        shards, parent = [], caller.parent
        for number, position in enumerate(positions):
            devices = (number,) if len(positions) == params["mesh"].size else ()
            own = replace(parent, shard=parent.shard * len(positions) + number, devices=devices)
            shards.append(Shard(own, caller.position | position))
        results = self._jaxpr(
            params["jaxpr"], layout.split(args, params["in_specs"], self._shared), shards
        )
        return layout.join(results, params["out_specs"], self._shared)


def _of_all(shards: list[Shard]) -> Source:
    return replace(shards[0].parent, devices=()) if len(shards) > 1 else shards[0].parent


def _fill_if(fill: Fill, number: int, index: Any) -> Any:
    filled = lax.full(fill.shape, fill.value, fill.jax_type)
    return lax.select(index == number, filled, lax.full_like(filled, 0))


def _expansion(primitive: Any, params: Any, args: Sequence[Var], avals: Sequence[Any]) -> Any:
    """The jaxpr of a library's own primitive, if that is defined with those of JAX."""
    if (function := internals.definition(primitive)) is None:
        return None
    # Tracing fails if the function needs concrete values, as one written with NumPy does.
    with suppress(Exception):
        types = [jax.ShapeDtypeStruct(arg.shape, arg.jax_type) for arg in args]
        closed = jax.make_jaxpr(lambda *operands: function(*operands, **params))(*types)
        made, wanted = ([(x.shape, x.dtype) for x in own] for own in (closed.out_avals, avals))
        if made == wanted and not internals.contains(
            closed.jaxpr, lambda x: x.primitive is primitive
        ):
            return closed
    return None


def _folded(eqn: Eqn) -> Var | None:
    """Folds a cast that changes nothing, or a move or cast of a constant. None for all else."""
    out = eqn.outputs[0]
    if eqn.name in _ZEROS and out.dtype is not None:
        return Fill(out.jax_type, out.shape, 0)
    if len(eqn.inputs) != 1:
        return None
    (x,) = eqn.inputs
    if eqn.name == "convert_element_type" and x.jax_type == out.jax_type:
        return x
    if not isinstance(x, Fill) or out.dtype is None:
        return None
    if eqn.name == "convert_element_type" and out.is_inexact and not isinstance(x.value, complex):
        with np.errstate(over="ignore"):
            narrow = x.is_inexact and x.dtype is not None and x.dtype.itemsize < 4
            value = np.asarray(x.value).astype(x.jax_type).item() if narrow else x.value
        return Fill(out.jax_type, out.shape, value, x)
    # The seed of a backward pass must stay an op's result, so that its data flow can be followed.
    is_seed = eqn.source.stage == "transposed" and x.value != 0
    is_kept = eqn.name in _KEEP_FILLS and not is_seed
    return Fill(out.jax_type, out.shape, x.value, x) if is_kept else None


def _drop_unread_joins(block: Block) -> None:
    needed, kept = set(block.results), []
    for step in reversed(block.steps):
        is_join = isinstance(step, Eqn) and step.source.function == "shard_map"
        if is_join and needed.isdisjoint(step.outputs):
            continue
        for inner in step.blocks if isinstance(step, Control) else ():
            _drop_unread_joins(inner)
        needed.update(reads(step))
        kept.append(step)
    block.steps = kept[::-1]


def _select_rows(running: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)


def _joined(sharded: Sharded, first: int = 0) -> list[Var]:
    """The `first` variables of every shard, and then the others of every shard."""
    parts = [own[:first] for own in sharded] + [own[first:] for own in sharded]
    return [var for part in parts for var in part]


def _communicates(eqn: Any) -> bool:
    inner = (other for jaxpr in internals.inner_jaxprs(eqn.params) for other in jaxpr.eqns)
    return eqn.primitive.name in COLLECTIVES or any(map(_communicates, inner))
