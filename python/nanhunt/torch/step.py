"""The parts that together hold one recorded step."""

from collections.abc import Callable
from typing import Any

from nanhunt.step.guard import Guard
from nanhunt.step.recorder import RecorderOptions
from nanhunt.torch import internals
from nanhunt.torch.attribution import Attribution
from nanhunt.torch.batch import Batch
from nanhunt.torch.call_logger import CallLogger
from nanhunt.torch.gradients import Gradients
from nanhunt.torch.log import Observed
from nanhunt.torch.memory import Memory
from nanhunt.torch.state import State


class Step:
    def __init__(self, options: RecorderOptions) -> None:
        self.options = options
        self.guard = Guard()
        self.attribution = Attribution()
        self.memory = Memory(options, self.attribution.here)
        self.state = State(self.memory)
        self.gradients = Gradients(self.memory, self.state)
        self.batch = Batch(self.memory, self.state)
        self.logger = CallLogger(options, self.memory, self.attribution, self.batch)
        self.exchanges = self.logger.exchanges
        self.returned: list[tuple[str, Observed]] = []
        self.named_losses: list[Observed] = []
        # Names for models and tensors, beside those that the stack shows.
        self.variables: list[tuple[str, Any]] = []
        self.ran_compiled_code = False
        self.error: BaseException | None = None

    def note(self, work: Callable[..., Any], *args: Any) -> None:
        """Guarded work on tensors, outside of an op."""
        with internals.unrecorded():
            self.guard(work, *args)
