"""Finds the steps of an unmodified program, for `nanhunt record`.

All calls are logged as they run. A step begins with a gradient computation, compiled or not, and
takes in the update that follows. It is run op by op only if it is kept, or holds NaN or Inf.
"""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from nanhunt.catch.adapter import Reading
from nanhunt.catch.reporter import Failure
from nanhunt.jax import annotations, internals, trees
from nanhunt.jax.capture import Call, Capture, Held
from nanhunt.jax.checks import Measure, is_inexact, measure_on_host, read_numbers
from nanhunt.jax.outline import Declarations
from nanhunt.jax.recorder import Recording
from nanhunt.launch.session import Hook, Session
from nanhunt.messages import warn_unchecked
from nanhunt.step.recorder import RecorderOptions

# The limits on what is kept while waiting for a step, and for the update that ends one.
_MAX_IDLE_CALLS = 4096
_MAX_ACCUMULATED = 256


class _Step:
    def __init__(self, number: int, variables: list[trees.Entry], is_compiled: bool) -> None:
        self.number = number
        self.variables = variables
        self.is_compiled = is_compiled
        # Its last call so far. What follows may be the preparation of the next step.
        self.last: Call | None = None
        self.results: list[Held] = []
        self.passes = 0
        self.in_backward = False
        self.is_consumed = False
        self.loss: Held | None = None
        self._latest_scalar: Held | None = None
        # The gradients and what is computed from them, and the shapes that those may have.
        self.learned: set[Held] = set()
        self.updated: set[Held] = set()
        self.shapes: set[tuple[int, ...]] = {()}

    def add(self, call: Call, part: str | None) -> None:
        if part is None:
            self._add_if_update(call)
            return
        if part == "jvp":
            # This forward pass may yet turn out to be the next step's.
            self.passes += self.in_backward
            self.in_backward = False
            scalars = [held for held in call.made if not held.shape and is_inexact(held.array)]
            self._latest_scalar = scalars[0] if scalars else self._latest_scalar
            return
        if not self.in_backward and self._latest_scalar is not None:
            self.loss = self._latest_scalar
            self.results.append(self.loss)
        self.last, self.in_backward = call, True
        self.learned.update(call.made)
        self.shapes.update(held.shape for held in call.made)
        self.results += call.made

    def _add_if_update(self, call: Call) -> None:
        reads_gradients = not self.learned.isdisjoint(call.read)
        if call.kind == "fetch" or not reads_gradients:
            return
        # A forward pass on new data, as for an evaluation, has other shapes.
        sizes = {math.prod(shape) for shape in self.shapes}
        if all(math.prod(held.shape) in sizes for held in call.arrays) or _is_optimizer(call):
            self.last = call
            self.learned.update(call.made)
            self.updated.update(call.made)
            self.results += call.made
            self.is_consumed |= any(held.shape for held in call.made) or self.shapes == {()}

    def ends_before(self, call: Call, part: str | None) -> bool:
        if part == "whole" or (part == "jvp" and self.is_compiled):
            return True
        if part != "jvp":
            return False
        # Gradients that are added up belong to one step, until the parameters change.
        is_alone = self.in_backward and (not self.is_consumed or self.passes >= _MAX_ACCUMULATED)
        return is_alone or not self.updated.isdisjoint(call.read)


def _is_optimizer(call: Call) -> bool:
    return any(
        "optax" in code.co_filename for code, _ in internals.raw_frames(call.source_info.traceback)
    )


class JaxHook(Capture, Hook):
    def __init__(self, session: Session) -> None:
        internals.names.require("record")
        super().__init__()
        annotations.install()
        self._session = session
        self._step: _Step | None = None
        self._has_trained = False
        self._has_changed_state = False
        self._count = 0
        self._harmless: set[Hashable] = set()
        self._fetched: tuple[Recording, Failure] | None = None
        self._hooks = contextlib.ExitStack()
        self.install(self._hooks)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._hooks.close()
        try:
            yield
        finally:
            self.install(self._hooks)

    def finish(self) -> None:
        self._hooks.close()
        self._guarded(self._close, [], False)
        if self.failure is None and self._fetched is not None and not self._has_trained:
            self._session.fail(*self._fetched, may_raise=False)

    def failed(self) -> None:
        text = f"nanhunt has stopped recording JAX, and the training goes on: {self.failure!r}"
        warn_unchecked(text, "jax")

    def starting(self, call: Call) -> None:
        part, step = call.part, self._step
        if part is None or part == "transpose" or (step and not step.ends_before(call, part)):
            return
        if not self._session.claim("jax"):
            return
        variables = [] if part == "whole" else trees.program_variables()
        if not self._has_trained:
            # All that came before made the starting state.
            self._has_trained, self._count = True, 0
            self.keep_only([] if part == "whole" else self._forward_calls())
        self._close(variables, may_raise=True)
        self.keep_only(self._preparation(call))
        self._step = _Step(self._count, variables, part == "whole")
        self._count += 1

    def ended(self, call: Call) -> None:
        part = call.part
        if self._step is not None:
            self._step.add(call, part)
            if part == "whole":
                self._judge_early(self._step)
        elif not self._has_trained:
            self._without_gradients(call)
        if len(self.calls) > _MAX_IDLE_CALLS and part is None and self._is_idle():
            self._close([], may_raise=True)
            self.keep_only(self.calls[-_MAX_IDLE_CALLS // 2 :])

    def _is_idle(self) -> bool:
        step = self._step
        return step is None or (step.in_backward and step.last not in self.calls[-_MAX_IDLE_CALLS:])

    def _forward_calls(self) -> list[Call]:
        return [call for call in self.calls if call.part == "jvp"]

    def _preparation(self, first: Call) -> list[Call]:
        """The earlier calls that go into a step: its forward pass so far, and any birth of NaN.

        Otherwise their results count as its batch, so that reports can give its rows.
        """
        forward = set(self._forward_calls())
        needed = {held for call in (first, *forward) for held in call.read}
        bad = {held for held in needed if held.counts().bad}
        behind = []
        for call in reversed(self.calls):
            if call not in forward and not bad.isdisjoint(call.made):
                behind.append(call)
                bad.update(held for held in call.read if held.counts().bad)
        is_born = any(not any(held.counts().bad for held in call.read) for call in behind)
        kept = forward.union(behind if is_born else ())
        return [call for call in self.calls if call in kept]

    def _judge_early(self, step: _Step) -> None:
        """A bad gradient has to wait, since the program may yet test it and skip the update."""
        if not self._session.skips(step.number) and (look := self._suspicion(step.results)):
            recording = _recording(self.calls)
            symptom = recording.symptom()
            if symptom is not None and symptom["kind"] != "gradient":
                self._step = None
                self._session.fail(recording, Failure(step.number, symptom))
            elif symptom is None:
                self._excuse(look)
                step.results = []

    def _suspicion(self, results: Sequence[Held]) -> Hashable | None:
        """Where the results hold NaN or Inf, unless that same pattern has proved harmless."""
        counts = [held.counts() for held in results]
        look = tuple((at, bool(own.nan)) for at, own in enumerate(counts) if own.bad)
        return look if look and look not in self._harmless else None

    def _excuse(self, look: Any) -> None:
        if not any(has_nan for _, has_nan in look):
            self._harmless.add(look)

    def _close(self, variables: list[trees.Entry], may_raise: bool) -> None:
        step, session = self._step, self._session
        self._step = None
        if step is None or step.last is None:
            return
        end = self.calls.index(step.last) + 1
        calls, self.calls = self.calls[:end], self.calls[end:]
        if session.skips(step.number):
            return
        collapse = session.note(step.number, _reading(step, calls))
        look = self._suspicion(step.results)
        if look or collapse or session.options.keeps(step.number):
            recording = _recording(calls, _declarations(step, calls, variables), not collapse)
            if (symptom := recording.symptom()) is not None:
                failure = Failure(step.number, symptom)
                failure.notes += [collapse] if collapse else []
                session.fail(recording, failure, may_raise)
                return
            self._excuse(look or ())
            if session.options.keeps(step.number):
                session.keep(recording, step.number)

    def _without_gradients(self, call: Call) -> None:
        """A step is a compiled call: one that changes state, if the program makes any such.

        NaN counts in state, or once Python reads it.
        """
        session = self._session
        if call.kind == "fetch" and self._fetched is None and call.read[0].counts().bad:
            recording = _recording(self.calls)
            symptom, number = recording.symptom(), max(self._count - 1, 0)
            if symptom and not session.skips(number) and session.claim("jax", trains=False):
                # It may yet turn out to be a look at the data before training.
                self._fetched = recording, Failure(number, symptom)
        if not call.is_users_function:
            return
        changes_state = _threads_state(call)
        if changes_state and not self._has_changed_state:
            self._has_changed_state, self._count = True, 0
        if changes_state != self._has_changed_state or not session.claim("jax", trains=False):
            return
        number, self._count = self._count, self._count + 1
        self.calls.remove(call)
        self.keep_only([*self._preparation(call), call])
        is_kept = session.options.keeps(number) and changes_state
        if not session.skips(number) and ((look := self._suspicion(call.made)) or is_kept):
            recording = _recording(self.calls)
            symptom = recording.symptom()
            if symptom is not None and symptom["kind"] == "state":
                session.fail(recording, Failure(number, symptom))
            elif symptom is None:
                self._excuse(look or ())
                if is_kept:
                    session.keep(recording, number)


def _threads_state(call: Call) -> bool:
    first = next(iter(call.read), None)
    return first is not None and any(
        (held.shape, held.dtype) == (first.shape, first.dtype) for held in call.made
    )


def _declarations(step: _Step, calls: Sequence[Call], variables: list[trees.Entry]) -> Declarations:
    if variables or not step.updated:
        return Declarations(before=step.variables, after=variables)
    # With no variables to name them, the last results of the update stand for the new state.
    read = {held for call in calls for held in call.read}
    unread = [held for held in step.results if held in step.updated and held not in read]
    after = [trees.Entry((f"update{at}",), held.array) for at, held in enumerate(unread)]
    return Declarations(before=step.variables, after=after, ends_with_after=True)


def _recording(
    calls: Sequence[Call], declared: Declarations | None = None, excuses: bool = True
) -> Recording:
    options = RecorderOptions(excuses_gradients=excuses)
    return Recording(list(calls), declared or Declarations(), options)


def _reading(step: _Step, calls: Sequence[Call]) -> Reading:
    """The step's numbers for the history, with the state as the step was given it."""
    if not step.is_compiled:
        return Reading(loss=None if step.loss is None else measure_on_host(step.loss.data()).size)
    whole = next(call for call in calls if call.part == "whole")
    results = whole.results or []
    names, paths = internals.signature(whole.params.get("jaxpr"), len(whole.operands), len(results))
    given = zip(names, whole.operands, strict=True)
    state = {name: held for name, held in given if isinstance(held, Held)}
    first = next(iter(state), "").partition("[")[0].partition(".")[0]
    state = {name: held for name, held in state.items() if name.startswith(first) or not held.shape}
    # The loss is a scalar near the root of the result, and as a rule the last one.
    made = [(path, held) for path, held in zip(paths, results, strict=True) if held is not None]
    scalars = sorted(
        ((path, held) for path, held in reversed(made) if not held.shape),
        key=lambda pair: len(trees.parse_path(pair[0])),
    )
    return read_numbers(_sizes(state.items()), _sizes(scalars))


def _sizes(named: Iterable[tuple[str, Held]]) -> dict[str, Measure]:
    return {
        ".".join(trees.parse_path(name)): measure_on_host(held.data())
        for name, held in named
        if is_inexact(held.array) and not held.is_lost()
    }
