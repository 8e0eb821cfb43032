"""What the rank protocol needs from a framework."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from nanhunt.step.recorder import Writable


class World(Protocol):
    rank: int
    size: int
    # Keys and values that all ranks share, with the methods of `torch.distributed.TraceStore`.
    store: Any

    def devices(self) -> str: ...

    def is_replicated(self) -> bool:
        """Whether each backward pass that ends in an update leaves all ranks the same gradients."""

    def is_sharded(self) -> bool:
        """Whether a rank needs the others even for a forward pass."""

    def has_lost_peer(self, error: BaseException | None) -> bool:
        """Whether the error only says that another rank did not take part in a collective."""

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        """Registers a callback for when the program destroys its process group. Repeats are
        ignored.
        """

    def hang_up(self) -> None:
        """Closes the training's connections for good, to free the ranks that wait for this one."""

    def connect(self, name: str, seconds: float) -> None:
        """Opens the connections for a re-run, in place of any earlier. All ranks must call it."""

    def abandon_step(self) -> None:
        """Like `hang_up`, for the re-run's connections."""

    def disconnect(self) -> None: ...

    def recover(self, everywhere: bool) -> None:
        """Resets what an unfinished step left behind. `everywhere`: all ranks do so now."""

    def together(self, seconds: float) -> AbstractContextManager[None]:
        """For a step that all ranks run again. No collective in it waits longer than `seconds`."""

    def alone(self, skips_all_reduce: bool = False) -> AbstractContextManager[None]:
        """For a step that only this rank runs again. A collective that it needs will raise.

        If it `skips_all_reduce`, an all-reduce leaves the rank's own part instead.
        """

    def is_origin(self, trace: Writable) -> bool:
        """Whether the step has a fault of its own, and not only one received from other ranks."""

    def outline(self, trace: Writable | None) -> Writable:
        """A trace of the collectives alone."""
