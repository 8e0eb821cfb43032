"""What `watch` keeps of the last step, in case it has to run it again."""

import sys
import traceback
from dataclasses import dataclass
from typing import Any

from nanhunt.catch.adapter import StepCall
from nanhunt.torch.watch.call_context import CallContext
from nanhunt.torch.watch.snapshot import Snapshot


@dataclass(slots=True)
class SavedStep:
    """A step's call, and how far it got. Its updates are numbered from 0."""

    call: StepCall
    context: CallContext
    snapshot: Snapshot
    held_at: int | None = None
    # The update before which the snapshot took the parameters. None if it has none.
    copied_at: int | None = None
    # The optimizer that the program stepped after the call.
    outside_optimizer: Any = None
    has_updated: bool = False
    has_lost_state: bool = False
    has_lost_device: bool = False
    # The id of its exception, and the depth of the traceback. Holding the exception would keep the
    # activations alive, even where the program goes on after running out of memory.
    raised: tuple[int, int] | None = None

    def note_error(self, error: BaseException) -> None:
        self.raised = id(error), len(list(traceback.walk_tb(error.__traceback__)))

    def prepare_rerun(self) -> None:
        """Frees the failed step's activations. It raises if the device is lost."""
        if self.has_lost_device:
            raise RuntimeError(
                "the GPU cannot be read after a device-side assert. `nanhunt record` checks "
                "the indexes of every op before its launch, also in compiled code"
            )
        error = getattr(sys, "last_value", None)
        if error is not None and self.raised is not None and self.raised[0] == id(error):
            # This exception ended the program. Its frames still hold a whole forward pass.
            frames = error.__traceback__
            for _ in list(traceback.walk_tb(frames))[: -self.raised[1]]:
                frames = frames.tb_next
            traceback.clear_frames(frames)
