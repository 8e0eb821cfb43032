"""The dispatch mode, which sees every operator that the step runs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture import native_formulas
from nanhunt.torch.capture.call_logger import CallLogger
from nanhunt.torch.capture.collective_log import Numbering
from nanhunt.torch.collectives import groups, packing
from nanhunt.torch.collectives import table as collectives
from nanhunt.torch.core import device_asserts, operators
from nanhunt.torch.core.operators import OperatorInfo

# Composites that check their operands outside any op, and so are logged whole. None of them has a
# gradient.
_WHOLE_COMPOSITES = ("one_hot",)
_COLLECTIVE_SECONDS = 120
# What `copy.deepcopy` calls for a tensor.
_CLONE_STORAGE = torch.UntypedStorage.clone.__code__
# Another thread may still be in a kernel when it is unregistered, so the last ones are kept.
_kernels: dict[tuple[str, str], Any] = {}
_registered: list[ExitStack] = []
_compilations = 0


@contextmanager
def recorder_composites() -> Iterator[None]:
    """Overrides some composite ops: `_WHOLE_COMPOSITES`, and those of `native_formulas`."""
    with ExitStack() as registered:
        registered.enter_context(_register_composites())
        _registered.append(registered)
        try:
            yield
        finally:
            _registered.remove(registered)


@contextmanager
def default_composites() -> Iterator[None]:
    """Lifts `recorder_composites` during a compilation, whose graph they would change."""
    global _compilations
    _compilations += 1
    for registered in reversed(_registered):
        registered.close()
    try:
        yield
    finally:
        _compilations -= 1
        for registered in () if _compilations else _registered:
            registered.enter_context(_register_composites())


@contextmanager
def _register_composites() -> Iterator[None]:
    can_keep = hasattr(torch.library, "get_kernel") and internals.names.has(internals.COMPOSITES)
    with internals.scoped_library("aten") as library:
        for key in () if library is None else ("AutogradCPU", "AutogradCUDA"):
            # Older releases refuse a second kernel, as for a recording inside another.
            with suppress(RuntimeError):
                for name in _WHOLE_COMPOSITES:
                    library.impl(name, torch.library.fallthrough_kernel, key)
                for name in native_formulas.COMPOSITES if can_keep else ():
                    packet, _, overload = name.partition(".")
                    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                    library.impl(name, partial(native_formulas.call_composite, operator), key)
                    _kernels[name, key] = torch.library.get_kernel(operator, key)
        yield


class RecordingMode(internals.DispatchMode):
    is_recorder = True

    def __init__(self, logger: Any, guard: Any) -> None:
        super().__init__()
        self._logger: CallLogger = logger
        self._guard = guard
        self._numbering = Numbering()

    def __torch_dispatch__(
        self,
        operator: internals.Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self.dispatch(operator, types, args, kwargs or {}, sys._getframe(1))

    def dispatch(
        self,
        operator: internals.Operator,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        caller: FrameType,
    ) -> Any:
        info = operators.described.get(id(operator)) or self._guard(operators.describe, operator)
        if info is None or info.is_ignored or internals.is_faking():
            return operator(*args, **kwargs)
        if types and info.argument_names and any(map(internals.dispatches_by_itself, types)):
            # A subclass goes first; the ops that it runs on plain tensors come back here.
            return NotImplemented
        if caller.f_code is _CLONE_STORAGE:
            # `deepcopy` copies bytes. Logged as ops, they would lose the type by which state is
            # known.
            returned = info.call(*args, **kwargs)
            if info.base_name == "copy":
                self._guard(self._logger.log_clone, *args[:2])
            return returned
        if info.is_communication:
            return self._communicate(info, args, kwargs)
        if info.is_fsdp and (expansion := packing.as_copies(info, info.bind(args, kwargs))):
            with self:
                return expansion(**info.bind(args, kwargs))
        expands = info.is_composite and info.base_name not in _WHOLE_COMPOSITES
        if expands and not any(x.is_nested for x in operators.tensors_in(args)):
            with self:
                return native_formulas.call_composite(operator, *args, **kwargs)
        if info.is_view or info.is_allocator:
            returned = info.call(*args, **kwargs)
            # A view in a gradient's formula has no gradient, and cannot be the batch.
            if info.is_source or torch.is_grad_enabled() or not internals.in_backward_pass():
                self._guard(self._logger.log_no_op, info, args, returned, caller)
            return returned
        if info.is_per_tensor:
            return self._run_per_tensor(info, args, kwargs, caller)
        return self._run(info, args, kwargs, caller)

    def _communicate(self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Waits for a collective at once, so that the log has its result."""
        signature, arguments = collectives.signature_of(info), info.bind(args, kwargs)
        log, guard = self._logger.collectives, self._guard
        if signature is None:
            return info.operator(*args, **kwargs)
        guard(self._logger.classify_update)
        key = self._numbering.next_key(info, signature, arguments)
        started = guard(log.begin, info, signature, arguments, key)
        returned = info.operator(*args, **kwargs)
        if started is None:
            return returned
        results = collectives.results_of(signature, arguments, returned)
        if signature.kind not in collectives.POINT_TO_POINT:
            try:
                seconds = _COLLECTIVE_SECONDS
                returned = collectives.complete(info, arguments, returned, results, seconds)
            except groups.WaitTimeoutError as error:
                # Give up the recording: a peer may be waiting for this rank to go on.
                guard.failure = error
        guard(log.finish, started, results)
        return returned

    def _run_per_tensor(
        self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType
    ) -> Any:
        """Runs a `_foreach` op once for each tensor, so that a report can name the parameter."""
        shares = operators.split_per_tensor(info, args)
        if not shares:
            return self._run(info, args, kwargs, caller)
        returned = [self._run(info, share, kwargs, caller) for share in shares]
        return None if returned[0] is None else [tensor for part in returned for tensor in part]

    def _run(
        self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType
    ) -> Any:
        logger, guard = self._logger, self._guard
        # A pure op leaves its operands intact, so one call afterwards can log all of it.
        begun = None if info.is_pure else guard(logger.begin, info, args, kwargs, caller)
        try:
            is_checked = info.base_name in device_asserts.CHECKS
            if is_checked and (refusal := guard(device_asserts.error_for, info, args, kwargs)):
                raise refusal
            returned = info.call(*args, **kwargs)
        except Exception as error:
            guard(logger.fail, begun or guard(logger.begin, info, args, kwargs, caller), error)
            raise
        if begun is None:
            guard(logger.log, info, args, kwargs, caller, returned)
        else:
            guard(logger.finish, begun, returned)
        return returned
