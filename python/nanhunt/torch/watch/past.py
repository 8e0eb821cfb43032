"""What `watch` keeps of the last step, in case it has to run it again."""

import sys
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from nanhunt.catch.adapter import Call
from nanhunt.torch.watch.snapshot import Snapshot
from nanhunt.torch.watch.surroundings import Surroundings


@dataclass(slots=True)
class Past:
    """A step's call, and how far it got. Its updates are numbered from 0."""

    call: Call
    surroundings: Surroundings
    snapshot: Snapshot
    held_at: int | None = None
    # The first update from before which the snapshot has the parameters.
    copied_at: int | None = None
    # The optimizer that the program stepped after the call.
    outside: Any = None
    has_updated: bool = False
    is_lost: bool = False
    has_lost_device: bool = False
    # What it raised, and the frames of the step that this had left by then.
    raised: tuple[BaseException | None, TracebackType | None] = (None, None)

    def make_room(self) -> None:
        """Before a re-run. It raises if there can be none."""
        if self.has_lost_device:
            raise RuntimeError(
                "the GPU cannot be read after a device-side assert. `nanhunt record` checks "
                "the indexes of every op before its launch, also in compiled code"
            )
        error, frames = self.raised
        if error is not None and error is getattr(sys, "last_value", None):
            # It has ended the program, and still holds the activations of a whole forward pass.
            traceback.clear_frames(frames)
