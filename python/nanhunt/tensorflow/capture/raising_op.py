"""Finds the op or the test whose exception ended a recorded step."""

from typing import Any, NamedTuple

from nanhunt.step.raises import RaiseSite, chain_of
from nanhunt.tensorflow.capture.builder import Builder
from nanhunt.tensorflow.core.errors import is_about_values
from nanhunt.tensorflow.core.values import FETCH, RecordedOp


class RaisingOp(NamedTuple):
    op: RecordedOp
    error: Exception

    @property
    def tests_shape(self) -> bool:
        """Whether an assertion tested a shape. What is computed from shapes is a constant."""
        tested = self.op.operands if self.op.lowered is FETCH else ()
        return any(value.buffer.is_constant for value in tested)

    @property
    def name(self) -> str:
        return type(self.error).__name__ if self.op.kind == "numpy" else self.op.kind


def find_raising_op(builder: Builder, last: BaseException | None) -> RaisingOp | None:
    failed = builder.failed
    for error in chain_of(last):
        # Compare types, since Keras and tf.function raise copies of the error.
        if failed is not None and type(error) is type(failed[1]):
            return RaisingOp(*failed) if is_about_values(failed[1]) else None
        if isinstance(error, Exception):
            place = RaiseSite(error)
            for test in reversed(builder.reads):
                stack: Any = test.context.stack
                if place.follows(stack):
                    _end_at(test, builder)
                    return RaisingOp(test, error)
    return None


def _end_at(test: RecordedOp, builder: Builder) -> None:
    """Drops the ops after the failed test, which only build the error's message."""
    if test not in builder.ops:
        return
    end = builder.ops.index(test)
    made = {value.buffer for op in builder.ops[end:] for value in op.results}
    kept = [each.current for each in builder.variables.values() if each.current]
    kept += [each.value for _, gradients in builder.differentiations for each in gradients]
    if made.isdisjoint(value.buffer for value in kept):
        del builder.ops[end + 1 :]
        for values in (builder.bad_fetches, builder.bad_tests):
            values[:] = [value for value in values if value.buffer not in made]
    builder.ops.remove(test)
