"""The log of one step. Events are queued, and lowered only when the trace is needed."""

import math
import weakref
from types import FrameType
from typing import Any

from nanhunt.step.guard import Guard
from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.builder import Builder
from nanhunt.tensorflow.capture.thread_state import internal_ops
from nanhunt.tensorflow.core import devices
from nanhunt.tensorflow.core.events import (
    CallEvent,
    Event,
    OpEvent,
    VariableAccess,
    VariableTracker,
)
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_context import is_internal_file
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.source import StackTable, is_user_file, local_variables

# Beyond these limits the queued events are lowered, so that their tensors can be freed.
_MAX_WAITING_ELEMENTS = 1 << 27
_MAX_WAITING_EVENTS = 100_000


class RecordedStep:
    def __init__(self, options: RecorderOptions, stacks: StackTable | None = None) -> None:
        self.options = options
        self.guard = Guard()
        self.stacks = stacks or StackTable(
            internals.FOLDER, lambda x: is_internal_file(x.co_filename)
        )
        # A cycle would keep the step's tensors on their device until Python's collector runs.
        step = weakref.proxy(self)
        self.tracker = VariableTracker(lambda event: step.add(event))
        self.notes: list[str] = []
        self.waiting: list[Event] = []
        self.op_count = 0
        self.has_tape = False
        # Whether NaN in data that Python only reads is a fault, as in a program that only runs a
        # pipeline.
        self.counts_data = False
        self.failure_ends_training = False
        self.error: BaseException | None = None
        self.learning_rate: float | None = None
        # The threads that are logged, and the first op that made NaN or Inf on any other thread.
        self.threads: set[int] = set()
        self.unlogged_birth: str | None = None
        # Each variable's contents when the step ended.
        self.final: dict[VariableKey, Tensor | None] = {}
        # By tensor identity: the tensors known to be data, the `id` of the NumPy array that each
        # was converted from, and the user's names for them.
        self.data: set[int] = set()
        self.converted: dict[int, int] = {}
        self.tensor_names: dict[int, str] = {}
        # What the user or the adapter has declared. `batch` has (name, value, batch axis).
        self.batch: list[tuple[str, Any, int]] = []
        self.not_batch: set[int] = set()
        self.returned: list[tuple[str, Any]] = []
        self.losses: list[Any] = []
        self._builder = Builder(options, self.data, lambda sentence: step.note(sentence))
        self._waiting_elements = 0

    @property
    def is_full(self) -> bool:
        return (
            self._waiting_elements > _MAX_WAITING_ELEMENTS
            or len(self.waiting) > _MAX_WAITING_EVENTS
        )

    def add(self, event: Event) -> None:
        if self.is_full:
            self.guard(self.built)
        self.waiting.append(event)
        if isinstance(event, OpEvent | CallEvent):
            self.op_count += 1
            written = event.written.values() if isinstance(event, OpEvent) else ()
            for tensor in (*event.outputs, *written):
                self._waiting_elements += math.prod(internals.shape_of(tensor) or ())

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def interpreted(self, traits: Traits, is_first_run: bool) -> None:
        if traits.has_seeded_draws or not is_first_run:
            self._builder.note_draws(traits)

    def differentiated(self, found: Differentiation, frame: FrameType | None) -> None:
        self.data.update(map(internals.identity_of, found.sources))
        self.tracker.differentiated(found)
        while frame is not None and not is_user_file(frame.f_code.co_filename):
            frame = frame.f_back
        for name, value in local_variables(frame) if frame else ():
            if type(value) is internals.EagerTensor:
                self.tensor_names.setdefault(internals.identity_of(value), name)

    def end(self, error: BaseException | None) -> None:
        self.error = error
        self.final = {key: self.tracker.contents(key) for key in self.tracker.handles}

    def offload_to_host(self) -> None:
        """Frees accelerator memory, for a finished step whose trace may be needed later."""
        if devices.has_accelerator():
            self.built()
            self.tracker.offload_to_host()
            self.end(self.error)

    def built(self) -> Builder:
        waiting, self.waiting, self._waiting_elements = self.waiting[::-1], [], 0
        self._builder.failure_ends_training = self.failure_ends_training
        with internal_ops():
            while waiting:
                self._builder.feed(waiting.pop())
            for key, contents in self.tracker.initial.items():
                self._builder.variable(VariableAccess(key, contents))
        return self._builder
