"""Decides which NaN and Inf that the cheap check saw are faults.

The check cannot tell a mask of -Inf from an overflow, or see inside a traced function. For such
candidates the reading is tentative, the watcher records a step, and the recording decides. That
answer is cached, so that a mask costs one recording and not one in each step.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from nanhunt.catch.mask_sizes import MaskSizes
from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.tensorflow.capture.outcome import Outcome
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits

# A graph is recorded again once it has given the same candidates this many times in a row.
_LONG_STREAK = 16


class FaultCandidate(NamedTuple):
    kind: str
    name: str
    # If false, it may be a placeholder, or a fault of another kind.
    is_certain: bool = True
    # Which of NaN, +Inf and -Inf it holds, so that a known mask hides no other fault.
    pattern: tuple[Hashable, ...] = ()
    # Of a result: how many elements are NaN or Inf. None stands for any number.
    bad_count: Hashable = None

    @property
    def has_only_inf(self) -> bool:
        return self.pattern[:1] == (False,)


@dataclass(slots=True)
class _TentativeReading(Reading):
    candidates: Sequence[FaultCandidate] = ()
    key: Hashable = None
    # The number of healthy updates before the step.
    updates_before: int = 0


class FaultResolver:
    def __init__(self) -> None:
        self.scale_key: VariableKey | None = None
        # Whether a step can be recorded again without running the user's Python.
        self.may_record_again = False
        # Whether a bad gradient has been computed, and no update has used or dropped it yet.
        self.has_pending_gradient = False
        # By parameter, the sign of the first rate of an update by hand.
        self.rate_signs: dict[VariableKey, float] = {}
        self._placeholders: set[FaultCandidate] = set()
        self._recorded: dict[Hashable, Reading] = {}
        self._occurrences: Counter[Hashable] = Counter()
        self._mask_sizes: dict[FaultCandidate, MaskSizes] = defaultdict(MaskSizes)
        self._last_key: Hashable = None
        self._streak = self._updates = 0

    def reading(
        self,
        facts: Reading,
        candidates: list[FaultCandidate],
        graphs: list[Traits],
        is_update_bad: bool,
    ) -> Reading:
        """The step's reading, which is tentative if a recording has to decide."""
        candidates = [x for x in map(self._with_count, candidates) if not self._is_placeholder(x)]
        certain = _with(facts, [each for each in candidates if each.is_certain])
        only_adds = not (facts.updates or certain.has("loss", "gradient") or graphs)
        if self.has_pending_gradient and facts.trains and (is_update_bad or only_adds):
            certain = replace(certain.adding("gradient", "gradients"), is_inherited=True)
        verdict = judge(certain)
        uncertain = [each for each in candidates if not each.is_certain]
        if verdict is Verdict.SKIPPED and (certain.has("loss") or not graphs):
            # The step is skipped anyway, so its bad results need no recording.
            uncertain = [each for each in uncertain if each.kind == "state"]
        if verdict is Verdict.FAILED or not uncertain:
            self._last_key = None
            return certain
        key = (frozenset(candidates), facts.updates, *map(id, graphs))
        self._streak = self._streak + 1 if key == self._last_key else 1
        self._last_key = key
        self._occurrences[key] += 1
        # The same candidates may have a new cause, so record again at 8, 16, 32... occurrences.
        count = self._occurrences[key]
        is_due = self._streak == _LONG_STREAK or (count >= 8 and count & (count - 1) == 0)
        is_hidden = any(map(self._may_hide_failure, uncertain))
        if key in self._recorded and not (is_hidden or (is_due and self.may_record_again)):
            return _resolved(facts, self._recorded[key])
        known = _with(replace(facts, is_tentative=True), candidates)
        values = {field.name: getattr(known, field.name) for field in fields(known)}
        return _TentativeReading(
            **values, candidates=candidates, key=key, updates_before=self._updates
        )

    def note(self, reading: Reading) -> Reading:
        """Call it with the final reading of each step."""
        self._updates += reading.updates and not reading.has("loss", "gradient")
        if reading.trains and not reading.is_tentative:
            self.has_pending_gradient = reading.has("loss", "gradient") and not reading.updates
        return reading

    def resolve_tentative(self, tentative: Reading, outcome: Outcome, is_later: bool) -> Reading:
        """Corrects a tentative reading by a recording of its step or, if `is_later`, of the next
        one.
        """
        if tentative.has("raised"):
            is_shape = outcome.is_shape_error and not is_later
            return replace(
                tentative.without("raised") if is_shape else tentative, is_tentative=False
            )
        if not isinstance(tentative, _TentativeReading):
            return replace(tentative, is_tentative=False)
        self.scale_key = outcome.scale_key or self.scale_key
        recorded = outcome.reading()
        uncertain = [each for each in tentative.candidates if not each.is_certain]
        if not is_later or not recorded.faults:
            self._placeholders.update(x for x in uncertain if x.name in outcome.placeholders)
        is_hidden = any(map(self._may_hide_failure, uncertain))
        if is_later and (tentative.key != self._last_key or is_hidden):
            # The later step may have other candidates, so it cannot clear this one's. Only those
            # that could still be placeholders stay tentative.
            left = [x for x in tentative.candidates if not self._is_placeholder(x)]
            left = [x for x in left if x.is_certain or x.kind != "gradient"]
            is_open = any(x.kind == "state" or x.has_only_inf for x in uncertain if x in left)
            return _with(
                replace(tentative, is_tentative=is_open), left, self._has_recovered(tentative)
            )
        if judge(recorded) is not Verdict.FAILED:
            self._recorded[tentative.key] = recorded
        result = replace(
            _resolved(tentative, recorded), has_recovered=self._has_recovered(tentative)
        )
        self.has_pending_gradient |= (
            not is_later and result.has("loss", "gradient") and not result.updates
        )
        return result

    def _sizes_of(self, candidate: FaultCandidate) -> MaskSizes:
        return self._mask_sizes[candidate._replace(bad_count=None)]

    def _with_count(self, candidate: FaultCandidate) -> FaultCandidate:
        return candidate._replace(bad_count=self._sizes_of(candidate).note(candidate.bad_count))

    def _may_hide_failure(self, candidate: FaultCandidate) -> bool:
        return candidate.has_only_inf and self._sizes_of(candidate).may_hide_failure

    def _is_placeholder(self, candidate: FaultCandidate) -> bool:
        return candidate in self._placeholders and not self._may_hide_failure(candidate)

    def _has_recovered(self, tentative: _TentativeReading) -> bool:
        return self._updates > tentative.updates_before + tentative.updates


def _with(
    facts: Reading, candidates: Sequence[FaultCandidate], has_recovered: bool = False
) -> Reading:
    faults = [{"kind": each.kind, "name": each.name} for each in candidates]
    return replace(facts, faults=faults, has_recovered=has_recovered)


def _resolved(facts: Reading, recorded: Reading) -> Reading:
    return replace(
        facts,
        faults=recorded.faults,
        trains=facts.trains or recorded.trains,
        updates=recorded.updates if recorded.has("loss", "gradient") else facts.updates,
        has_scaler=recorded.has_scaler,
        is_tentative=False,
    )
