"""How ranks agree that a step has failed, and meet to run it again."""

from typing import Any

from nanhunt.ranks.channel import Absent, Channel, Message
from nanhunt.ranks.timeouts import wait_until

_OBJECTION = 1 << 32


class Votes:
    """A rank that fails where no vote follows sounds an alarm, which ends the others' votes."""

    def __init__(self, channel: Channel, seconds: float) -> None:
        self._channel = channel
        self._seconds = seconds
        # One more after each meeting.
        self._round = 0
        self._alarms: set[int] = set()
        self._exchanges = self._votes = 0
        self._objections = [0, 0]
        channel.handlers["alarm"] = lambda news: self._alarms.add(news["round"])

    @property
    def is_alarmed(self) -> bool:
        return self._round in self._alarms

    def key(self, name: str) -> str:
        return f"round-{self._round}/{name}"

    def anyone(self, objects: bool) -> bool:
        """A vote that all ranks wait for."""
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
            raise Absent("some ranks did not come to the update")
        before, self._objections[side] = self._objections[side], total // _OBJECTION
        return self._objections[side] > before

    def sound_alarm(self) -> None:
        self._alarms.add(self._round)
        self._channel.announce(self.key("alarm"), "alarm", round=self._round)

    def arrive(self, seconds: float) -> bool:
        """Whether all have come to the meeting within that time."""
        self._channel.contribute(self.key("arrivals"))
        return self._channel.has_all(self.key("arrivals"), seconds)

    def exchange(self, extra_seconds: float = 0, **details: Any) -> list[Message]:
        """At a meeting: gives what every rank has said."""
        self._exchanges += 1
        key = self.key(f"exchange-{self._exchanges}")
        self._channel.contribute(key, **details)
        return self._channel.collect(key, self._seconds + extra_seconds)

    def dismiss(self) -> None:
        self._round += 1
        self._exchanges, self._votes, self._objections = 0, 0, [0, 0]
