"""Says where each op comes from: its stack, module and phase, and its forward op."""

import bisect
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.log import Origin
from nanhunt.torch.nodes import nodes_below
from nanhunt.torch.operators import OperatorInfo
from nanhunt.trace.source import Stack, StackTable

_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_FUNCTION_FILE = os.path.join(_TORCH_FOLDER, "autograd", "function.py")
_CHECKPOINT_FILE = os.path.join(_TORCH_FOLDER, "utils", "checkpoint.py")
_FSDP_FOLDER = os.path.join(_TORCH_FOLDER, "distributed", "fsdp", "")
_PLUMBING = tuple(
    os.path.join(_TORCH_FOLDER, *path.split("/"))
    for path in (
        *("_ops.py", "_compile.py", "_dynamo/", "utils/_contextlib.py", "utils/_device.py"),
        *("autograd/graph.py", "nn/modules/module.py"),
        *("distributed/tensor/", "distributed/_functional_collectives.py"),
    )
)
# How many ops after the creation of an autograd node can be the op that it belongs to.
_MAX_CANDIDATES = 8
_MAKER = "nanhunt.thread"
_thread_keys = itertools.count()


def _is_plumbing(code: CodeType) -> bool:
    # Only `_apply` tells `model.half()` from the cast of a tensor, which a patch may rewrite.
    return code.co_filename.startswith(_PLUMBING) and code.co_name != "_apply"


class _Sighting(NamedTuple):
    # The number that autograd would have given its next node.
    counter: int
    info: OperatorInfo
    origin: Origin


@dataclass
class _Backward:
    """A run of the autograd engine."""

    frame: FrameType
    stack: Stack
    create_graph: bool
    module_depth: int


@dataclass
class _Thread:
    """Autograd numbers its nodes by thread."""

    first_node: int = 0
    key: int = field(default_factory=_thread_keys.__next__)
    sightings: list[_Sighting] = field(default_factory=list)
    modules: list[torch.nn.Module] = field(default_factory=list)
    backwards: list[_Backward] = field(default_factory=list)


def _plain_name(name: str) -> str:
    return re.sub(r"backward\d*$|forward|_", "", name.lower())


class Attribution:
    def __init__(self) -> None:
        self.stacks = StackTable(_TORCH_FOLDER, _is_plumbing)
        self.in_optimizer = False
        self._local = threading.local()
        self._home = self._local.thread = _Thread(internals.next_node_number())
        self._threads = {self._home.key: self._home}
        self._sources: dict[tuple[int, int], Origin | None] = {}

    @property
    def _thread(self) -> _Thread:
        thread = getattr(self._local, "thread", None)
        if thread is None:
            thread = self._local.thread = _Thread()
            self._threads[thread.key] = thread
        return thread

    @property
    def modules(self) -> list[torch.nn.Module]:
        return self._thread.modules

    @property
    def in_backward(self) -> bool:
        return bool(self._thread.backwards)

    def note_thread(self, node: Any) -> None:
        """For a new node of any thread but the one that made the step."""
        for _ in nodes_below([node], only_new=True):
            node.metadata[_MAKER] = self._thread.key

    @contextmanager
    def backward(self, frame: FrameType, create_graph: bool) -> Iterator[None]:
        """`frame` is the one that calls the engine."""
        stack = self.stacks.capture(frame)
        self._thread.backwards.append(_Backward(frame, stack, create_graph, len(self.modules)))
        try:
            yield
        finally:
            self._thread.backwards.pop()

    def made_node(self) -> bool:
        """Whether autograd has made a node since the last op."""
        thread = self._thread
        last = thread.sightings[-1].counter if thread.sightings else thread.first_node
        return internals.next_node_number() != last

    def sight(self, info: OperatorInfo) -> Origin:
        """The origin of the op that is being dispatched, remembered for its gradient."""
        origin = self.here()
        self._thread.sightings.append(_Sighting(internals.next_node_number(), info, origin))
        return origin

    def here(self) -> Origin:
        thread = self._thread
        # Only the nodes of a pass that is seen have been walked, and so may be touched.
        node = internals.running_node() if thread.backwards else None
        if node is not None:
            return self._in_node(node, thread.backwards[-1])
        stack = self.stacks.capture(sys._getframe())
        scope = thread.modules[-1] if thread.modules else None
        # Without a node it is a callback at the end of the pass, as DDP's is.
        if thread.backwards or internals.in_backward_pass():
            return Origin(stack, scope, "backward")
        return Origin(stack, scope, "optimizer" if self.in_optimizer else "forward")

    def _in_node(self, node: Any, backward: _Backward) -> Origin:
        number = node.metadata.get(_MAKER, self._home.key), internals.node_number(node)
        if number not in self._sources:
            self._sources[number] = self._find_source(node, *number)
        source = self._sources[number] or Origin(backward.stack, None, "backward")
        is_accumulator = not internals.is_custom_node(node) and hasattr(node, "variable")
        scope = node.variable if is_accumulator else source.scope

        python_frames = self.stacks.capture(sys._getframe(), stop=backward.frame)
        if not python_frames:
            gradient = "accumulate" if is_accumulator else "rule"
            return Origin(source.stack, scope, "backward", gradient, source.call, number)

        if len(self.modules) > backward.module_depth:
            scope = self.modules[-1]
        files = self.stacks.files(python_frames)
        if _CHECKPOINT_FILE in files or (torch.is_grad_enabled() and not backward.create_graph):
            return Origin(python_frames + backward.stack, scope, "forward", "recompute")
        if files[-1] == _FUNCTION_FILE and not any(x.startswith(_FSDP_FOLDER) for x in files):
            stack = python_frames + source.stack
            return Origin(stack, scope, "backward", "custom", source.call, number)
        # A hook on a tensor or a module.
        return Origin(python_frames + backward.stack, scope, "backward", node=number)

    def _find_source(self, node: Any, thread_key: int, number: int) -> Origin | None:
        """The forward op of a node. Autograd makes the node just before that op runs."""
        thread = self._threads.get(thread_key)
        if thread is None or number < thread.first_node:
            return None
        first = bisect.bisect_right(thread.sightings, number, key=lambda seen: seen.counter)
        if "CopySlices" in node.name():
            # This one is made just after its op, an in-place write to a view.
            earlier = thread.sightings[max(first - _MAX_CANDIDATES, 0) : first]
            return next((seen.origin for seen in reversed(earlier) if seen.info.written), None)
        following = thread.sightings[first : first + _MAX_CANDIDATES]
        candidates = [seen for seen in following if seen.counter == following[0].counter]
        if not candidates:
            return None
        if internals.is_custom_node(node):
            return self._function_source(node, [seen.origin for seen in candidates])
        name = _plain_name(node.name())
        named = [seen for seen in candidates if _plain_name(seen.info.base_name) == name]
        real = [seen for seen in candidates if seen.info.base_name != "detach"]
        return (named or real or candidates)[0].origin

    def _function_source(self, node: Any, origins: list[Origin]) -> Origin:
        """The call of a custom Function's `apply`, with the first op inside it."""
        first = origins[0]
        # `apply` has a Python frame only in some releases, so look for `forward`.
        forward = getattr(internals.function_of(node).forward, "__code__", None)
        codes = first.stack[::2]
        if id(forward) not in codes:
            return Origin(first.stack, first.scope, first.phase)
        caller = first.stack[2 * (codes.index(id(forward)) + 1) :]
        inside = [origin for origin in origins if origin.stack[-len(caller) :] == caller]
        call = next((origin.call for origin in inside if origin.call is not None), None)
        return Origin(caller, first.scope, first.phase, call=call)
