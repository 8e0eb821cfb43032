"""Runs a region's graph node by node, as eager PyTorch would run the code that it came from."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from nanhunt.torch.compiled.regions import Region

AroundNode = Callable[[Node, FrameType], AbstractContextManager[Any]]


def interpret(
    region: Region, inputs: Sequence[Any], around: AroundNode = lambda *_: nullcontext()
) -> Any:
    """`inputs` has a value for each of the region's `sources`. `around` encloses each node."""
    assert region.graph is not None
    given = dict(zip(region.sources, inputs, strict=True))
    return _Interpreter(region.graph, around).run(initial_env=given, enable_io_processing=False)


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, graph: GraphModule, around: AroundNode) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._around = around

    def run_node(self, n: Node) -> Any:
        with self._around(n, sys._getframe()):
            return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":
            # It only tells the compiler what to compute twice.
            return _Interpreter(args[0], self._around).run(*args[1:])
        return super().call_function(target, args, kwargs)
