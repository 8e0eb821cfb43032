"""Checks each step that `nanhunt record` has seen, and hands the bad one to the session."""

import traceback
from dataclasses import replace
from typing import Any

import torch

from nanhunt.catch.adapter import Reading
from nanhunt.catch.ranks.crew import peer_symptom
from nanhunt.catch.reporter import Failure
from nanhunt.launch import mailbox
from nanhunt.launch.session import Session
from nanhunt.messages import say, warn
from nanhunt.torch import internals, tensors
from nanhunt.torch.gradients import leaves_of
from nanhunt.torch.launch.gate import cannot_overflow
from nanhunt.torch.ranks.outline import Outline
from nanhunt.torch.ranks.world import find_world, unsupported_among
from nanhunt.torch.recorder import TorchRecorder
from nanhunt.torch.step import Step
from nanhunt.torch.watch.check import Check, Tolerance
from nanhunt.torch.watch.objects import Objects

# Where updates run unrecorded, all state is checked this often.
_STATE_EVERY = 32


class Judge:
    def __init__(self, session: Session) -> None:
        self.objects = Objects()
        self._session = session
        self._tolerance = Tolerance()
        self._check = Check(self.objects, self._tolerance)
        self._state_keys: set[int] = set()
        self._last_unrecorded: int | None = None
        self._has_warned = False
        self._has_checked_set_up = False
        # The collectives of a step whose update runs unrecorded.
        self._outline: Outline | None = None

    def forget_objects(self) -> None:
        """A new optimizer may mean a new model, and the old one must be free to go."""
        self.objects.found.clear()
        self._refresh()

    def is_state(self, tensor: torch.Tensor) -> bool:
        return tensors.is_storable(tensor) and _storage_key(tensor) in self._state_keys

    def meet(self, item: Any) -> None:
        """An optimizer, a scaler or an outermost module."""
        self._meet_ranks(item)
        is_new = id(item) not in self.objects.found
        if is_new and (not isinstance(item, torch.nn.Module) or any(True for _ in item.buffers())):
            self.objects.add([item])
            self._refresh()

    def before_backward(self, losses: list[torch.Tensor], is_recorded: bool) -> None:
        self._meet_ranks(None)
        if is_recorded or not self.objects.parameters:
            known = self.objects.parameter_ids
            leaves = filter(tensors.is_storable, leaves_of(losses))
            trained = [
                x for x in leaves if isinstance(x, torch.nn.Parameter) and id(x) not in known
            ]
            if trained:
                self.objects.add(trained)
                self.objects.add_owners(trained)
                self._refresh()
        self._check.add_losses(losses)

    def has_bad_gradients(self) -> bool:
        return bool(self._check.add_gradients().bad())

    def may_skip_update(self, step: Step, optimizer: Any, number: int) -> bool:
        """Whether all is well so far, and the update cannot change that."""
        check = self._check
        bad = check.add_gradients().bad()
        if bad and getattr(optimizer, "found_inf", None) is None:
            check.unexcused_gradient = bad[0].name
        is_early = number < self._session.from_step + 2
        is_suspect = bad or step.exchanges.scattered_faults()
        if is_suspect or is_early or self._session.options.keeps(number):
            return False
        reading = check.so_far()
        if reading.symptom or not cannot_overflow(optimizer, reading.gradient_norm):
            return False
        # In a check of its own, since the step's has to see the state after a recorded update.
        state = Check(self.objects, self._tolerance)
        state.add_buffers()
        if number % _STATE_EVERY == 0:
            state.add_state()
        if state.read().symptom:
            return False
        self._last_unrecorded, self._outline = number, Outline(step)
        return True

    def judge(self, step: Step | None, number: int, is_whole: bool = True) -> None:
        """`step` is None if it was not recorded to its end. A further update is not `is_whole`."""
        self._judge(step, number, is_whole)
        if self._session.crew is not None:
            outline = self._outline if step is None else Outline(step)
            self._session.crew.note_passed(number, outline or Outline())

    def _judge(self, step: Step | None, number: int, is_whole: bool) -> None:
        reading = self._read(step)
        collapse = self._session.note(number, reading) if is_whole else None
        if step is None:
            if reading.symptom is not None and not self._has_warned:
                self._has_warned = True
                reason = f"step {number} failed unrecorded; run again with --from-step {number}"
                say(f"nanhunt: {reason}")
                mailbox.tell("blind", reason=reason)
            return
        if reading.symptom is None and collapse is None:
            if is_whole and self._session.options.keeps(number):
                self._session.keep(self._recorder(step), number)
            return
        if reading.symptom is None:
            step.options = replace(step.options, excuses_gradients=False)
        recorder = self._recorder(step)
        symptom = recorder.symptom()
        if symptom is not None:
            notes = [collapse] if collapse else self._notes_on(step)
            self._session.fail(recorder, Failure(number, symptom, notes))
        elif reading.symptom is not None:
            self._tolerance.learn(reading.symptom)

    def judge_unfinished(self, step: Step, number: int, error: BaseException | None) -> None:
        """For a step with no update, which failed only if the recording itself shows NaN."""
        recorder = self._recorder(step, error)
        symptom = recorder.symptom()
        if symptom is not None and symptom != {"kind": "raised", "name": type(error).__name__}:
            self._session.fail(recorder, Failure(number, symptom, self._notes_on(step)))
            return
        crew = self._session.crew
        if crew and crew.world.has_lost_peer(error) and not crew.has_stood_in(number):
            # No NaN was seen, so the command has caught nothing. But this much is on record.
            self._session.write(recorder, Failure(number, peer_symptom("a lost rank")))

    def _meet_ranks(self, item: Any) -> None:
        if self._session.crew is None and (world := find_world(self.objects)) is not None:
            self._session.join(world)
        if self._session.crew is None or self._has_checked_set_up:
            return
        self._has_checked_set_up = item is None
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        if (name := unsupported_among([item, *callers])) is not None:
            self._has_checked_set_up = True
            warn(f"nanhunt is not tested with {name}: its steps and its answers may be incomplete")

    def _read(self, step: Step | None) -> Reading:
        check, tolerance = self._check, self._tolerance
        self._check = Check(self.objects, tolerance)
        check.add_settings()
        if step is None:
            return check.read()
        # Those that belong to no module or optimizer are met only here.
        loose = [x for x in step.state.parameters.values() if x.is_leaf and _was_written(step, x)]
        if any(id(tensor) not in self.objects.parameter_ids for tensor in loose):
            self.objects.add(loose)
            self._refresh()
        check.add_state()
        tolerance.gradients |= bool(step.logger.gradient_tests)
        reading = check.read()
        has_bad_gradients = any(x.observed.bad for x in step.gradients.by_parameter.values())
        has_bad_gradients |= bool(step.exchanges.scattered_faults())
        if not has_bad_gradients or reading.symptom is not None:
            return reading
        if step.logger.gradient_tests or step.state.scalers:
            return replace(reading, doubtful_gradients=True)
        return replace(reading, symptom={"kind": "gradient", "name": "gradients"})

    def _recorder(self, step: Step, error: BaseException | None = None) -> TorchRecorder:
        recorder = TorchRecorder(step=step)
        recorder.stop(error)
        return recorder

    def _notes_on(self, step: Step) -> list[str]:
        if self._last_unrecorded is None or not _began_with_nan(step):
            return []
        earliest = max(self._last_unrecorded // _STATE_EVERY * _STATE_EVERY, 0)
        return [
            f"The state was bad before this step. The updates up to step {self._last_unrecorded} "
            f"ran unrecorded, and the state was last found good at step {earliest}."
        ]

    def _refresh(self) -> None:
        objects = self.objects
        objects.refresh()
        state = (*objects.parameters, *(buffer for _, buffer in objects.buffers()))
        self._state_keys = set(map(_storage_key, state))


def _storage_key(tensor: torch.Tensor) -> int:
    return internals.storage_key(internals.local_part(tensor).untyped_storage())


def _was_written(step: Step, tensor: torch.Tensor) -> bool:
    place = step.state.first_places.get(id(tensor))
    slot = None if place is None else step.memory.slot(place.storage)
    return slot is not None and slot.leaf is not None and slot.value is not slot.leaf


def _began_with_nan(step: Step) -> bool:
    leaves = (step.memory.slot(place.storage).leaf for place in step.state.first_places.values())
    return any(leaf is not None and leaf.has_nan for leaf in leaves)
