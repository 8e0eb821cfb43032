"""Makes every rank write a trace of a failure, and lets none exit before that."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from nanhunt import runlog
from nanhunt.catch import exits
from nanhunt.catch.failure import Failure
from nanhunt.catch.policy import Policy
from nanhunt.catch.spike_detector import QUIET_STEPS, Spike
from nanhunt.catch.spike_policy import MAX_TRACES
from nanhunt.catch.world import World
from nanhunt.ranks.channel import Channel, Message
from nanhunt.ranks.timeouts import wait_until
from nanhunt.step.recorder import Writable

# How long to wait for a listener thread, which is slow only if its process is gone.
_ANSWER_SECONDS = 10
# How long to wait for the remaining ranks, once one is known to be gone.
SECONDS_AFTER_LOSS = 3
# How long a rank gets to reach the exception that another rank has announced.
_SECONDS_TO_FOLLOW = 1
_REMEMBERED_STEPS = 8


def peer_symptom(name: str) -> dict[str, str]:
    return {"kind": "peer", "name": name}


class RankWriter:
    """Writes one rank's traces.

    If another rank fails while this one is busy or stuck in a collective, the listener thread
    writes an outline as a stand-in.
    """

    def __init__(self, world: World, policy: Policy, name: str) -> None:
        options = policy.options
        self.world = world
        self.channel = Channel(world, name)
        self.answer_seconds = min(_ANSWER_SECONDS, options.rank_timeout)
        self._policy = policy
        self._store = policy.store
        self._options = options
        self._lock = threading.Lock()
        # The steps that the training thread writes, and the stand-ins that the listener wrote.
        self._claimed: set[int] = set()
        self._stand_ins: dict[int, Path | None] = {}
        self._reported: set[int] = set()
        self._passed: dict[int, Writable] = {}
        runlog.join(self.channel.first_proposal("run", runlog.identity()), world.rank)
        self._store.rank_fields = {"rank": world.rank, "world_size": world.size}
        policy.as_kept = lambda trace: self.as_stored(trace, failed=False)
        self._spike_claims: dict[str, bool] = {}
        if policy.spikes is not None:
            policy.spikes.claims = self._claims_spike
        self.channel.handlers["failed"] = self._stand_in

    def note_passed(self, step: int, outline: Writable) -> None:
        """This rank has judged the step, and found no fault."""
        self._passed[step] = outline
        if len(self._passed) > _REMEMBERED_STEPS:
            del self._passed[next(iter(self._passed))]

    def has_stood_in(self, step: int) -> bool:
        """Whether another rank has failed in this step, or so shortly before that it ended this."""
        return any(step - earlier in self._stand_ins for earlier in range(_REMEMBERED_STEPS))

    def claim(self, step: int) -> None:
        """The training thread is about to write the step, so it needs no stand-in."""
        with self._lock:
            self._claimed.add(step)

    def as_stored(self, trace: Writable, failed: bool) -> Writable:
        """The trace, or its outline where this rank is not to keep tensors."""
        if self._options.keep_tensors == "all":
            return trace
        is_needed = self.world.is_origin(trace) if failed else self.world.rank == 0
        return trace if is_needed else self.world.outline(trace)

    def write(self, trace: Writable, failure: Failure) -> None:
        with self._lock:
            if (stand_in := self._stand_ins.get(failure.step)) is not None:
                self._store.remove(stand_in)
                self._stand_ins[failure.step] = None
            self._write(self.as_stored(trace, failed=True), failure)

    def announce(self, failure: Failure, is_mid_step: bool) -> None:
        """Has the other ranks write the step too. `is_mid_step` means that they cannot end it."""
        self.claim(failure.step)
        seconds = _SECONDS_TO_FOLLOW if is_mid_step else self._options.rank_timeout / 2
        details = {"step": failure.step, "rank": self.world.rank, "seconds": seconds}
        with contextlib.suppress(RuntimeError):
            self.channel.broadcast(f"failed/{failure.step}", "failed", **details)

    def await_others(self, failure: Failure, seconds: float) -> None:
        """Comes after `announce` and `write`. It fills in the traces of all ranks."""
        key = f"written/{failure.step}"
        with contextlib.suppress(RuntimeError):
            self._report_written(failure)
            self.channel.has_all(key, seconds)
            failure.traces = traces_in(self.channel.contributions(key))

    def linger(self, until: Callable[[], bool]) -> None:
        """Delays this rank's exit, in case another has yet to find a fault in the last step."""
        channel = self.channel
        # After an exception the others may be stuck until this rank is gone.
        is_abrupt = sys.exc_info()[1] is not None or exits.is_abrupt()

        def may_go() -> bool:
            return until() or channel.add("done", 0) >= channel.size or not channel.all_present()

        with contextlib.suppress(RuntimeError):
            if not until():
                channel.add("done", 1)
                wait_until(may_go, 0 if is_abrupt else self.answer_seconds)

    def _claims_spike(self, spike: Spike) -> bool:
        """The first rank to see a spike writes it, since all ranks may see the same one."""
        key = f"spike/{spike.measure}/{spike.step // QUIET_STEPS}"
        if key not in self._spike_claims:
            self._spike_claims[key] = False
            with contextlib.suppress(RuntimeError):
                is_first = self.channel.add(key, 1) == 1
                count = self.channel.add("spikes", 1) if is_first else math.inf
                self._spike_claims[key] = count <= MAX_TRACES
        return self._spike_claims[key]

    def spikes_claimed(self) -> int:
        return min(self.channel.add("spikes", 0), MAX_TRACES)

    def _write(self, trace: Writable, failure: Failure) -> None:
        self._store.remove_step(failure.step)
        self._store.rank_fields["device"] = self.world.devices()
        if self._store.has_room("failure"):
            self._policy.write(trace, failure)

    def _report_written(self, failure: Failure) -> None:
        if failure.step not in self._reported:
            self._reported.add(failure.step)
            trace = failure.trace and str(failure.trace)
            self.channel.contribute(f"written/{failure.step}", trace=trace)

    def _stand_in(self, message: Message) -> None:
        step = message["step"]

        def is_decided() -> bool:
            return step in self._claimed or step in self._passed or self.channel.has_left

        wait_until(is_decided, message["seconds"])
        with self._lock:
            if step in self._claimed:
                return
            failure = Failure(step, peer_symptom(f"rank {message['rank']}"))
            failure.notes.append("This rank saw no fault. It wrote because another rank failed.")
            self._write(self._passed.get(step) or self.world.outline(None), failure)
            self._stand_ins[step] = failure.trace
            self._report_written(failure)


def traces_in(messages: list[Message]) -> list[Path]:
    """The traces that the messages name, as far as this host can read them."""
    paths = (Path(message["trace"]) for message in messages if message["trace"])
    return [path for path in paths if path.exists()]
