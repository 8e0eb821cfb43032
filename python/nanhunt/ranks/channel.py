"""Messages between ranks, through the job's key-value store, which no collective can block."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from nanhunt.catch.world import World
from nanhunt.messages import warn
from nanhunt.ranks.timeouts import wait_until

Message = dict[str, Any]

# The limit on polls per second, for the listener threads of all ranks together.
_MOST_POLLS = 4000
_SHORTEST_POLL_SECONDS = 0.05

# Numbers the channels of one name, which all ranks create in the same order.
_created: Counter[str] = Counter()


class RanksAbsent(Exception):
    """Some ranks did not do their part in time."""


class Channel:
    def __init__(self, world: World, name: str) -> None:
        self.rank, self.size = world.rank, world.size
        _created[name] += 1
        self.name = f"{name}-{_created[name]}"
        self.handlers: dict[str, Callable[[Message], None]] = {}
        self._store = world.store
        self._has_left = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="nanhunt", daemon=True)
        self.add("present", 1)

    def listen(self) -> None:
        """Starts the listener thread, which passes each broadcast to the handler of its kind."""
        self._listener.start()

    def leave(self) -> None:
        if not self._has_left.is_set():
            self._has_left.set()
            with contextlib.suppress(RuntimeError):
                self.add("present", -1)
            # A thread that is inside the store when Python ends would abort the process.
            self._listener.join(timeout=5)

    @property
    def has_left(self) -> bool:
        return self._has_left.is_set()

    def all_present(self) -> bool:
        """Whether all ranks have joined, and none has left. One that was killed still counts."""
        return self.add("present", 0) >= self.size

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._key(key), amount)

    def first_proposal(self, key: str, proposal: Any) -> Any:
        """The value of the first rank to propose one for this key. It does not wait."""
        return json.loads(self._store.compare_set(self._key(key), "", json.dumps(proposal)))

    def broadcast(self, key: str, kind: str, **details: Any) -> None:
        """Sends a message to all listeners, unless one with the same key has been sent."""
        if self.add(f"sent/{key}", 1) == 1:
            number = self.add("broadcasts", 1) - 1
            self._store.set(
                self._key(f"broadcasts/{number}"), json.dumps({"kind": kind, **details})
            )

    def contribute(self, key: str, **details: Any) -> None:
        self._store.append(self._key(key), json.dumps({"rank": self.rank, **details}) + "\n")
        self.add(f"{key}/count", 1)

    def await_count(self, key: str, count: int, seconds: float) -> bool:
        """It gives up early if a rank has left."""
        wait_until(lambda: self.add(key, 0) >= count or not self.all_present(), seconds)
        return self.add(key, 0) >= count

    def has_all(self, key: str, seconds: float) -> bool:
        return self.await_count(f"{key}/count", self.size, seconds)

    def contributions(self, key: str) -> list[Message]:
        """The contributions so far, by rank. This rank must have made its own."""
        lines = self._store.get(self._key(key)).splitlines()
        return sorted(map(json.loads, lines), key=lambda message: message["rank"])

    def collect(self, key: str, seconds: float) -> list[Message]:
        is_complete = self.has_all(key, seconds)
        messages = self.contributions(key)
        if not is_complete:
            absent = sorted(set(range(self.size)) - {message["rank"] for message in messages})
            listed = ", ".join(map(str, absent[:8])) + (" and more" if len(absent) > 8 else "")
            raise RanksAbsent(
                f"{'ranks' if len(absent) > 1 else 'rank'} {listed} did not take part"
            )
        return messages

    def _key(self, key: str) -> str:
        return f"{self.name}/{key}"

    def _listen(self) -> None:
        heard = 0
        while not self._has_left.wait(max(_SHORTEST_POLL_SECONDS, self.size / _MOST_POLLS)):
            try:
                key = self._key(f"broadcasts/{heard}")
                message = json.loads(self._store.get(key)) if self._store.check([key]) else None
            except RuntimeError:
                # The process that held the store has ended.
                return
            if message is not None:
                heard += 1
                try:
                    self.handlers[message["kind"]](message)
                except Exception as problem:
                    warn(f"nanhunt could not answer another rank: {problem!r}")
