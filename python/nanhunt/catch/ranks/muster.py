"""Brings all ranks to a halt at one point of the training, at no cost while nothing is wrong.

The start and the end of each step are gates, numbered alike on all ranks. A rank that finds a
fault cannot simply wait at its gate: the others may have passed it, and need this rank in their
next collective. So it sounds an alarm. Each rank's listener answers with the first gate that its
rank has not passed, and that rank passes no gate until it knows all answers. The furthest of those
gates is one that all can reach.
"""

import threading
from typing import Any

from nanhunt.catch.ranks.channel import Absent, Channel, Message
from nanhunt.catch.ranks.patience import wait_until

_OBJECTION = 1 << 32


class Muster:
    def __init__(self, channel: Channel, answer_seconds: float, seconds: float) -> None:
        self.is_alarmed = False
        self._channel = channel
        self._answer_seconds = answer_seconds
        self._seconds = seconds
        self._lock = threading.Lock()
        # One more after each meeting.
        self._round = 0
        self._early_alarm: int | None = None
        self._next_gate = 0
        self._meeting_gate: int | None = None
        self._exchanges = 0
        self._votes = 0
        self._objections = [0, 0]
        channel.handlers["alarm"] = lambda news: self._answer(news["round"])

    def key(self, name: str) -> str:
        return f"round-{self._round}/{name}"

    def name(self) -> str:
        """It is the same on all ranks, and differs from meeting to meeting."""
        return f"{self._channel.name}/round-{self._round}"

    def sound(self) -> None:
        if not self.is_alarmed:
            self._channel.announce(self.key("alarm"), "alarm", round=self._round)
            self._answer(self._round)

    def lets_pass(self, gate: int) -> bool:
        """True unless there is an alarm. After one, `meeting_gate` decides."""
        with self._lock:
            if not self.is_alarmed:
                self._next_gate = gate + 1
            return not self.is_alarmed

    def meeting_gate(self) -> int:
        if self._meeting_gate is None:
            answers = self._channel.collect(self.key("answers"), self._answer_seconds)
            self._meeting_gate = max(answer["gate"] for answer in answers)
        return self._meeting_gate

    def arrive(self, seconds: float) -> bool:
        """Whether all have come to the meeting within that time."""
        self._channel.contribute(self.key("arrivals"))
        return self._channel.has_all(self.key("arrivals"), seconds)

    def await_arrivals(self) -> None:
        self._channel.collect(self.key("arrivals"), self._seconds)

    def exchange(self, extra_seconds: float = 0, **details: Any) -> list[Message]:
        """At a meeting: gives what every rank has said."""
        self._exchanges += 1
        key = self.key(f"exchange-{self._exchanges}")
        self._channel.contribute(key, **details)
        return self._channel.collect(key, self._seconds + extra_seconds)

    def anyone(self, objects: bool) -> bool:
        """A vote that all ranks wait for. An alarm ends it as an objection would."""
        # No rank can be two votes ahead, so two counters serve all votes.
        side, turn = self._votes % 2, self._votes // 2 + 1
        key, channel = self.key(f"votes-{side}"), self._channel
        self._votes += 1
        total = channel.add(key, 1 + objects * _OBJECTION)

        def is_complete() -> bool:
            nonlocal total
            if total % _OBJECTION < turn * channel.size:
                total = channel.add(key, 0)
            return total % _OBJECTION >= turn * channel.size

        wait_until(
            lambda: is_complete() or self.is_alarmed or not channel.is_whole(), self._seconds
        )
        if not is_complete():
            if self.is_alarmed:
                return True
            raise Absent("some ranks did not come to the end of the step")
        before, self._objections[side] = self._objections[side], total // _OBJECTION
        return self._objections[side] > before

    def dismiss(self, next_gate: int) -> None:
        with self._lock:
            self._round += 1
            self.is_alarmed, self._meeting_gate, self._next_gate = False, None, next_gate
            self._exchanges, self._votes, self._objections = 0, 0, [0, 0]
        if self._early_alarm is not None:
            self._answer(self._early_alarm)

    def _answer(self, round_number: int) -> None:
        with self._lock:
            if round_number > self._round:
                # A quicker rank has left the last meeting, and failed again.
                self._early_alarm = round_number
            elif round_number == self._round and not self.is_alarmed:
                self.is_alarmed = True
                self._channel.contribute(self.key("answers"), gate=self._next_gate)
