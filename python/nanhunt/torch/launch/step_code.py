"""Tells a script's step from its set-up, data loading and validation, by the code that is running.

The step is the function that calls `backward`, or the loop in it that holds both that call and the
update. If the forward pass ran in another function, the step is the code that calls both.
"""

import dis
import inspect
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nanhunt.trace.source import is_user_file, local_variables

_STEP_FUNCTIONS = {"training_step"}
_LOADING_FUNCTIONS = {"__next__", "__getitem__", "__getitems__", "__init__", "_worker_loop"}
_MODEL_HANDLING = {"_apply", "load", "load_state_dict", "from_pretrained", "deepcopy"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


class _Span(NamedTuple):
    """The bytecode offsets of a step in its function, and of its call of `backward`."""

    inside: range
    backward: int
    is_loop: bool


class Position(NamedTuple):
    """Where the program is in a step's code."""

    frame: FrameType
    is_loop: bool
    is_before_backward: bool


class StepCode:
    def __init__(self) -> None:
        # By id: the code, which keeps the id valid; its step, if any; and whether it loads data.
        self._known: dict[int, tuple[CodeType, _Span | None, bool]] = {}
        # The frames that were running when the last forward pass began, and their code.
        self._forward: set[tuple[int, int]] = set()

    def note_forward(self, frame: FrameType) -> None:
        self._forward = {(id(x), id(x.f_code)) for x, _ in traceback.walk_stack(frame)}

    def locate(self, frame: FrameType | None, in_forward: bool = False) -> Position | None:
        """The innermost step on the stack. None if there is none, or if it is loading data.

        A generator counts as loading, except during a forward pass, where it may run the model.
        """
        while frame is not None:
            _, span, loads = self._known.get(id(frame.f_code)) or self._analyse(frame.f_code)
            if span is not None and frame.f_lasti in span.inside:
                return Position(frame, span.is_loop, frame.f_lasti < span.backward)
            if loads and not (in_forward and _is_generator(frame.f_code)):
                return None
            frame = frame.f_back
        return None

    def is_script(self, frame: FrameType | None, in_forward: bool) -> bool:
        """Whether user code is running, and is neither loading data nor building a model."""
        is_users = False
        while frame is not None:
            code = frame.f_code
            loads = (self._known.get(id(code)) or self._analyse(code))[2]
            if loads and not (in_forward and _is_generator(code)):
                return False
            # The log would keep a second copy of a model that is being loaded or moved.
            is_users = is_users or is_user_file(code.co_filename)
            if not is_users and code.co_name in _MODEL_HANDLING:
                return False
            frame = frame.f_back
        return is_users

    def learn(self, frame: FrameType | None) -> None:
        """Finds the step around a backward pass, which `autograd.grad` may have started too."""
        callers = (caller for caller, _ in traceback.walk_stack(frame))
        common = next((x for x in callers if (id(x), id(x.f_code)) in self._forward), None)
        if common is not None and is_user_file(common.f_code.co_filename):
            code = common.f_code
            _, span, loads = self._known.get(id(code)) or self._analyse(code)
            if span is None and not loads and self.locate(frame) is not None:
                self._known[id(code)] = code, _span(code, common.f_lasti), False
        if self.locate(frame) is not None:
            return
        while frame is not None and not is_user_file(frame.f_code.co_filename):
            frame = frame.f_back
        # A script that only calls a trainer is not the step.
        if frame is not None and "grad" in frame.f_code.co_names:
            code = frame.f_code
            self._known[id(code)] = code, _span(code, frame.f_lasti), False

    def _analyse(self, code: CodeType) -> tuple[CodeType, _Span | None, bool]:
        span = None
        if "backward" in code.co_names:
            span = _span(code, next(iter(_uses(code, "backward")), 0))
        elif code.co_name in _STEP_FUNCTIONS:
            span = _Span(range(len(code.co_code)), len(code.co_code), is_loop=False)
        loads = _is_generator(code) or code.co_name in _LOADING_FUNCTIONS
        self._known[id(code)] = code, span, loads
        return self._known[id(code)]


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"


def _uses(code: CodeType, attribute: str) -> list[int]:
    loads = (item for item in dis.get_instructions(code) if item.opname in _ATTRIBUTE_LOADS)
    return [item.offset for item in loads if item.argval == attribute]


def _span(code: CodeType, backward: int) -> _Span | None:
    """The smallest loop that holds the backward pass and the update, or else the whole function."""
    instructions = list(dis.get_instructions(code))
    ends: dict[int, int] = {}
    for item in instructions:
        # From 3.12 on the handlers of `with` and `try` come last, and jump back without a loop.
        if item.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        if item.opcode in (*dis.hasjrel, *dis.hasjabs) and item.argval < item.offset:
            ends[item.argval] = item.offset
    # A loop's body begins after the instruction that asks for the next batch.
    fetches = [item.offset for item in instructions if item.opname == "FOR_ITER"]
    loops = [
        range(next((at + 1 for at in fetches if 0 <= at - start <= 4), start), end)
        for start, end in ends.items()
    ]
    updates = [at for at in _uses(code, "step") if at > backward][:1]
    holding = [loop for loop in loops if all(at in loop for at in (backward, *updates))]
    if holding:
        return _Span(min(holding, key=len), backward, is_loop=True)
    if code.co_name == "<module>":
        return None
    return _Span(range(len(code.co_code)), backward, is_loop=False)


def has_left(frame: FrameType | None, offset: int) -> bool:
    """Whether a frame that was at this instruction has since returned, or gone back in a loop."""
    running = (caller for caller, _ in traceback.walk_stack(sys._getframe()))
    return frame is None or frame not in running or frame.f_lasti < offset


def arguments_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    variables = dict(local_variables(frame))
    return {name: variables.get(name) for name in code.co_varnames[:count]}
