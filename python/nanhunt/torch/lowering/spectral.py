"""Eigenvalues, singular values and QR.

The sign, or phase, of each vector is the library's own choice, and a loss may depend on it. So one
entry of each real vector is stored like a random draw, and the body turns its vector to match.
"""

from collections.abc import Sequence

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import take_along_axis
from nanhunt.torch.lowering.rules import Op, Rules
from nanhunt.trace.dtypes import DType

rules = Rules()

# Which result holds the vectors, and which the values.
SIGNED_RESULTS = {"_linalg_eigh": (1, 0), "_linalg_svd": (0, 1)}


def chosen_signs(name: str, results: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """The row and the phase of each vector's largest entry; nothing for other operators."""
    if name not in SIGNED_RESULTS:
        return []
    vectors, values = (results[position] for position in SIGNED_RESULTS[name])
    if vectors is None or values is None or vectors.numel() == 0 or values.numel() == 0:
        return []
    vectors = vectors.detach()[..., : values.shape[-1]]
    rows = vectors.abs().argmax(-2, keepdim=True)
    phases = vectors.gather(-2, rows).sgn()
    return [rows, torch.where(phases.abs() > 0, phases, 1)]


def _turned_like_torch(op: Op, *bases: Sym) -> list[Sym]:
    """Turns the leading columns of all the bases by what makes those of the first match."""
    if not op.draws:
        return list(bases)
    rows, phases = op.draws
    own = take_along_axis(bases[0], -2, rows)
    turns = phases * c.conjugate(own) / abs(own).to(own.dtype)
    turns = p.select(abs(own) > 0, turns, 1)
    return [basis * p.pad(turns, 1, [0], [basis.shape[-1] - turns.shape[-1]]) for basis in bases]


def _check_if_raised(op: Op, a: Sym) -> None:
    """Whether NaN and Inf make the library fail depends on the device and on where they are."""
    if not op.results:
        p.check(p.is_finite(abs(a)), "the matrix holds NaN or Inf, so its factorisation failed")


@rules("_linalg_eigh")
def eigh(op: Op, a: Sym, triangle: str = "L", compute_v: bool = True) -> tuple[Sym, Sym]:
    _check_if_raised(op, a)
    values, vectors = m.eigh(m.adjoint(a) if triangle.upper() == "U" else a)
    return values, _turned_like_torch(op, vectors)[0] if compute_v else a.full(0, [0])


@rules("_linalg_svd")
def svd(
    op: Op,
    a: Sym,
    full_matrices: bool = False,
    compute_uv: bool = True,
    *,
    driver: str | None = None,
) -> tuple[Sym, Sym, Sym]:
    _check_if_raised(op, a)
    u, values, v = m.svd(a, full_matrices and compute_uv)
    if not compute_uv:
        return a.full(0, [0]), values, a.full(0, [0])
    u, v = _turned_like_torch(op, u, v)
    return u, values, m.adjoint(v)


@rules("linalg_qr")
def qr(op: Op, a: Sym, mode: str = "reduced") -> tuple[Sym, Sym]:
    q, r = m.qr(a, full=mode == "complete")
    return a.full(0, [0]) if mode == "r" else q, r


@rules("linalg_pinv")
def pinv(
    op: Op, a: Sym, *, atol: Sym | None = None, rtol: Sym | None = None, hermitian: bool = False
) -> Sym:
    _check_if_raised(op, a)
    if hermitian:
        values, u = m.eigh(a)
        v = u
    else:
        u, values, v = m.svd(a, full=False)
    absolute = values.full(0) if atol is None else atol.to(values.dtype).unsqueeze(-1)
    if rtol is None:
        epsilon = 2.0**-23 if values.dtype is DType.FLOAT32 else 2.0**-52
        relative = p.select(absolute > 0, 0, values.full(epsilon * max(a.shape[-2:])))
    else:
        relative = rtol.to(values.dtype).unsqueeze(-1)
    cutoff = p.maximum(absolute, relative * p.reduce(abs(values), "max", [-1]))
    inverses = p.select(abs(values) > cutoff, 1 / values, 0).to(a.dtype)
    return p.dot(v * inverses.unsqueeze(-2), m.adjoint(u))
