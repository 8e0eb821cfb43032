"""The hooks on the ways to run a session."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from nanhunt.catch.sandbox import replaying
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import observers
from nanhunt.tensorflow.capture.datasets import graph_feeds
from nanhunt.tensorflow.core.origin import thread, unlogged
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.sessions.plan import Plan
from nanhunt.tensorflow.sessions.runs import Runs, SessionRun, admit, guarded
from nanhunt.tensorflow.sessions.variables import Mirror, mirrors

Original = Callable[..., Any]

# For each session, by the names of the feeds, fetches and targets.
_known: weakref.WeakKeyDictionary[Any, dict[Any, Runs]] = weakref.WeakKeyDictionary()


def _is_observed() -> bool:
    return thread.step is not None or thread.log is not None


def _runs_of(session: Any, *parts: Any) -> Runs:
    if session not in mirrors:
        mirrors[session] = Mirror(session)
    known, key = _known.setdefault(session, {}), internals.session_names(*parts)
    if key not in known:
        elements = ([session.graph.as_graph_element(name) for name in names] for names in key)
        known[key] = Runs(Plan(session.graph, *elements), mirrors[session])
    return known[key]


def _begin(original: Original, session: Any, *args: Any) -> SessionRun | None:
    options, feeds, fetches, targets, metadata = args
    if replaying():
        raise RuntimeError("the step makes more runs of its session than it made the first time")

    def native(extra: list[Tensor]) -> Any:
        more = [*fetches, *map(internals.session_output, extra)]
        results = original(session, options, feeds, more, targets, metadata)
        if plan.traits.has_gradients and not plan.is_observable and is_observed:
            admit("it needs a placeholder that is not fed")
        return results

    is_observed = _is_observed()
    with unlogged(), guarded():
        runs = _runs_of(session, feeds, fetches, targets)
        plan, arrays = runs.plan, list(feeds.values())
        if plan.uses_iterators:
            fed = zip((x.name for x in plan.feeds), arrays, strict=True)
            graph_feeds.setdefault(session.graph, {}).update(() if plan.is_observable else fed)
        if plan.traits.has_gradients and not is_observed:
            observers.unseen_gradients()
        return SessionRun(runs, arrays, native, is_observed and plan.is_observable)
    return None


def _run(original: Original, session: Any, *args: Any) -> Any:
    is_heard = _is_observed() or observers.listeners or session in mirrors
    if is_heard and not thread.is_called_back and internals.names.has(internals.SESSIONS):
        with internals.eagerly():
            begin = functools.partial(_begin, original, session, *args)
            run = begin() if thread.step is None else thread.step.take_once("Session", begin)
            if run is not None:
                return run.run()
    return original(session, *args)


def _partial_run(original: Original, *args: Any) -> Any:
    if _is_observed():
        admit("it is made with partial_run")
    return original(*args)


def _make_callable(original: Original, session: Any, options: Any) -> Any:
    """The graph mode of `tf_keras` runs these, which go by another way into the runtime."""
    native = original(session, options)
    is_plain = {field.name for field, _ in options.ListFields()} <= {"feed", "fetch", "target"}
    feeds, fetches, targets = (
        list(map(session.graph.as_graph_element, names))
        for names in (options.feed, options.fetch, options.target)
    )

    def run(*values: Any, run_metadata: Any = None) -> list[Any]:
        if is_plain and run_metadata is None and internals.names.has(internals.SESSIONS):
            fed = zip(feeds, values, strict=True)
            arguments = internals.session_arguments(fed, fetches, targets)
            return _run(internals.run_session, session, *arguments)
        if _is_observed():
            admit("it has options, or takes its data from other tensors")
        return native(*values, run_metadata=run_metadata)

    return run


HOOKS: dict[str, Original] = {
    "session_run": _run,
    "session_partial_run": _partial_run,
    "session_callable": _make_callable,
}
