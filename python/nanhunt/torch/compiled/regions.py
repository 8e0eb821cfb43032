"""Finds the functions that AOTAutograd makes of Dynamo's graphs, and runs them unrecorded."""

import functools
import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from nanhunt.torch import internals
from nanhunt.torch.compiled.sources import module_paths
from nanhunt.torch.core import tensors

# Calls that must not run twice, or that write to memory without declaring it.
_UNREPEATABLE = re.compile(r"c10d|torch\.distributed|triton_kernel|resize_storage|\bfsdp\b")
_NORMS = re.compile(r"(batch|instance)_norm")
_NORM_TRAINS = 5


class _Thread(threading.local):
    is_bypassing = False
    ran_inductor = False


_thread = _Thread()


class Region:
    """One of Dynamo's graphs, and the function that was compiled from it."""

    def __init__(self, compiled: Callable[..., Any], graph: Any) -> None:
        self._compiled = compiled
        self.graph: GraphModule | None = graph if isinstance(graph, GraphModule) else None
        self.is_inductor = False

    def run(self, *args: Any) -> Any:
        _thread.ran_inductor = False
        with bypass_recorder():
            try:
                return self._compiled(*args)
            finally:
                self.is_inductor |= _thread.ran_inductor

    @functools.cached_property
    def sources(self) -> list[Node]:
        """The graph's inputs: its placeholders, and then its tensor attributes."""
        nodes = list(self.graph.graph.nodes) if self.graph else []
        held = [x for x in nodes if x.op == "get_attr" and torch.is_tensor(self._held_by(x))]
        return [x for x in nodes if x.op == "placeholder"] + held

    def inputs(self, args: Sequence[Any]) -> list[Any]:
        """The value of each of `sources`."""
        return [*args, *map(self._held_by, self.sources[len(args) :])]

    def arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[: sum(node.op == "placeholder" for node in self.sources)]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All nodes, those of subgraphs included."""
        graphs = self.graph.modules() if self.graph else ()
        return [node for x in graphs if isinstance(x, GraphModule) for node in x.graph.nodes]

    @functools.cached_property
    def outermost_paths(self) -> list[str]:
        """The paths of the modules that the graph calls, and of `self` in case it is a method."""
        paths = (path for node in self.nodes for path in module_paths(node)[:1])
        return list(dict.fromkeys((*paths, "L['self']")))

    @functools.cached_property
    def written(self) -> list[int]:
        """The positions in `sources` that it may write to, as Dynamo's fake tensors show."""
        unversioned = (x for node in self.nodes for x in _written_without_version(node))
        changed = set(map(_memory_of, (*filter(_was_written, self.nodes), *unversioned)))
        return [at for at, node in enumerate(self.sources) if _memory_of(node) in changed]

    @property
    def writes_held_tensors(self) -> bool:
        return any(self.sources[at].op == "get_attr" for at in self.written)

    def can_run_again(self, inputs: Sequence[Any]) -> bool:
        given = (x for x in inputs if not isinstance(x, int | float))
        return self._is_repeatable and all(map(_is_usual, given))

    @functools.cached_property
    def _is_repeatable(self) -> bool:
        calls = (x.target for x in self.nodes if x.op == "call_function")
        names = (f"{getattr(target, '__module__', '')} {target}" for target in calls)
        has_modules = any(node.op == "call_module" for node in self.nodes)
        return bool(self.graph) and not has_modules and not any(map(_UNREPEATABLE.search, names))

    def _held_by(self, node: Node) -> Any:
        return functools.reduce(getattr, str(node.target).split("."), self.graph)


def _is_usual(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_plain(value)


def _is_parameter(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def _was_written(node: Node) -> bool:
    example = node.meta.get("example_value")
    if isinstance(example, torch.Tensor):
        return example.is_inference() or internals.version_of(example) > 0
    return example is None and node.op == "placeholder"


def _written_without_version(node: Node) -> Sequence[Any]:
    """The inputs that a node writes to without raising their version counters."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if _NORMS.search(name):
        flags = [*node.args[_NORM_TRAINS : _NORM_TRAINS + 1], node.kwargs.get("training")]
        given = () if False in flags else node.all_input_nodes[1:]
        return [x for x in given if not _is_parameter(x)]
    if name.endswith("_") and node.args and isinstance(node.args[0], list | tuple):
        # A fused optimizer writes to most of its lists.
        return node.args[0] if name.startswith("_foreach") else node.all_input_nodes
    return ()


def _memory_of(node: Node) -> Any:
    example = node.meta.get("example_value")
    if isinstance(example, torch.Tensor) and internals.has_own_memory(example):
        return example.untyped_storage()
    return node


def is_bypassed() -> bool:
    """Whether this thread is compiling or running compiled code, which the recorder must ignore."""
    return _thread.is_bypassing or internals.compile_context() is not None


def begin_bypass() -> Callable[[], None]:
    """Switches off the recorder's modes and wrappers. Calling the result switches them on again."""
    modes = [internals.pop_mode(None) for _ in range(internals.mode_count())][::-1]
    others = [mode for mode in modes if not getattr(mode, "is_recorder", False)]
    for mode in others:
        internals.push_mode(mode)
    was_bypassing, _thread.is_bypassing = _thread.is_bypassing, True

    def end_bypass() -> None:
        _thread.is_bypassing = was_bypassing
        for _ in others:
            internals.pop_mode(None)
        for mode in modes:
            internals.push_mode(mode)

    return end_bypass


@contextmanager
def bypass_recorder() -> Iterator[None]:
    end_bypass = begin_bypass()
    try:
        yield
    finally:
        end_bypass()


@contextmanager
def restoring_bypass() -> Iterator[None]:
    """For a backward pass: if a node raises, the engine restores the modes but not our flag."""
    was_bypassing = _thread.is_bypassing
    try:
        yield
    finally:
        _thread.is_bypassing = was_bypassing


@functools.cache
def follow_compiler() -> None:
    """Wraps each compiled function in a `Region`. A search of the heap finds the earlier ones."""
    assert internals.HIDE_FROM_DYNAMO is not None
    owner, name = internals.HIDE_FROM_DYNAMO
    hide = getattr(owner, name)

    @functools.wraps(hide)
    def wrap_and_hide(context: Any, function: Any) -> Any:
        return hide(context, _as_region(function))

    internals.never_compile(wrap_and_hide, with_callees=True)
    setattr(owner, name, wrap_and_hide)
    for item in gc.get_objects() if internals.AOT_BACKENDS in sys.modules else ():
        # Dynamo's own wrapper has the attributes of what it wraps, and holds that in a cell.
        is_wrapper = type(item) is FunctionType and hasattr(item, "named_buffers")
        for cell in (item.__closure__ or ()) if is_wrapper and not _is_made_by_aot(item) else ():
            with suppress(ValueError):
                cell.cell_contents = _as_region(cell.cell_contents)


def _is_made_by_aot(function: Any) -> bool:
    is_like = type(function) is FunctionType and hasattr(function, "named_buffers")
    return is_like and function.__globals__.get("__name__") == internals.AOT_AUTOGRAD


def _as_region(function: Any) -> Any:
    if not _is_made_by_aot(function):
        return function
    region = Region(function, getattr(function.named_buffers, "__self__", None))

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        return region.run(*args)

    if internals.INDUCTOR_CODE in sys.modules:
        _notice_inductor()
    return run


@functools.cache
def _notice_inductor() -> None:
    if (place := internals.run_inductor_code()) is None:
        return
    original = getattr(*place)

    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        _thread.ran_inductor = True
        return original(*args, **kwargs)

    setattr(place[0], place[1], run)
