"""The hooks on the ways to run a session."""

import functools
import weakref
from typing import Any

from nanhunt.catch.sandbox import replaying
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import op_hooks
from nanhunt.tensorflow.capture.datasets import graph_feeds
from nanhunt.tensorflow.capture.thread_state import thread, unlogged
from nanhunt.tensorflow.internals import Original, Tensor
from nanhunt.tensorflow.sessions.plan import RunPlan
from nanhunt.tensorflow.sessions.runs import (
    PreparedRun,
    SessionRun,
    warn_on_error,
    warn_unchecked_run,
)
from nanhunt.tensorflow.sessions.variables import VariableCopies, session_copies

# For each session, by the names of the feeds, fetches and targets.
_known: weakref.WeakKeyDictionary[Any, dict[Any, PreparedRun]] = weakref.WeakKeyDictionary()


def _is_observed() -> bool:
    return thread.observer is not None or thread.log is not None


def _prepared_run(session: Any, *parts: Any) -> PreparedRun:
    if session not in session_copies:
        session_copies[session] = VariableCopies(session)
    known, key = _known.setdefault(session, {}), internals.session_names(*parts)
    if key not in known:
        elements = ([session.graph.as_graph_element(name) for name in names] for names in key)
        known[key] = PreparedRun(RunPlan(session.graph, *elements), session_copies[session])
    return known[key]


def _begin(original: Original, session: Any, *args: Any) -> SessionRun | None:
    options, feeds, fetches, targets, metadata = args
    if replaying():
        raise RuntimeError("the step makes more runs of its session than it made the first time")

    def native(extra: list[Tensor]) -> Any:
        more = [*fetches, *map(internals.session_output, extra)]
        results = original(session, options, feeds, more, targets, metadata)
        if plan.traits.has_gradients and not plan.is_checkable and is_observed:
            warn_unchecked_run("it needs a placeholder that is not fed")
        return results

    is_observed = _is_observed()
    with unlogged(), warn_on_error():
        prepared = _prepared_run(session, feeds, fetches, targets)
        plan, arrays = prepared.plan, list(feeds.values())
        if plan.uses_iterators:
            fed = zip((x.name for x in plan.feeds), arrays, strict=True)
            graph_feeds.setdefault(session.graph, {}).update(() if plan.is_checkable else fed)
        if plan.traits.has_gradients and not is_observed:
            op_hooks.unseen_gradients()
        return SessionRun(prepared, arrays, native, is_observed and plan.is_checkable)
    return None


def _run(original: Original, session: Any, *args: Any) -> Any:
    is_wanted = _is_observed() or op_hooks.listeners or session in session_copies
    if is_wanted and not thread.is_called_back and internals.names.has(internals.SESSIONS):
        with internals.eagerly():
            begin = functools.partial(_begin, original, session, *args)
            run = begin() if thread.observer is None else thread.observer.run_once("Session", begin)
            if run is not None:
                return run.run()
    return original(session, *args)


def _partial_run(original: Original, *args: Any) -> Any:
    if _is_observed():
        warn_unchecked_run("it is made with partial_run")
    return original(*args)


def _make_callable(original: Original, session: Any, options: Any) -> Any:
    """Routes the callables of `tf_keras`' graph mode through `_run`, which they would bypass."""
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
            warn_unchecked_run("it has options, or takes its data from other tensors")
        return native(*values, run_metadata=run_metadata)

    return run


HOOKS: dict[str, Original] = {
    "session_run": _run,
    "session_partial_run": _partial_run,
    "session_callable": _make_callable,
}
