"""Finds the site of each op: its stack, module and phase, and for a gradient its forward op."""

import bisect
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.compiled.dynamo import module_called
from nanhunt.torch.compiled.sources import expansion_of
from nanhunt.torch.core.log import CallSite
from nanhunt.torch.core.nodes import nodes_below
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.trace.source import Stack, StackTable

_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_FUNCTION_FILE = os.path.join(_TORCH_FOLDER, "autograd", "function.py")
_CHECKPOINT_FILE = os.path.join(_TORCH_FOLDER, "utils", "checkpoint.py")
_FSDP_FOLDER = os.path.join(_TORCH_FOLDER, "distributed", "fsdp", "")
_PLUMBING = tuple(
    os.path.join(_TORCH_FOLDER, *path.split("/"))
    for path in (
        *("_ops.py", "_compile.py", "_dynamo/", "utils/_contextlib.py", "utils/_device.py"),
        *("autograd/graph.py", "nn/modules/module.py", "fx/interpreter.py", "fx/graph_module.py"),
        *("distributed/tensor/", "distributed/_functional_collectives.py"),
    )
)
# How many ops after the creation of an autograd node can be the op that it belongs to.
_MAX_CANDIDATES = 8
_CREATOR_THREAD = "nanhunt.thread"
_thread_keys = itertools.count()


def _is_plumbing(code: CodeType) -> bool:
    # `_apply` is kept: it tells `model.half()` from a tensor's cast, which a patch may rewrite.
    return code.co_filename.startswith(_PLUMBING) and code.co_name != "_apply"


@dataclass
class _Backward:
    """A run of the autograd engine."""

    stack: Stack
    create_graph: bool
    module_depth: int


@dataclass
class _ThreadLog:
    """The ops of one thread, since autograd numbers its nodes by thread."""

    # A worker's log may begin during its first op, whose autograd node exists already.
    first_node: int = field(default_factory=lambda: internals.next_node_number() - 1)
    key: int = field(default_factory=_thread_keys.__next__)
    # For each op: the number that autograd would give its next node, as the op was dispatched.
    counters: list[int] = field(default_factory=list)
    operators: list[OperatorInfo] = field(default_factory=list)
    origins: list[CallSite] = field(default_factory=list)
    modules: list[torch.nn.Module] = field(default_factory=list)
    backwards: list[_Backward] = field(default_factory=list)
    # The frame of each running module call and backward pass, with its stack up to the nearest
    # pass. Those stacks do not change, so an op only has to walk up to the last of these frames.
    callers: list[tuple[FrameType | None, Stack]] = field(default_factory=lambda: [(None, ())])

    def candidates(self, number: int) -> range:
        """The ops that the node of this number may belong to.

        Autograd makes a node just before its op is dispatched. So the op is the first one whose
        counter is above the node's number: with counters [5, 6, 6, 7], node 5 belongs to the second
        op or the third.
        """
        first = bisect.bisect_right(self.counters, number)
        if first == len(self.counters):
            return range(first, first)
        last = bisect.bisect_right(self.counters, self.counters[first], first)
        return range(first, min(last, first + _MAX_CANDIDATES))

    def named_like(self, node: Any, candidates: range) -> list[int]:
        name = _plain_name(node.name())
        return [at for at in candidates if _plain_name(self.operators[at].base_name) == name]


class _Local(threading.local):
    def __init__(self, threads: dict[int, _ThreadLog]) -> None:
        self.thread = _ThreadLog()
        threads[self.thread.key] = self.thread


def time_first_shapes(module: Any, args: Sequence[Any]) -> list[tuple[int, ...]]:
    """The (time, batch) sizes of the input, if the module has `batch_first=False`."""
    is_sequence = args and isinstance(args[0], torch.Tensor) and args[0].ndim == 3
    is_time_first = is_sequence and vars(module).get("batch_first") is False
    return [tuple(args[0].shape[:2])] if is_time_first else []


@cache
def _plain_name(name: str) -> str:
    return re.sub(r"backward\d*$|forward|_", "", name.lower())


class Attribution:
    def __init__(self) -> None:
        self.stacks = StackTable(_TORCH_FOLDER, _is_plumbing, expansion_of)
        self.in_optimizer = False
        # The `time_first_shapes` of all module calls so far.
        self.time_first: set[tuple[int, ...]] = set()
        self._optimizer_caller: tuple[FrameType | None, Stack] = None, ()
        self._threads: dict[int, _ThreadLog] = {}
        self._local = _Local(self._threads)
        self._main = self._local.thread
        self._main.first_node = internals.next_node_number()
        self._sources: dict[tuple[int, int], CallSite | None] = {}

    @property
    def modules(self) -> list[torch.nn.Module]:
        return self._local.thread.modules

    @property
    def in_backward(self) -> bool:
        return bool(self._local.thread.backwards)

    def is_inside(self) -> bool:
        """Whether a module, a backward pass or an optimizer is running."""
        return len(self._local.thread.callers) > 1 or self.in_optimizer

    def take_last_node(self) -> None:
        """For a step that opens during its first op, whose autograd node exists already."""
        self._main.first_node -= 1

    def note_thread(self, node: Any) -> None:
        """Marks a node that was made outside the step's main thread."""
        for _ in nodes_below([node], only_new=True):
            node.metadata[_CREATOR_THREAD] = self._local.thread.key

    def enter_module(self, module: torch.nn.Module, frame: FrameType) -> None:
        thread = self._local.thread
        thread.callers.append((frame, self.stacks.capture(frame, *thread.callers[-1])))
        thread.modules.append(module)

    def leave_module(self) -> None:
        thread = self._local.thread
        del thread.callers[-1], thread.modules[-1]

    @contextmanager
    def called_from(self, frame: FrameType, stack: Stack, scope: Any) -> Iterator[None]:
        """Gives ops that run after the step their real site: `stack` replaces `frame` and above."""
        thread = self._local.thread
        depth = len(thread.modules)
        thread.callers.append((frame, stack))
        thread.modules += [] if self.in_optimizer else [scope]
        try:
            yield
        finally:
            del thread.callers[-1], thread.modules[depth:]

    @contextmanager
    def backward(
        self, frame: FrameType, create_graph: bool, stack: Stack | None = None
    ) -> Iterator[None]:
        """`frame` is the one that calls the engine."""
        thread, stack = self._local.thread, stack or self.stacks.capture(frame)
        thread.backwards.append(_Backward(stack, create_graph, len(thread.modules)))
        thread.callers.append((frame, ()))
        try:
            yield
        finally:
            del thread.callers[-1], thread.backwards[-1]

    def attribute_if_differentiable(self, info: OperatorInfo, caller: FrameType) -> None:
        """For a view, which needs a site only if autograd has made a node for it."""
        thread = self._local.thread
        last = thread.counters[-1] if thread.counters else thread.first_node
        if internals.next_node_number() != last:
            self.attribute_op(info, caller)

    def attribute_op(self, info: OperatorInfo, caller: FrameType | None = None) -> CallSite:
        """The site of the op that is being dispatched. It is kept for the op's gradient."""
        thread, site = self._local.thread, self.here(caller)
        # A custom Function's forward pass runs without gradients too, but has a node.
        if torch.is_grad_enabled() or not (site.gradient == "rule" or self.in_optimizer):
            thread.counters.append(internals.next_node_number())
            thread.operators.append(info)
            thread.origins.append(site)
        return site

    def here(self, caller: FrameType | None = None) -> CallSite:
        """The current site. Passing the op's `caller` saves a walk through nanhunt's own frames."""
        thread = self._local.thread
        if self.in_optimizer and caller is not None and len(thread.callers) == 1:
            return CallSite(self._stack_in_optimizer(caller), None, "optimizer")
        frames = self.stacks.capture(caller or sys._getframe(1), *thread.callers[-1])
        scope = thread.modules[-1] if thread.modules else None
        if thread.backwards:
            # Touching a node is safe only in a pass that the hooks have walked: see `nodes_below`.
            node = internals.running_node()
            if node is not None:
                return self._in_node(node, thread, frames)
            # Outside any node: a callback at the end of the pass, such as DDP's.
            return CallSite(frames + thread.backwards[-1].stack, scope, "backward")
        if internals.in_backward_pass():
            return CallSite(frames, scope, "backward")
        if called := module_called(caller, thread.callers[-1][0]):
            scope = called[0]
            self.time_first.update(time_first_shapes(*called))
        return CallSite(frames, scope, "optimizer" if self.in_optimizer else "forward")

    def _stack_in_optimizer(self, caller: FrameType) -> Stack:
        """Most ops of an optimizer come from one frame, so the stack above that is cached."""
        frame, beyond = self._optimizer_caller
        if frame is not caller:
            frame, beyond = self._optimizer_caller = caller, self.stacks.capture(caller.f_back)
        return self.stacks.capture(caller, caller.f_back, beyond)

    def set_in_optimizer(self, in_optimizer: bool) -> None:
        self.in_optimizer, self._optimizer_caller = in_optimizer, (None, ())

    def _in_node(self, node: Any, thread: _ThreadLog, python_frames: Stack) -> CallSite:
        backward, number = thread.backwards[-1], self._identify(node)
        source = self._sources[number] or CallSite(backward.stack, None, "backward")
        is_accumulator = type(node).__name__ == "AccumulateGrad"
        scope = node.variable if is_accumulator else source.scope
        if not python_frames:
            gradient = "accumulate" if is_accumulator else "rule"
            return CallSite(source.stack, scope, "backward", gradient, source.call, number)

        if len(thread.modules) > backward.module_depth:
            scope = thread.modules[-1]
        files = self.stacks.files(python_frames)
        if _CHECKPOINT_FILE in files or (torch.is_grad_enabled() and not backward.create_graph):
            return CallSite(python_frames + backward.stack, scope, "forward", "recompute")
        if files[-1] == _FUNCTION_FILE and not any(x.startswith(_FSDP_FOLDER) for x in files):
            stack = python_frames + source.stack
            return CallSite(stack, scope, "backward", "custom", source.call, number)
        # A hook on a tensor or a module.
        return CallSite(python_frames + backward.stack, scope, "backward", node=number)

    def _identify(self, node: Any) -> tuple[int, int]:
        """The node's key in `_sources`: its thread and its number there."""
        number, key = internals.node_number(node), node.metadata.get(_CREATOR_THREAD)
        if key is None and len(self._threads) > 1 and not internals.reports_new_nodes():
            # Any thread may have made it, so its number alone does not tell it from other nodes.
            key = node.metadata[_CREATOR_THREAD] = next(_thread_keys)
            self._sources[key, number] = self._find_source_in_any_thread(node, number)
        key = self._main.key if key is None else key
        if (key, number) not in self._sources:
            self._sources[key, number] = self._find_source(node, self._threads.get(key), number)
        return key, number

    def _find_source_in_any_thread(self, node: Any, number: int) -> CallSite | None:
        """As much of the site as all ops agree on that the node may belong to."""
        threads = list(self._threads.values())
        named = [thread for thread in threads if thread.named_like(node, thread.candidates(number))]
        sites = [x for thread in named or threads if (x := self._find_source(node, thread, number))]
        if len({site.stack for site in sites}) != 1:
            return None
        first = sites[0]
        scope = first.scope if all(site.scope is first.scope for site in sites) else None
        return first if len(sites) == 1 else CallSite(first.stack, scope, first.phase)

    def _find_source(self, node: Any, thread: _ThreadLog | None, number: int) -> CallSite | None:
        """The site of the forward op whose gradient the node computes."""
        if thread is None or number < thread.first_node:
            return None
        operators, origins, candidates = thread.operators, thread.origins, thread.candidates(number)
        first = candidates.start
        if "CopySlices" in node.name():
            # This node is made just after its op, which is an in-place write to a view.
            earlier = reversed(range(max(first - _MAX_CANDIDATES, 0), first))
            return next((origins[at] for at in earlier if operators[at].written), None)
        if not candidates:
            return None
        if internals.is_custom_node(node):
            return self._function_source(node, origins[first : candidates.stop])
        if len(candidates) == 1:
            return origins[first]
        real = [at for at in candidates if operators[at].base_name != "detach"]
        return origins[(thread.named_like(node, candidates) or real or candidates)[0]]

    def _function_source(self, node: Any, origins: list[CallSite]) -> CallSite:
        """The call of a custom Function's `apply`, with the first op inside it."""
        first = origins[0]
        # `apply` has a Python frame only in some releases, so look for `forward`.
        forward = getattr(internals.function_of(node).forward, "__code__", None)
        codes = first.stack[::2]
        if id(forward) not in codes:
            return CallSite(first.stack, first.scope, first.phase)
        caller = first.stack[2 * (codes.index(id(forward)) + 1) :]
        inside = [site for site in origins if site.stack[-len(caller) :] == caller]
        call = next((site.call for site in inside if site.call is not None), None)
        return CallSite(caller, first.scope, first.phase, call=call)
