"""Keeps a run's exact results where PyTorch picks another formula under a dispatch mode."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.deferred import expand
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Lowered

# The gradient nodes that do so, and their ops. `bench/fidelity/torch_bits.py` finds them.
_NODES = {
    "ProdBackward0": "prod",
    "ProdBackward1": "prod",
    "CumprodBackward0": "cumprod",
    "MaskedFillBackward1": "masked_fill",
    "MaxBackward1": "max",
    "MinBackward1": "min",
    "MedianBackward0": "median",
    "NanmedianBackward0": "nanmedian",
    "OrmqrBackward0": "ormqr",
    "LinalgDetBackward0": "linalg_det",
    "LinalgEigBackward0": "linalg_eig",
    "LinalgLstsqBackward0": "linalg_lstsq",
}
_QUANTILES = ("quantile", "nanquantile")
COMPOSITES = (
    *("matmul", "linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals"),
    *(name + overload for name in _QUANTILES for overload in ("", ".out")),
)


def call_composite(operator: internals.Operator, *args: Any, **kwargs: Any) -> Any:
    """Expands a composite op as without a mode. Under one, PyTorch assumes a gradient is needed."""
    name = operator.overloadpacket.__name__
    is_known = name in _QUANTILES or (name in COMPOSITES and "out" not in kwargs)
    if not (is_known and internals.is_only_mode()):
        return internals.call_composite(operator, args, kwargs)
    x = args[0]
    if name == "matmul":
        if x.ndim == args[1].ndim == 3 and all(map(tensors.is_plain, args)):
            args = tuple(
                a.expand(b.shape[0], -1, -1) if a.shape[0] == 1 and not a.requires_grad else a
                for a, b in (args, args[::-1])
            )
    elif name in _QUANTILES:
        # Under a mode PyTorch leaves out its check of `q`, so a bad `q` runs without one, to raise.
        q = args[1]
        with internals.unrecorded():
            if isinstance(q, torch.Tensor) and _is_outside_unit_interval(q):
                internals.call_composite(operator, args, kwargs)
    elif (
        internals.names.has(internals.SPECTRA) and tensors.is_plain(x) and not _is_differentiated(x)
    ):
        return internals.values_without_vectors(name, *args, **kwargs)
    return internals.call_composite(operator, args, kwargs)


def _is_outside_unit_interval(q: torch.Tensor) -> bool:
    return tensors.is_plain(q) and q.is_cpu and not ((q >= 0) & (q <= 1)).all()


def _is_differentiated(x: torch.Tensor) -> bool:
    has_tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return has_tangent or (x.requires_grad and torch.is_grad_enabled())


@contextmanager
def native_gradients(nodes: Iterable[Any], step: StepLog | None) -> Iterator[None]:
    """Makes a backward pass through `nodes` compute the gradients that it would unrecorded."""
    with ExitStack() as undo:
        for node in nodes:
            if type(node).__name__ in _NODES:
                hooks = _FormulaNodeHooks(node, step)
                undo.enter_context(node.register_prehook(hooks.before))
                undo.enter_context(node.register_hook(hooks.after))
        yield


class _FormulaNodeHooks:
    """Runs a node without the mode, for the program, and then with it, for the log."""

    def __init__(self, node: Any, step: StepLog | None) -> None:
        self._node, self._step = node, step
        self._mode = None

    def before(self, incoming: Sequence[Any]) -> None:
        # If the node raises, the engine puts the mode back.
        if internals.is_only_mode() and all(x is None or tensors.is_plain(x) for x in incoming):
            self._mode = internals.pop_mode(None)

    def after(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> None:
        if self._mode is None:
            return
        internals.push_mode(self._mode)
        self._mode, logged = None, [None] * len(gradients)
        # Under activation checkpointing a node can run only once, so this may fail.
        with suppress(Exception), torch.no_grad():
            returned = self._node(*incoming)
            logged = list(returned) if isinstance(returned, tuple) else [returned]
            with internals.unrecorded():
                is_prod = _NODES[type(self._node).__name__] == "prod"
                is_spoiled = is_prod and not _is_alike(gradients[0], logged[0])
            if is_spoiled:
                logged = [_prod_gradient_by_division(self._node, *incoming)]
        for pair in zip(gradients, logged, strict=False):
            if self._step is not None and pair[0] is not None:
                self._step.note(self._log, self._step, incoming, *pair)

    def _log(self, step: StepLog, incoming: Sequence[Any], real: torch.Tensor, logged: Any) -> None:
        memory = step.memory
        if not tensors.is_plain(real) or memory.was_used(real):
            return
        if logged is not None and _is_alike(real, logged):
            memory.alias(real, logged)
            return
        site = step.attribution.here()
        operands = [memory.read(x) for x in incoming if x is not None]
        operands += expand(site.forward).operands if site.forward else []
        name = f"aten.{_NODES[type(self._node).__name__]}_backward"
        memory.adopt(real, site, Lowered(name, "opaque"), operands)


def _prod_gradient_by_division(node: Any, incoming: torch.Tensor) -> torch.Tensor:
    """PyTorch's formula without a mode, which passes on an overflow of the product."""
    x, product, dim = (read(node) for read in internals.saved_by_prod)
    if dim is not None and product.ndim < x.ndim:
        # A negative axis is saved as an unsigned number.
        dim = ctypes.c_int64(dim).value
        incoming, product = incoming.unsqueeze(dim), product.unsqueeze(dim)
    return incoming * (product / x)


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they have one layout, and NaN and each infinity in the same places."""
    if not tensors.is_plain(b) or tensors.layout_of(a) != tensors.layout_of(b):
        return False
    return bool((a.isfinite() & b.isfinite() | (a == b) | a.isnan() & b.isnan()).all())
