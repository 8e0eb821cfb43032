"""Runs a past step again under the recorder, in the sandbox, and then undoes its effects."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanhunt.catch.adapter import Adapter, StepAborted, StepCall
from nanhunt.catch.failure import Failure
from nanhunt.catch.python_state import PythonState, SavedPython
from nanhunt.catch.sandbox import sandbox
from nanhunt.catch.stream_guard import StreamGuard
from nanhunt.messages import warn
from nanhunt.step.recorder import Recorder, RecorderOptions, Writable
from nanhunt.step.rule import Reading, Symptom

# Leaves are not copied: that would copy the model, and nothing else writes during a re-run.
BAD_STEP = RecorderOptions(outside_writes=False, excuses_gradients=False)
SPIKE = RecorderOptions(outside_writes=False)

_NOT_REPRODUCED = (
    "The failure did not reproduce when the step was run again. The trace holds the batch, and "
    "the state as the re-run found it; the next failure will be traced live. Name what the step "
    "changes out of nanhunt's sight in state=, or run the training under `nanhunt record`."
)


@dataclass(slots=True, eq=False)
class PastStep:
    number: int
    snapshot: Any
    content: Any
    python_state: PythonState
    python: SavedPython
    # For a graph: the call before it, back to the one at which the snapshot was taken.
    earlier: "PastStep | None"
    is_graph: bool
    batch_bytes: int
    # The live recording, if it had one.
    recorder: Recorder | None = None
    error: BaseException | None = None


class Rerun(NamedTuple):
    recorder: Recorder
    error: BaseException | None
    # The type of the iterator or queue before which it was stopped.
    stopped_at: str | None

    def why_no_symptom(self) -> str:
        if self.stopped_at is None:
            return _NOT_REPRODUCED
        return (
            f"The step could not be run again, because it takes from a {self.stopped_at}, which "
            "has moved on. Pass what it takes as an argument, or run the training under "
            "`nanhunt record`. The next failure will be traced live."
        )


def rewind(adapter: Adapter, step: PastStep) -> StepCall:
    """Brings the framework's state to where it was before the step, and gives its call."""
    chain = [step]
    while chain[-1].earlier is not None:
        chain.append(chain[-1].earlier)
    adapter.restore(step.snapshot)
    with sandbox() if step.earlier else contextlib.nullcontext():
        for earlier in chain[:0:-1]:
            _run(adapter, adapter.load_inputs(earlier.content), None)
    return adapter.load_inputs(step.content)


@contextlib.contextmanager
def rerun(
    adapter: Adapter,
    step: PastStep,
    options: RecorderOptions = BAD_STEP,
    within: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    is_healthy: bool = False,
) -> Iterator[Rerun]:
    """Runs a step again. The recording reads live tensors, so write it inside the block."""
    state, guard = step.python_state, StreamGuard(only_reads=not is_healthy)
    present, variables = state.save(), step.python.variables
    try:
        with adapter.preserving_state(step.snapshot):
            state.load(step.python._replace(variables=list(map(guard.stand_in, variables))))
            call = guard.stand_ins_for(rewind(adapter, step))
            # Only now, since loading the state has refilled its short lists.
            stand_ins = guard.stand_ins_in([*state.containers, *variables], state.library_cells)
            with sandbox(), stand_ins, within():
                recorder = adapter.start_recording(call, options)
                error = _run(adapter, call, recorder)
            yield Rerun(recorder, error, guard.stopped_at)
    finally:
        state.load(present)


@contextlib.contextmanager
def recording_of(
    adapter: Adapter,
    step: PastStep,
    options: RecorderOptions,
    within: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Iterator[Recorder]:
    """A healthy step's live recording, or else that of a re-run which leaves no effect.

    It raises if there can be neither.
    """
    if step.recorder is not None:
        yield step.recorder
        return
    if not adapter.can_rerun:
        raise RuntimeError("it cannot be run again")
    if not adapter.can_rewind(step.content):
        raise RuntimeError("there is no copy of the state from before its update")
    with (
        step.python_state.containers_put_back(step.python),
        rerun(adapter, step, options, within, is_healthy=True) as run,
    ):
        if run.stopped_at is not None:
            raise RuntimeError(
                f"running it again would use its {run.stopped_at} twice; do that outside the "
                "step, or use `nanhunt record`"
            )
        if run.error is not None:
            raise RuntimeError(f"running it again gave {run.error!r}")
        yield run.recorder


def _run(adapter: Adapter, call: StepCall, recorder: Recorder | None) -> BaseException | None:
    result, error = None, None
    try:
        adapter.begin(call)
        result = adapter.invoke(call)
    except StepAborted:
        pass
    except (Exception, SystemExit) as raised:
        error = raised
    finally:
        if recorder is not None:
            adapter.stop_recording(recorder, result, error)
        adapter.end(result)
    return error


def symptom_shown(run: Rerun, step: PastStep, seen: Reading, ignore: Any) -> Symptom | None:
    """The re-run's symptom. It raises if the re-run failed in another way than the step."""
    symptom = run.recorder.reading().ignoring(ignore).symptom
    kind = symptom and symptom["kind"]
    if kind == "raised" and type(run.error) is not type(step.error):
        raise RuntimeError(f"the re-run failed in another way, with {run.error!r}")
    if kind == "loss" and seen.has("gradient") and not seen.has("loss") and not step.is_graph:
        raise RuntimeError("the re-run failed in another way, with a bad loss")
    return symptom


def batch_only_trace(
    adapter: Adapter, step: PastStep, failure: Failure, reason: str
) -> Writable | None:
    warn(f"nanhunt could not run step {failure.step} again, to reproduce it: {reason}")
    failure.notes.append(
        f"The step could not be run again ({reason}). The trace holds its batch, and what there "
        "was of the state."
    )
    try:
        return adapter.batch_only_trace(step.snapshot, step.content)
    except Exception as problem:
        warn(f"nanhunt could not save the batch of step {failure.step}: {problem!r}")
        return None
