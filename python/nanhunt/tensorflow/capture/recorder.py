"""Records one TensorFlow step."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

import nanhunt
from nanhunt.step.rule import Reading
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.eager import EagerLogger, Purpose
from nanhunt.tensorflow.capture.export import build_graph
from nanhunt.tensorflow.capture.outcome import Outcome
from nanhunt.tensorflow.capture.pipeline import trace_bad_batch, trace_raising_element
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.selftest import check_hooks
from nanhunt.tensorflow.capture.thread_state import internal_ops, thread
from nanhunt.tensorflow.core import tensors
from nanhunt.trace.graph import Graph
from nanhunt.trace.writer import write_trace


class TensorFlowRecorder:
    """Implements `nanhunt.step.recorder.Recorder`. It sees the thread that starts it."""

    def __init__(self, step: RecordedStep, purpose: Purpose = Purpose.BLOCK) -> None:
        self.step = step
        self._purpose = purpose
        self._undo: ExitStack | None = None
        self._outcome: Outcome | None = None
        self._has_traced_batch = False

    def start(self) -> None:
        if thread.log is not None:
            raise RuntimeError("nanhunt is recording already, and recordings do not nest")
        self._undo = ExitStack()
        self._undo.enter_context(EagerLogger(self.step, self._purpose).opened())

    def stop(self, error: BaseException | None = None) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None
            self.step.guard(self.step.end, error)

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        for path, leaf in tensors.named_leaves(name, value, splits_composites=False):
            if tensors.is_composite(leaf):
                # A sparse or ragged tensor's values are flat, so their positions are not rows.
                values = getattr(leaf, "flat_values", leaf.values)
                parts = tf.nest.flatten(leaf, expand_composites=True)
                self.step.not_batch.update(map(internals.identity_of, parts))
                leaf = values if tensors.is_bad(values) else None
            if isinstance(leaf, internals.EagerTensor):
                self.step.data.add(internals.identity_of(leaf))
            if isinstance(leaf, internals.EagerTensor | np.ndarray):
                self.step.batch.append((path, leaf, batch_axis))
        self._outcome = None

    def output(self, name: str, value: Any) -> None:
        self.step.returned += tensors.named_leaves(name, value)
        self._outcome = None

    def loss(self, value: Any) -> None:
        self.step.losses += [leaf for _, leaf in tensors.named_leaves("loss", value)]
        self._outcome = None

    def op_count(self) -> int:
        return self.step.op_count

    def reading(self) -> Reading:
        return self.outcome().reading()

    def outcome(self) -> Outcome:
        if self._undo is not None:
            raise RuntimeError("stop the recorder first")
        failure = self.step.guard.failure
        if failure is not None:
            raise RuntimeError(f"the recorder failed with {failure!r}") from failure
        if self._outcome is None:
            check_hooks()
            with internal_ops():
                self._outcome = Outcome(self.step)
        return self._outcome

    def graph(self) -> Graph:
        outcome = self.outcome()
        symptom = outcome.reading().symptom
        if symptom is not None and not self._has_traced_batch:
            self._has_traced_batch = True
            with internal_ops():
                trace_raising_element(outcome, self.step)
                trace_bad_batch(outcome, self.step)
        if symptom is None and (kind := self.step.unlogged_birth) is not None:
            # With a symptom that the replay does not show, the verdict is inconclusive.
            symptom = {"kind": "fetched", "name": kind}
            self.step.note(
                f"{kind} made NaN or Inf on another thread, whose ops are not in the trace. "
                "Open the `with` block on that thread."
            )
        graph = build_graph(outcome, self.step.stacks)
        if self.step.learning_rate is not None:
            graph.settings = [("learning_rate", self.step.learning_rate), *graph.settings]
        devices = {":".join(device.split(":")[-2:]).lower() for device in outcome.builder.devices}
        is_compiled = any(op.node.is_compiled and op.node.name for op in outcome.builder.ops)
        graph.summary.update(
            framework="tensorflow",
            framework_version=tf.__version__,
            device=(", ".join(sorted(devices)) or "cpu:0") + (" under XLA" if is_compiled else ""),
            host=socket.gethostname(),
            recorder=f"nanhunt {nanhunt.__version__}",
            symptom=symptom,
            notes=[*self.step.notes, *internals.names.notes()],
        )
        return graph

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        if summary and summary.get("symptom") and self.outcome().is_routine_skip:
            # The scaler has kept skipping, so these gradients are a failure after all.
            self.step.options = replace(self.step.options, excuses_gradients=False)
            self._outcome = None
        if summary and summary.get("handled"):
            self.step.failure_ends_training = False
        graph = self.graph()
        graph.amend(summary, history)
        write_trace(graph, path)
