"""What `nanhunt.watch` needs from JAX.

A step is a function from a flat list of inputs (its arguments and slots) to one of outputs (its
result and the slots again). An input that is an output of the step before is state. A re-run gets
that from its own previous step, so only the other inputs have to be kept.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from nanhunt.catch.adapter import Adapter, Call, Probe, Remembered
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.python_state import PythonState
from nanhunt.catch.reach import Reach
from nanhunt.jax import annotations, arrays, internals, trees
from nanhunt.jax.checks import Check, ScalarCheck, is_inexact
from nanhunt.jax.outline import Declarations
from nanhunt.jax.recorder import JaxRecorder, Recording
from nanhunt.jax.shortcut import Shortcut
from nanhunt.jax.signature import Flat, Signature
from nanhunt.jax.slots import Slots
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable

# A larger NumPy batch is copied only if the program has been seen to write to one.
_ALWAYS_COPIED_BYTES = 1 << 15
_WARY_STEPS = 3
_SAMPLES = 16
_SIZED = (np.ndarray, internals.ArrayImpl)


@dataclass
class _Inputs:
    function: Callable[..., Any]
    structure: Any
    slots: Slots
    # Where each input that is state lay among the outputs of the step before.
    sources: dict[int, int]
    others: dict[int, Any]


class JaxAdapter(Adapter):
    records_live = True

    def __init__(self, options: WatchOptions) -> None:
        internals.names.require("watch")
        annotations.install()
        self._copies = options.copies_parameters
        self._slots = Slots()
        # The last step's result, and its flat outputs if they have been needed.
        self._result: Any = None
        self._flat: list[Any] | None = None
        self._shortcut: Shortcut | None = None
        self._signatures: dict[Any, Signature] = {}
        self._signature: Signature | None = None
        self._donated: dict[Any, set[int]] = {}
        self._running: tuple[Call, Flat | None] | None = None
        self._check: Check | None = None
        self._recorded: Call | None = None
        self._batches = _Batches()

    def accepts(self, call: Call) -> bool:
        return internals.is_top_level() and not internals.is_watching()

    def discover(self, reach: Reach, python_state: PythonState) -> None:
        self._slots = Slots(reach)

    def declare_inputs(self, call: Call) -> Declarations:
        """Names what a recorded step is given."""
        return Declarations(_entries(_arguments(call) | self._slots.named()), is_call=True)

    def declare_outputs(self, declared: Declarations, call: Call, result: Any) -> None:
        arguments = _arguments(call)
        after = _entries(arguments | self._slots.named())
        earlier = {(path, id(array)) for path, array in declared.before}
        changed = {path[0] for path, array in after if (path, id(array)) not in earlier}
        # What the step only closes over is a constant.
        named = changed.union(arguments)
        declared.before = [entry for entry in declared.before if entry.path[0] in named]
        declared.after = trees.entries(("result",), result)
        declared.after += [entry for entry in after if entry.path[0] in changed]

    def snapshot(self, call: Call, recycled: Any) -> dict[int, Any]:
        leaves, structure = self._flatten(call)
        sources = self._sources(leaves)
        state = self._protected({at: leaves[at] for at in sources}, self._donated.get(structure))
        return jax.block_until_ready({sources[at]: leaf for at, leaf in state.items()})

    def remember(self, call: Call) -> Remembered:
        known, shortcut, others = self._signature, self._shortcut, None
        donated: set[int] | None
        # After a thorough check the leaves are at hand, and show whether the shortcut still holds.
        if shortcut is not None and self._flat is None:
            others = shortcut.other_inputs(call, self._result)
        if known is not None and shortcut is not None and others is not None:
            structure, sources, donated = known.inputs, shortcut.sources, known.donated
            self._running = call, None
        else:
            leaves, structure = flat = self._flatten(call)
            sources, donated = self._sources(leaves), self._donated.get(structure)
            others = {at: leaf for at, leaf in enumerate(leaves) if at not in sources}
            self._running = call, flat
            self._learn(call, structure, sources)
        others = self._protected(self._batches.kept(others), donated)
        nbytes = sum([leaf.nbytes for leaf in others.values() if isinstance(leaf, _SIZED)])
        return Remembered(_Inputs(call.function, structure, self._slots, sources, others), nbytes)

    def begin(self, call: Call, thorough: bool) -> None:
        running = self._running
        if running is None or running[0] is not call:
            self._shortcut, self._running = None, (call, self._flatten(call))
        elif thorough and running[1] is None:
            self._running = call, self._flatten(call)

    def end(self, result: Any, thorough: bool) -> Probe:
        assert self._running is not None
        (call, flat), self._running = self._running, None
        self._result, self._flat = result, None
        leaves, shortcut = None, self._shortcut
        if shortcut is not None and not thorough:
            leaves = shortcut.other_outputs(result)
            if leaves is not None and shortcut.scalars:
                scalars = [leaves[at] for at in shortcut.scalars]
                return ScalarCheck(scalars, partial(self._start_check, leaves, self._signature))
        if leaves is None:
            leaves = self._examine(call, flat or self._flatten(call), result, thorough)
        self._check = self._start_check(leaves, self._signature)
        return self._check

    def state_is_bad(self, call: Call | None) -> bool:
        known = self._signature
        if known is None:
            return False
        outputs = self._outputs()
        leaves = {at: outputs[at] for at in known.changing if at < len(outputs)}
        if call is not None:
            inputs, structure = self._flatten(call)
            if structure == known.inputs:
                leaves = {at: inputs[known.feeds[at]] for at in leaves}
        return self._start_check(dict(sorted(leaves.items())), known).read().bad_state

    def is_failure(self, error: Exception) -> bool:
        return isinstance(error, FloatingPointError) or "checkify" in type(error).__module__

    @contextlib.contextmanager
    def excursion(self) -> Iterator[None]:
        present, values = (self._result, self._flat, self._signature), self._slots.read()
        try:
            yield
        finally:
            self._result, self._flat, self._signature = present
            self._shortcut = None
            self._slots.write(values)

    def restore(self, snapshot: Mapping[int, Any]) -> None:
        self._flat = [snapshot.get(at) for at in range(max(snapshot, default=-1) + 1)]

    def recall(self, content: _Inputs) -> Call:
        leaves = {at: self._outputs()[source] for at, source in content.sources.items()}
        leaves = self._protected(leaves | content.others, self._donated.get(content.structure))
        if any(map(_is_deleted, leaves.values())):
            raise RuntimeError("its arguments were donated, and there is no copy of them")
        args, kwargs, values = content.structure.unflatten([leaves[at] for at in sorted(leaves)])
        content.slots.write(values)
        return Call(content.function, args, kwargs)

    def skipped_result(self, call: Call, result: Any) -> Any:
        assert self._signature is not None
        inputs, feeds = self._flatten(call)[0], self._signature.feeds
        leaves, structure = jax.tree.flatten(result, self._slots.is_leaf)
        leaves = [inputs[feeds[at]] if at in feeds else leaf for at, leaf in enumerate(leaves)]
        self._flat = leaves + jax.tree.leaves(self._slots.read(), self._slots.is_leaf)
        self._result = structure.unflatten(leaves)
        return self._result

    def start_recording(self, call: Call, options: RecorderOptions) -> Recorder:
        recorder = JaxRecorder(options)
        self._recorded = call
        recorder.declared = self.declare_inputs(call)
        recorder.start()
        return recorder

    def stop_recording(self, recorder: Any, result: Any, error: BaseException | None) -> None:
        recorder.stop(error)
        assert self._recorded is not None
        call, self._recorded = self._recorded, None
        self.declare_outputs(recorder.declared, call, result)

    def excuses(self, recorder: Any) -> bool:
        if self._check is None or not self._check.failing():
            return False
        self._check.tolerate(recorder.recording().outcome().discarded_gradients)
        return True

    def salvage(self, snapshot: Any, content: _Inputs) -> Writable | None:
        leaves = [content.others.get(at) for at in range(content.structure.num_leaves)]
        args, kwargs, _ = content.structure.unflatten(leaves)
        batch = _entries(_arguments(Call(content.function, args, kwargs)))
        return Recording([], Declarations(batch=[(entry, 0) for entry in batch]), RecorderOptions())

    def _outputs(self) -> list[Any]:
        if self._flat is None:
            self._flat = jax.tree.leaves(self._result)
        return self._flat

    def _learn(self, call: Call, structure: Any, sources: dict[int, int]) -> None:
        known, self._shortcut = self._signature, None
        if known is not None and known.inputs == structure:
            known.learn(sources)
            if self._slots.is_empty and max(known.changing, default=0) < known.returned:
                shortcut = Shortcut(known, call, self._result, sources)
                self._shortcut = shortcut if shortcut.is_usable else None

    def _examine(self, call: Call, flat: Flat, result: Any, thorough: bool) -> dict[int, Any]:
        """Finds the step's signature, and gives the outputs to check."""
        inputs, structure = flat
        # A plain function may also have put its results into a dict that it was given.
        changed = [] if internals.is_jitted(call.function) else [*call.args]
        tree = [result, *self._slots.read(), *changed]
        leaves, outputs = jax.tree.flatten(tree, self._slots.is_leaf)
        known, self._flat = self._signature, leaves
        if known is None or (known.inputs, known.outputs) != (structure, outputs):
            if (structure, outputs) not in self._signatures:
                names = [*_arguments(call)], self._slots.names()
                self._signatures[structure, outputs] = Signature(flat, (leaves, outputs), *names)
            known = self._signature = self._signatures[structure, outputs]
            known.donated = self._donated.setdefault(structure, set())
            self._shortcut, thorough = None, True
        if thorough:
            known.note_donation({at for at, leaf in enumerate(inputs) if _is_deleted(leaf)})
        chosen = (
            known.inexact if thorough else [at for at in known.inexact if at not in known.feeds]
        )
        if chosen and chosen[-1] >= known.returned:
            untouched = set(map(id, inputs))
            chosen = [at for at in chosen if at < known.returned or id(leaves[at]) not in untouched]
        known.changing.update(at for at in chosen if at in known.feeds)
        return {at: leaves[at] for at in chosen}

    def _flatten(self, call: Call) -> Flat:
        tree = call.args, dict(call.kwargs), self._slots.read()
        return jax.tree.flatten(tree, self._slots.is_leaf)

    def _sources(self, leaves: Sequence[Any]) -> dict[int, int]:
        # Of two places with one array, the first: the result comes before the arguments.
        outputs = self._outputs()
        places = dict(zip(map(id, outputs[::-1]), range(len(outputs) - 1, -1, -1), strict=True))
        return {
            at: places[id(leaf)]
            for at, leaf in enumerate(leaves)
            if id(leaf) in places and isinstance(leaf, jax.Array)
        }

    def _protected(self, leaves: dict[int, Any], donated: set[int] | None) -> dict[int, Any]:
        """With copies of those that the step donates. Until it has run, that may be any."""
        at_risk = leaves if donated is None else donated.intersection(leaves)
        if not (at_risk and self._copies):
            return leaves
        chosen = [at for at in at_risk if isinstance(leaves[at], jax.Array)]
        copies = arrays.device_copy([leaves[at] for at in chosen])
        return leaves | dict(zip(chosen, copies, strict=True))

    def _start_check(self, leaves: Mapping[int, Any], known: Signature | None) -> Check:
        assert known is not None
        alive = {at: x for at, x in leaves.items() if is_inexact(x) and not _is_deleted(x)}
        at_risk = (known.feeds if known.is_learned else alive) if known.donated else ()
        return Check(alive, known.feeds, at_risk, known.tolerance, known.names)


class _Batches:
    """Copies NumPy arrays, since a loader may fill the same buffer again."""

    def __init__(self) -> None:
        self._fingerprints: list[tuple[Any, bytes]] = []
        self._steps = 0
        self._are_reused = False

    def kept(self, leaves: dict[int, Any]) -> dict[int, Any]:
        for array, seen in self._fingerprints:
            self._are_reused |= _fingerprint(array) != seen
        self._fingerprints.clear()
        self._steps += 1
        for at, leaf in leaves.items():
            if not isinstance(leaf, np.ndarray):
                continue
            is_large = leaf.nbytes > _ALWAYS_COPIED_BYTES
            if is_large and not self._are_reused:
                self._fingerprints.append((leaf, _fingerprint(leaf)))
            if not is_large or self._are_reused or self._steps <= _WARY_STEPS:
                leaves[at] = leaf.copy()
        return leaves


def _fingerprint(array: Any) -> bytes:
    return array.flat[:: array.size // _SAMPLES + 1].tobytes()


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def _entries(roots: Mapping[str, Any]) -> list[trees.Entry]:
    return [entry for name, tree in roots.items() for entry in trees.entries((name,), tree)]


def _arguments(call: Call) -> dict[str, Any]:
    """By name, in the order in which a pytree has them."""
    names = _parameter_names(call.function, len(call.args))
    return dict(zip(names, call.args, strict=True)) | dict(sorted(call.kwargs.items()))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind < inspect.Parameter.VAR_POSITIONAL]
    return (names + [f"argument{number}" for number in range(len(names), count)])[:count]
