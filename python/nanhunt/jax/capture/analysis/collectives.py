"""Expresses a `shard_map`'s splits, joins and collectives as ordinary equations on one host."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanhunt.jax.core.program import Fill, Var

Position = Mapping[Any, int]
# The blocks of an array that was split or joined: {(array, blocks per axis): {index: block}}.
# Reusing them lets a shard's backward pass read the same variables as its forward pass.
Joins = dict[tuple[Var, tuple[int, ...]], dict[tuple[int, ...], Var]]


def _combine(combine: Callable[[Any, Any], Any], params: Any, *parts: Any) -> list[Any]:
    return [reduce(combine, parts)]


def _all_gather(params: Any, *parts: Any) -> list[Any]:
    join = jnp.concatenate if params["tiled"] else jnp.stack
    return [join(parts, axis=params["all_gather_dimension"])]


def _pieces(x: Any, count: int, axis: int, tiled: bool) -> list[Any]:
    return jnp.split(x, count, axis) if tiled else list(jnp.unstack(x, axis=axis))


def _reduce_scatter(params: Any, *parts: Any) -> list[Any]:
    total = reduce(lax.add, parts)
    return _pieces(total, len(parts), params["scatter_dimension"], params["tiled"])


def _all_to_all(params: Any, *parts: Any) -> list[Any]:
    pieces = [jnp.split(part, len(parts), params["split_axis"]) for part in parts]
    return [jnp.concatenate(row, params["concat_axis"]) for row in zip(*pieces, strict=True)]


def _permute(params: Any, *parts: Any) -> list[Any]:
    senders = {receiver: sender for sender, receiver in params["perm"]}
    nothing = jnp.zeros_like(parts[0])
    return [parts[senders[own]] if own in senders else nothing for own in range(len(parts))]


# Each takes one operand per member of a group, and gives one result for all or one per member.
COLLECTIVES: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum"), partial(_combine, lax.add)),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _all_gather),
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), _reduce_scatter),
    "pmax": partial(_combine, lax.max),
    "pmin": partial(_combine, lax.min),
    "all_to_all": _all_to_all,
    "ppermute": _permute,
    "pbroadcast": lambda params, *parts: [parts[params["source"]]],
}


def _axes(entry: Any) -> tuple[Any, ...]:
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)


class ShardLayout:
    def __init__(
        self,
        sizes: Mapping[Any, int],
        positions: Sequence[Position],
        emit: Callable[[Callable[..., Any], Sequence[Var]], list[Var]],
    ) -> None:
        """`emit` adds the equations of a function to the program."""
        self._sizes = sizes
        self._positions = positions
        self._emit = emit

    def split(self, args: Sequence[Var], specs: Sequence[Any], joins: Joins) -> list[list[Var]]:
        shards: list[list[Var]] = [[] for _ in self._positions]
        for arg, spec in zip(args, specs, strict=True):
            counts, places = self._grid(spec)
            blocks = joins.get((arg, counts)) or {
                place: self._emit(partial(_block, counts, place), [arg])[0]
                for place in dict.fromkeys(places)
            }
            joins[arg, counts] = blocks
            for shard, place in zip(shards, places, strict=True):
                shard.append(blocks[place])
        return shards

    def join(
        self, results: Sequence[Sequence[Var]], specs: Sequence[Any], joins: Joins
    ) -> list[Var]:
        joined = []
        for parts, spec in zip(zip(*results, strict=True), specs, strict=True):
            counts, places = self._grid(spec)
            blocks = {place: parts[places.index(place)] for place in np.ndindex(*counts)}
            joined += self._emit(partial(_assemble, counts), list(blocks.values()))
            joins[joined[-1], counts] = blocks
        return joined

    def collective(self, name: str, params: Any, args: Sequence[Sequence[Var]]) -> list[list[Var]]:
        axes = _axes(params["axes"] if "axes" in params else params["axis_name"])
        if name == "axis_index":
            return [[Fill(np.dtype("int32"), (), self._index(at, axes))] for at in self._positions]
        # Under vmap, `axes` also has integers, which are axes of the operand.
        local = tuple(axis for axis in axes if isinstance(axis, int))
        named = tuple(axis for axis in axes if axis not in local)
        rule = partial(COLLECTIVES[name], params)
        results: list[list[Var]] = [[] for _ in args]
        for members in self._groups(named, params.get("axis_index_groups")):
            for operand in range(len(args[0])):
                made = self._emit(rule, [args[member][operand] for member in members])
                if local:
                    over: Any = {"pmax": jnp.max, "pmin": jnp.min}.get(name, jnp.sum)
                    made = self._emit(partial(over, axis=local), made)
                for rank, member in enumerate(members):
                    results[member].append(made[rank % len(made)])
        return results

    def _index(self, position: Position, axes: Sequence[Any]) -> int:
        return reduce(lambda index, axis: index * self._sizes[axis] + position[axis], axes, 0)

    def _groups(self, axes: Sequence[Any], subgroups: Any) -> list[list[int]]:
        """The numbers of the shards that communicate, in the order of their index along `axes`."""
        groups: dict[Any, dict[int, int]] = defaultdict(dict)
        for shard, position in enumerate(self._positions):
            others = tuple(at for axis, at in position.items() if axis not in axes)
            groups[others][self._index(position, axes)] = shard
        return [
            [group[index] for index in indexes]
            for group in groups.values()
            for indexes in subgroups or [sorted(group)]
        ]

    def _grid(self, spec: Any) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
        """The number of blocks along each axis of an array, and which one each shard has."""
        entries = getattr(spec, "partitions", spec)
        axes = [[axis for axis in _axes(entry) if axis in self._sizes] for entry in entries]
        counts = tuple(math.prod(self._sizes[axis] for axis in own) for own in axes)
        return counts, [tuple(self._index(at, own) for own in axes) for at in self._positions]


def _block(counts: Sequence[int], place: Sequence[int], x: Any) -> Any:
    for axis, (count, at) in enumerate(zip(counts, place, strict=True)):
        if count > 1:
            size = x.shape[axis] // count
            x = lax.slice_in_dim(x, at * size, (at + 1) * size, axis=axis)
    return x


def _assemble(counts: Sequence[int], *blocks: Any) -> Any:
    parts = list(blocks)
    for axis, count in reversed(list(enumerate(counts))):
        if count > 1:
            starts = range(0, len(parts), count)
            parts = [lax.concatenate(parts[start : start + count], axis) for start in starts]
    return parts[0]
