"""Checks each step that `steps.py` has delimited, and submits it to the session with its log."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nanhunt.catch.failure import Failure
from nanhunt.catch.mask_sizes import MaskSizes
from nanhunt.launch.session import Session
from nanhunt.messages import say, warn
from nanhunt.ranks.writer import peer_symptom
from nanhunt.step.recorder import CHEAP
from nanhunt.step.rule import Reading, Verdict
from nanhunt.torch import internals
from nanhunt.torch.capture.deferred import expand
from nanhunt.torch.capture.recorder import TorchRecorder
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.checks.check import Check
from nanhunt.torch.checks.objects import TrainingObjects
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Observed, Ref
from nanhunt.torch.core.measure import measure
from nanhunt.torch.launch.evaluation import Evaluation
from nanhunt.torch.ranks.summary_trace import SummaryTrace
from nanhunt.torch.ranks.world import find_world, unsupported_among
from nanhunt.trace.source import Stack, local_variables

# Recording an update copies the parameters and the moments. Up to this size it is always done.
_SMALL_BYTES = 8 << 20


class StepReporter:
    def __init__(self, session: Session) -> None:
        self.objects = TrainingObjects()
        self.check = Check(self.objects)
        self.evaluation = Evaluation()
        self._session = session
        self._state_keys: set[int] = set()
        self._has_checked_set_up = False
        # The collectives of a step whose update runs unrecorded.
        self._summary: SummaryTrace | None = None
        # The last step's log, if it is small, and its scalars, which may be read after its update.
        self._last: StepLog | None = None
        self._last_scalars: set[int] = set()
        self._had_bad_loss = False
        # An inference step that left NaN or Inf in a tensor: its log, its number and a weak
        # storage.
        self._left_behind: tuple[StepLog, int, Any] | None = None
        # The lines whose infinities have turned out to be masks.
        self._masks: dict[Stack, MaskSizes] = {}

    def forget_objects(self) -> None:
        """A new optimizer may mean a new model, and the old one must not be kept alive."""
        self.objects.found.clear()
        self._refresh()

    def is_state(self, tensor: torch.Tensor) -> bool:
        return tensors.is_storable(tensor) and tensors.storage_key_of(tensor) in self._state_keys

    def register(self, item: Any) -> None:
        """Takes in an optimizer, a scaler or an outermost module."""
        self._join_ranks(item)
        is_new = id(item) not in self.objects.found
        if is_new and (not isinstance(item, torch.nn.Module) or any(True for _ in item.buffers())):
            self.objects.add([item])
            self._refresh()
        elif self.objects.have_changed():
            self._refresh()

    def after_backward(
        self, step: StepLog | None, computed: Sequence[tuple[Any, Any]] | None
    ) -> None:
        self._join_ranks(None)
        objects = self.objects
        leaves = list(step.state.parameters.values()) if step else []
        leaves = leaves if step or objects.parameters else objects.find_trained(self.check.losses)
        trained = [x for x in leaves if isinstance(x, torch.nn.Parameter)]
        if not all(id(x) in objects.found for x in trained):
            objects.add(trained)
            objects.add_owners(trained)
            self._refresh()
        if computed is None and step is not None and not objects.optimizers:
            computed = [(x, x.grad) for x in leaves if x.is_leaf]
        self.check.after_backward(computed)
        if (spikes := self._session.policy.spikes) is not None:
            spikes.state_bytes = lambda: objects.nbytes
        self.check.reading.batch_bytes = (step and step.batch.nbytes()) or None

    def may_skip_update(self, step: StepLog, number: int) -> bool:
        """Whether the update can run unrecorded: it is large and safe, and all is well."""
        check = self.check
        is_safe = not (check.is_update_unsafe or check.has_faults or check.reading.faults)
        if not is_safe or self.objects.nbytes <= _SMALL_BYTES:
            return False
        policy = self._session.policy
        if policy.keeps(number) or (policy.spikes and policy.spikes.wants(number, check.reading)):
            return False
        check.add_buffers()
        if check.new_in_buffers or step.logger.bad_fetches or step.collectives.scattered_faults():
            return False
        self._summary, self._last_scalars = SummaryTrace(step), _scalars_of(step)
        self.evaluation.note_step(step)
        return True

    def close(self, step: StepLog | None, number: int, is_whole: bool = True) -> bool:
        """Submits a step. Says whether to skip its update. A second update is not `is_whole`."""
        check, objects = self.check, self.objects
        if step is not None and check.reading.trains:
            # Trained tensors outside any module or optimizer show only in the log.
            loose = [
                x for x in step.state.parameters.values() if x.is_leaf and _was_written(step, x)
            ]
            if any(id(tensor) not in objects.parameter_ids for tensor in loose):
                objects.add(loose)
                self._refresh()
        if step is not None and check.reading.trains and number < self._session.from_step + 2:
            check.note_reads(step)
        fetches = [("fetched", tensor) for tensor in check.fetches]
        reading = check.end()
        if step is not None and step.collectives.scattered_faults() and not reading.faults:
            reading = reading.adding("gradient", "sent_gradients")
        if (
            step is not None
            and step.logger.predicates.found
            and not (reading.faults or reading.trains)
        ):
            reading = reading.adding("fetched", "fetched")
        if step is not None and reading.faults:
            TorchRecorder(step=step).note_fetches([*check.tested, *fetches])
        check.begin()
        self.evaluation.note_step(step)
        reading.is_empty, self._had_bad_loss = False, reading.has("loss")
        if step is not None:
            self._last_scalars = set() if reading.faults else _scalars_of(step)
        self._last = step if objects.nbytes <= _SMALL_BYTES and not reading.faults else None
        skips = self.submit(step, number, self._reviewed(step, reading), is_whole)
        if self._session.rank_writer is not None:
            outline = self._summary if step is None else SummaryTrace(step)
            self._session.rank_writer.note_passed(number, outline or SummaryTrace())
        return skips

    def submit(
        self,
        step: StepLog | None,
        number: int,
        reading: Reading,
        is_new: bool = False,
        error: BaseException | None = None,
    ) -> bool:
        session = self._session
        fails = session.policy.verdict(reading) is Verdict.FAILED
        if fails and step is None and number < session.from_step:
            say(f"nanhunt: step {number} failed unrecorded; run again with --from-step {number}")

        def record(is_bad: bool) -> TorchRecorder:
            assert step is not None
            step.options = replace(step.options, excuses_gradients=not is_bad)
            return self._recorder(step, error)

        try:
            return session.judge(number, reading, record if step else None, is_new)
        finally:
            if fails and step is not None and session.options.on_failure != "continue":
                # Undo the step's writes, so that a checkpoint saved from here on holds no NaN.
                self._refresh()
                state = {
                    tensors.storage_key_of(x)
                    for *_, x in self.objects.state()
                    if tensors.is_storable(x)
                }
                TorchRecorder(step=step).undo_writes(state)

    def report_late_writes(self, step: StepLog, number: int) -> None:
        """Checks what a step wrote to buffers after its update. Those ops are in the next log."""
        check = self.check
        check.add_buffers()
        found, check.new_in_buffers = check.new_in_buffers, {}
        if found:
            for module in self.objects.modules:
                step.state.note_module(module)
            self._submit_result(step, number, Reading(trains=True, is_tentative=True))

    def report_fetch(self, step: StepLog | None, number: int, tensor: torch.Tensor) -> None:
        """Checks a number that is read between two steps, such as a metric."""
        if self._had_bad_loss:
            return  # That step has been told of, and its own trace says more.
        counts = measure([("", tensor)]).bad.get("")
        is_result = counts is not None and tensors.storage_key_of(tensor) in self._last_scalars
        log = self.evaluation.log
        step = self._last if is_result else log if log and log.memory.was_used(tensor) else step
        value = None if step is None else step.memory.value_in(tensor)
        if counts is not None and step is not None and value is not None and value.producer:
            TorchRecorder(step=step).note_fetches([("fetched", tensor)])
            self._submit_result(step, number, Reading().adding("fetched", "fetched"))
            step.logger.bad_fetches.clear()
        elif counts is not None and (counts.nan or is_result) and not self.is_state(tensor):
            self.submit(None, number, Reading().adding("fetched", "fetched"))

    def report_evaluation(self, log: StepLog | None, returned: Any, number: int) -> None:
        """Checks a module call between two steps. NaN among its results is only a warning."""
        named = [x for x in tensors.named_tensors("", returned) if tensors.is_storable(x[1])]
        bad = measure(named).bad
        spoiled = [x for name, x in named if name in bad and bad[name].nan]
        was_recorded, self.evaluation.log = log is not None, log
        for tensor in spoiled[:1] if log else spoiled:
            self.report_fetch(None, number, tensor)
        if log is None and not bad:
            log = StepLog(CHEAP)
            log.batch.is_absent = True
            for _, tensor in named:
                log.memory.read(tensor)
        self.evaluation.end(log, bool(spoiled), was_recorded)

    def note_leftovers(self, step: StepLog, number: int) -> None:
        """A program that never trains has failed if it ends with unused NaN or Inf."""
        if self._left_behind is not None and internals.strong_storage(self._left_behind[2]):
            return
        self._left_behind = None
        for observed, storage in _leftovers(step):
            producer, counts = observed.ref.value.producer, observed.counts
            assert producer is not None and counts is not None
            sizes = self._masks.get(producer.site.stack) or MaskSizes()
            sizes.note(counts.inf)
            if counts.nan or producer.site.stack not in self._masks or sizes.may_hide_failure:
                step.logger.bad_fetches[:] = [observed]
                if counts.nan or self._recorder(step).reading().faults:
                    self._left_behind = step, number, storage
                    return
                self._masks[producer.site.stack] = sizes

    def finish(self, number: int, has_trained: bool) -> None:
        left = self._left_behind
        if left is not None and not has_trained and internals.strong_storage(left[2]):
            self.submit(*left[:2], self._reviewed(left[0], Reading().adding("fetched", "fetched")))
        # Catches writes to the state that no hook saw. A healthy reading is not submitted, since it
        # would say that the program went on after its last exception.
        if has_trained and (reading := self.check.read_state()).faults:
            self.submit(None, number, reading)

    def is_lost_peer(self, error: BaseException) -> bool:
        return (
            self._session.rank_writer is not None
            and self._session.rank_writer.world.has_lost_peer(error)
        )

    def report_lost_peer(self, step: StepLog, number: int, error: BaseException) -> bool:
        """Handles an error that only means that another rank has ended. False for any other."""
        rank_writer = self._session.rank_writer
        if rank_writer is None or not rank_writer.world.has_lost_peer(error):
            return False
        recorder = self._recorder(step, error)
        reading = recorder.reading().without("raised")
        if reading.faults:
            self.submit(step, number, replace(reading, updates=True), error=error)
        elif not rank_writer.has_stood_in(number):
            # No NaN was seen, so this is no failure, but the trace may help with the other rank's.
            self._session.write(recorder, Failure(number, peer_symptom("a lost rank")))
        return True

    def _submit_result(self, step: StepLog, number: int, reading: Reading) -> None:
        # The log that has begun since the last update has no batch yet.
        was_absent = step.batch.is_absent
        step.batch.is_absent |= step is not self._last and step is not self.evaluation.log
        try:
            self.submit(step, number, self._reviewed(step, reading))
        finally:
            step.batch.is_absent = was_absent

    def _reviewed(self, step: StepLog | None, reading: Reading) -> Reading:
        """Corrects a reading by the log, which alone tells a placeholder from a bad value."""
        if not (
            reading.is_tentative or self._session.policy.verdict(reading) is Verdict.BAD_RESULT
        ):
            return reading
        if step is None:
            return replace(reading.without("state"), is_tentative=False)
        recorder = self._recorder(step)
        faults = recorder.reading().without("loss", "gradient").faults
        self.check.placeholders.update(recorder.outcome().unread_buffers)
        return replace(reading, faults=faults, is_tentative=False)

    def _join_ranks(self, item: Any) -> None:
        if self._session.rank_writer is None and (world := find_world(self.objects)) is not None:
            self._session.join(world)
        if self._session.rank_writer is None or self._has_checked_set_up:
            return
        self._has_checked_set_up = item is None
        callers = (dict(local_variables(x)).get("self") for x, _ in traceback.walk_stack(None))
        if (name := unsupported_among([item, *callers])) is not None:
            self._has_checked_set_up = True
            warn(f"nanhunt is not tested with {name}: its steps and its answers may be incomplete")

    def _recorder(self, step: StepLog, error: BaseException | None = None) -> TorchRecorder:
        step.read_buffers = self.check.read_buffers
        recorder = TorchRecorder(step=step)
        recorder.stop(error)
        return recorder

    def _refresh(self) -> None:
        objects = self.objects
        objects.refresh()
        self.check.schedule_state_check()
        state = filter(tensors.is_storable, (*objects.parameters, *objects.buffer_values()))
        self._state_keys = set(map(tensors.storage_key_of, state))


def computes_floats(step: StepLog) -> bool:
    """Whether the step computes from floats, and does not just draw or index data."""
    calls = map(expand, step.memory.calls)
    operands = (ref.value for call in calls if call.results for ref in call.operands)
    return any(value.dtype.is_inexact and not value.is_random for value in operands)


def _leftovers(step: StepLog) -> Iterator[tuple[Observed, object]]:
    """The results with NaN or Inf that are still held, and from which no number was computed."""
    calls = map(expand, step.memory.calls)
    using = (call for call in calls if any(x.value.dtype.is_inexact for x in call.results))
    used = {ref.value for call in using for ref in call.operands}
    for slot in list(step.memory.slots.values()):
        value, storage = slot.value, internals.strong_storage(slot.storage)
        if value and value.producer and value not in used and storage and storage.nbytes():
            counts = tensors.count(tensors.flat_view(storage, value.dtype)[: value.size])
            if counts is not None and counts.bad and not _is_blank(value):
                yield Observed(Ref.whole(value), counts), slot.storage


def _scalars_of(step: StepLog) -> set[int]:
    """The storage keys of the single numbers that the step computed."""
    made = ((key, slot.value) for key, slot in step.memory.slots.items())
    return {
        key for key, x in made if x and x.size == 1 and x.producer and expand(x.producer).operands
    }


def _was_written(step: StepLog, tensor: torch.Tensor) -> bool:
    view = step.state.initial_views.get(id(tensor))
    slot = None if view is None else step.memory.slot(view.storage)
    return slot is not None and slot.leaf is not None and slot.value is not slot.leaf


def _is_blank(value: Any) -> bool:
    """Whether the value was written only in part, so that the rest may be uninitialised."""
    return any(x.value is value and x.base is not None for x in value.producer.results)
