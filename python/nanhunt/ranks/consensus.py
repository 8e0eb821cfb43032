"""How ranks agree that a step has failed, and synchronise to run it again."""

from typing import Any

from nanhunt.ranks.channel import Channel, Message, RanksAbsent
from nanhunt.ranks.timeouts import wait_until

_FAILURE = 1 << 32


class Consensus:
    """Votes, barriers and gathers over the job's key-value store.

    A rank that fails where no vote follows raises an alarm, which ends the others' vote.
    """

    def __init__(self, channel: Channel, seconds: float) -> None:
        self._channel = channel
        self._seconds = seconds
        # The number of joint re-runs so far. It is part of each key.
        self._round = 0
        self._alarms: set[int] = set()
        self._gathers = self._votes = 0
        self._failures = [0, 0]
        channel.handlers["alarm"] = lambda message: self._alarms.add(message["round"])

    @property
    def is_alarmed(self) -> bool:
        return self._round in self._alarms

    def key(self, name: str) -> str:
        return f"round-{self._round}/{name}"

    def vote(self, has_failed: bool) -> bool:
        """Waits for all ranks to vote, and gives whether any has failed.

        One counter holds the number of votes in its low 32 bits, and of failures above them.
        """
        # No rank can be two votes ahead, so two counters serve all votes.
        side, turn = self._votes % 2, self._votes // 2 + 1
        key, channel = self.key(f"votes-{side}"), self._channel
        self._votes += 1
        total = channel.add(key, 1 + has_failed * _FAILURE)

        def is_complete() -> bool:
            nonlocal total
            if total % _FAILURE < turn * channel.size:
                total = channel.add(key, 0)
            return total % _FAILURE >= turn * channel.size

        wait_until(
            lambda: is_complete() or self.is_alarmed or not channel.all_present(), self._seconds
        )
        if not is_complete():
            if self.is_alarmed:
                return True
            raise RanksAbsent("some ranks did not come to the update")
        before, self._failures[side] = self._failures[side], total // _FAILURE
        return self._failures[side] > before

    def raise_alarm(self) -> None:
        self._alarms.add(self._round)
        self._channel.broadcast(self.key("alarm"), "alarm", round=self._round)

    def barrier(self, seconds: float) -> bool:
        """Gives whether all ranks reached the barrier within that time."""
        self._channel.contribute(self.key("arrivals"))
        return self._channel.has_all(self.key("arrivals"), seconds)

    def all_gather(self, extra_seconds: float = 0, **details: Any) -> list[Message]:
        """Gives the details of every rank."""
        self._gathers += 1
        key = self.key(f"exchange-{self._gathers}")
        self._channel.contribute(key, **details)
        return self._channel.collect(key, self._seconds + extra_seconds)

    def next_round(self) -> None:
        self._round += 1
        self._gathers, self._votes, self._failures = 0, 0, [0, 0]
