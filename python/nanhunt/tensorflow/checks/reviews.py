"""Makes a step's findings a reading, with what earlier steps and their recordings have shown."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from nanhunt.step.rule import Reading, Verdict, judge
from nanhunt.tensorflow.capture.outcome import Outcome
from nanhunt.tensorflow.core.tensors import VariableKey
from nanhunt.tensorflow.core.traits import Traits

# A graph is recorded again once it has given the same findings this often in a row.
_LONG_ROW = 16


class Finding(NamedTuple):
    kind: str
    name: str
    # If not, it may be a placeholder, or a fault of another kind.
    is_certain: bool = True
    # Which of NaN, +Inf and -Inf it holds, so that a known mask hides no other fault.
    pattern: tuple[Hashable, ...] = ()

    @property
    def has_only_inf(self) -> bool:
        return self.pattern[:1] == (False,)


@dataclass(slots=True)
class _Question(Reading):
    findings: Sequence[Finding] = ()
    key: Hashable = None
    # How many updates had been made when it was asked.
    asked_at: int = 0


class Reviews:
    def __init__(self) -> None:
        self.scale_key: VariableKey | None = None
        # Whether a step can be recorded once more at no risk.
        self.may_ask_again = False
        # Whether a bad gradient has been computed, and no update has used or dropped it yet.
        self.is_update_owed = False
        # By parameter, the sign of the first rate of an update by hand.
        self.rate_signs: dict[VariableKey, float] = {}
        self._placeholders: set[Finding] = set()
        self._answers: dict[Hashable, Reading] = {}
        self._asked: Counter[Hashable] = Counter()
        self._last_key: Hashable = None
        self._row = self._updates = 0

    def reading(
        self, facts: Reading, findings: list[Finding], graphs: list[Traits], is_update_bad: bool
    ) -> Reading:
        findings = [each for each in findings if each not in self._placeholders]
        certain = _with(facts, [each for each in findings if each.is_certain])
        only_adds = not (facts.updates or certain.has("loss", "gradient") or graphs)
        if self.is_update_owed and facts.trains and (is_update_bad or only_adds):
            certain = replace(certain.adding("gradient", "gradients"), is_inherited=True)
        verdict = judge(certain)
        doubts = [each for each in findings if not each.is_certain]
        if verdict is Verdict.SKIPPED and (certain.has("loss") or not graphs):
            # Bad results add nothing, unless one of them may be a graph's loss.
            doubts = [each for each in doubts if each.kind == "state"]
        if verdict is Verdict.FAILED or not doubts:
            self._last_key = None
            return certain
        key = (frozenset(findings), facts.updates, *map(id, graphs))
        self._row = self._row + 1 if key == self._last_key else 1
        self._last_key = key
        self._asked[key] += 1
        # Findings may look the same for another reason, so the answer is renewed, ever more rarely.
        count = self._asked[key]
        is_due = self._row == _LONG_ROW or (count >= 8 and count & (count - 1) == 0)
        if key in self._answers and not (is_due and self.may_ask_again):
            return _answered(facts, self._answers[key])
        known = _with(replace(facts, is_tentative=True), findings)
        values = {field.name: getattr(known, field.name) for field in fields(known)}
        return _Question(**values, findings=findings, key=key, asked_at=self._updates)

    def note(self, reading: Reading) -> Reading:
        """Takes the final reading of each step."""
        self._updates += reading.updates and not reading.has("loss", "gradient")
        if reading.trains and not reading.is_tentative:
            self.is_update_owed = reading.has("loss", "gradient") and not reading.updates
        return reading

    def resolve_tentative(self, question: Reading, outcome: Outcome, is_later: bool) -> Reading:
        if question.has("raised"):
            is_shape = outcome.refuses_shape and not is_later
            return replace(question.without("raised") if is_shape else question, is_tentative=False)
        if not isinstance(question, _Question):
            return replace(question, is_tentative=False)
        self.scale_key = outcome.scale_key or self.scale_key
        answer = outcome.reading()
        doubts = [each for each in question.findings if not each.is_certain]
        if not is_later or not answer.faults:
            self._placeholders.update(x for x in doubts if x.name in outcome.placeholders)
        if is_later and question.key != self._last_key:
            # The later step is unlike it. That leaves open only what would be a placeholder.
            left = [x for x in question.findings if x not in self._placeholders]
            left = [x for x in left if x.is_certain or x.kind != "gradient"]
            is_open = any(x.kind == "state" or x.has_only_inf for x in doubts if x in left)
            return _with(replace(question, is_tentative=is_open), left, self._has_gone_on(question))
        if judge(answer) is not Verdict.FAILED:
            self._answers[question.key] = answer
        result = replace(_answered(question, answer), has_recovered=self._has_gone_on(question))
        self.is_update_owed |= (
            not is_later and result.has("loss", "gradient") and not result.updates
        )
        return result

    def _has_gone_on(self, question: _Question) -> bool:
        return self._updates > question.asked_at + question.updates


def _with(facts: Reading, findings: Sequence[Finding], has_recovered: bool = False) -> Reading:
    faults = [{"kind": each.kind, "name": each.name} for each in findings]
    return replace(facts, faults=faults, has_recovered=has_recovered)


def _answered(facts: Reading, answer: Reading) -> Reading:
    return replace(
        facts,
        faults=answer.faults,
        trains=facts.trains or answer.trains,
        updates=answer.updates if answer.has("loss", "gradient") else facts.updates,
        has_scaler=answer.has_scaler,
        is_tentative=False,
    )
