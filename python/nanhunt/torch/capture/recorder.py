"""Records one PyTorch step."""

import os
import socket
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

import nanhunt
from nanhunt.step.recorder import RecorderOptions
from nanhunt.step.rule import Reading
from nanhunt.torch import internals
from nanhunt.torch.capture.compiled_ops import inline_regions
from nanhunt.torch.capture.dispatch import RecordingMode
from nanhunt.torch.capture.export import build_graph
from nanhunt.torch.capture.hooks import Hooks
from nanhunt.torch.capture.outcome import Outcome
from nanhunt.torch.capture.pins import Pins
from nanhunt.torch.capture.reexecution import count_by_reexecution
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.collectives.groups import rank_fields
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Observed
from nanhunt.trace.graph import Graph
from nanhunt.trace.writer import write_trace


def describe_run() -> dict[str, Any]:
    return {
        "framework": "pytorch",
        "framework_version": str(torch.__version__),
        "host": socket.gethostname(),
        "recorder": f"nanhunt {nanhunt.__version__}",
        **rank_fields(),
    }


class TorchRecorder:
    """Implements `nanhunt.step.recorder.Recorder`. It records the thread that starts it.

    It can also write a `step` that other hooks have filled, and is then never started.
    """

    is_running: ClassVar[bool] = False

    def __init__(self, options: RecorderOptions | None = None, step: StepLog | None = None) -> None:
        internals.names.require("block")
        self.step = step or StepLog(options or RecorderOptions())
        self._undo: ExitStack | None = None
        self._outcome: Outcome | None = None
        self._is_counted = self.step.options.counts

    def start(self) -> None:
        if TorchRecorder.is_running:
            raise RuntimeError("nanhunt is recording already, and recordings do not nest")
        step = self.step
        self._undo = Hooks(step).listen(RecordingMode(step.logger, step.guard))
        TorchRecorder.is_running = True

    def stop(self, error: BaseException | None = None) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None
            TorchRecorder.is_running = False
        self.step.error = error
        self.step.memory.copies_leaves = False

    def note_state(
        self, modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        """Adds modules and optimizers to the step's state, whether or not it uses them."""
        for module in modules:
            self.step.state.knows_containers = True
            self.step.state.note_module(module)
        for optimizer in optimizers:
            self.step.state.note_optimizer(optimizer)

    def note_variables(self, variables: Iterable[tuple[Any, Any]]) -> None:
        self.step.variables += [(name, item) for name, item in variables if isinstance(name, str)]

    def receive(self, arguments: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Like `input`, but finds the batch axis, and ignores what the step does not use."""
        for name, tensor in arguments:
            self.step.batch.receive(name, tensor)

    def note_fetches(self, fetches: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Adds bad tensors that Python has read or tested, with the role "loss" or "fetched"."""
        for role, tensor in fetches:
            found = self._observe(role, tensor) if self.step.memory.was_used(tensor) else []
            known = self.step.named_losses if role == "loss" else self.step.logger.bad_fetches
            known += [x for _, x in found if x.bad and all(x.ref != other.ref for other in known)]

    def undo_writes(self, storage_keys: Container[int] | None = None) -> None:
        """Restores the older storages that the step overwrote: all, or those in `storage_keys`."""
        with internals.unrecorded():
            for key, slot in self.step.memory.slots.items():
                leaf, live = slot.leaf, internals.strong_storage(slot.storage)
                is_chosen = storage_keys is None or key in storage_keys
                was_written = leaf is not None and slot.value not in (leaf, None)
                if is_chosen and was_written and leaf and leaf.contents and live:
                    tensors.overwrite(live, leaf.contents)

    def input(self, name: str, value: Any, batch_axis: int = 0) -> None:
        self.step.batch.name(name, value, batch_axis)
        self._outcome = None

    def output(self, name: str, value: Any) -> None:
        self.step.returned += self._observe(name, value)

    def loss(self, value: Any) -> None:
        self.step.named_losses += [observed for _, observed in self._observe("loss", value)]

    def op_count(self) -> int:
        return len(self.step.memory.calls) + (self.step.logger.failed is not None)

    def reading(self) -> Reading:
        return self.outcome().reading()

    def graph(self) -> Graph:
        """The trace, for a caller that changes it before `write_trace`."""
        outcome = self.outcome()
        graph = build_graph(self.step, outcome)
        devices = sorted({str(entry.tensor.device) for entry in outcome.names.state})
        needed = [internals.COMPILED] if self.step.ran_compiled_code else []
        graph.summary.update(
            describe_run(),
            device=", ".join(devices) or "cpu",
            symptom=outcome.reading().symptom,
            notes=[*outcome.notes, *internals.names.notes(*needed)],
        )
        return graph

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        graph = self.graph()
        graph.amend(summary, history)
        with internals.unrecorded():
            write_trace(graph, path)

    def outcome(self) -> Outcome:
        if self._undo is not None:
            raise RuntimeError("stop the recorder first")
        failure = self.step.guard.failure
        if failure is not None:
            raise RuntimeError(f"the recorder failed with {failure!r}") from failure
        if self._outcome is None:
            with internals.unrecorded():
                self.step.logger.complete()
                self._note_tested()
                self.step.collectives.fill_leaves()
                self._is_counted &= not inline_regions(self.step)
                problem = None if self._is_counted else self._count()
                self.step.collectives.drop_needless_pins()
                self._outcome = Outcome(self.step)
                self._outcome.notes += [problem] if problem else []
        return self._outcome

    def _note_tested(self) -> None:
        """Makes a bad tensor that the program tested an output, if there is no other symptom."""
        step, found = self.step, self.step.logger.predicates.found
        has_more = step.error or step.named_losses or any(x.bad for _, x in step.returned)
        if found and not (has_more or step.gradients.ran_backward or step.logger.bad_fetches):
            step.logger.bad_fetches.append(found)

    def _observe(self, name: str, value: Any) -> list[tuple[str, Observed]]:
        self._outcome = None
        found = []
        with internals.unrecorded():
            for path, tensor in tensors.named_tensors(name, value):
                if internals.is_zero_tensor(tensor):
                    tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                observed = self.step.guard(self.step.memory.observe, tensor)
                if observed is not None:
                    found.append((path, observed))
        return found

    def _count(self) -> str | None:
        self._is_counted = True
        logger, gradients = self.step.logger, self.step.gradients
        logger.pins = Pins(RecorderOptions().pin_bytes)
        failed = None if logger.failed is None else logger.failed[0]
        try:
            wanted = gradients.uncounted()
            gradients.add_counts(
                count_by_reexecution(self.step.memory.calls, failed, logger.pins, wanted)
            )
        except Exception as problem:
            return f"Some ops have no recorded counts: running them again gave {problem!r}"
        return None
