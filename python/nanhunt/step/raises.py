"""Finds the read of a tensor whose test led to a `raise`, in any framework."""

from collections import deque
from collections.abc import Iterator
from types import FrameType

from nanhunt.step.branches import Branches
from nanhunt.trace.source import Stack, is_user_file

# A program may use exceptions of other types to leave a loop.
_KINDS = (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError)
# The test may be a helper's, and the error's message may read further values.
_TEST_FRAMES = 3
_tests: deque[Stack] = deque(maxlen=32)


def note_test(frame: FrameType | None) -> None:
    """Notes that this frame reads a tensor's value, which it may be about to test."""
    stack: Stack = ()
    while frame is not None and len(stack) < 2 * _TEST_FRAMES:
        stack += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    # A message may print each element of a tensor from one place.
    if stack not in list(_tests)[-8:]:
        _tests.append(stack)


def forget_tests() -> None:
    """Called for each new step, where another part of the same condition may be what raises."""
    _tests.clear()


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and its chain of causes and contexts."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class RaiseSite:
    """Where an exception came from."""

    def __init__(self, error: BaseException) -> None:
        self._is_plain = isinstance(error, _KINDS)
        # Innermost first, each with the instruction that it was at.
        self._frames: list[tuple[FrameType, int, Branches]] = []
        entries, entry = [], error.__traceback__
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        for entry in reversed(entries[-_TEST_FRAMES:]):
            branches = Branches(entry.tb_frame.f_code)
            self._frames.append((entry.tb_frame, entry.tb_lasti, branches))
            # The caller made the test only if this function does nothing but raise.
            if not branches.always_reaches(entry.tb_lasti):
                break

    @property
    def is_statement(self) -> bool:
        """Whether it came from a `raise` statement, and not from an operator."""
        return any(branches.is_raise(at) for _, at, branches in self._frames[:1])

    @property
    def is_users(self) -> bool:
        return is_user_file(self._frames[-1][0].f_code.co_filename)

    @property
    def is_unconditional(self) -> bool:
        """Whether the function that raised does nothing else."""
        return any(branches.always_reaches(at) for _, at, branches in self._frames[:1])

    @property
    def may_refuse(self) -> bool:
        """Whether it may reject a value: a `raise` statement that is not just leaving a loop."""
        return self.is_statement and (self._is_plain or not self.is_users)

    def follows(self, test: Stack) -> bool:
        """Whether the value that was read with this stack is why the statement ran."""
        positions = list(zip(test[::2], test[1::2], strict=True))[:_TEST_FRAMES]
        return self.is_statement and any(
            key == id(frame.f_code) and branches.decides(tested_at, at)
            for frame, at, branches in self._frames
            for key, tested_at in positions
        )

    def tested_variables(self) -> Iterator[object]:
        """The values of the variables whose test is why the statement ran."""
        for frame, at, branches in self._frames if self.is_statement else ():
            variables = {**frame.f_globals, **frame.f_locals}
            names = {name for load, name in branches.loads() if branches.decides(load, at)}
            yield from (variables[name] for name in names if name in variables)

    def counts(self, is_in_step: bool) -> bool:
        """Outside a step, the program's own checks are of its results, and do not count."""
        return self.may_refuse and (is_in_step or not self.is_users)

    def follows_noted_test(self, is_in_step: bool = True) -> bool:
        return self.counts(is_in_step) and any(map(self.follows, list(_tests)))

    def gives_up_on(self, tensor: type, op: Stack | None = None) -> bool:
        """Whether it ends a loop that retries a failing op. `op` is that op's stack."""
        return self.is_statement and any(
            branches.follows_handler(at)
            and (op is None or id(frame.f_code) in op[::2])
            and any(isinstance(x, tensor) for x in frame.f_locals.values())
            for frame, at, branches in self._frames
        )
