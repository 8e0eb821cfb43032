"""Factorisations, and the solves, inverses and determinants built on them."""

from collections.abc import Sequence
from functools import cache

import torch

from nanhunt.lowering import composites as c
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

# These may factorise the transpose of a contiguous matrix, and return that for their gradients.
DEPEND_ON_LAYOUT = frozenset(
    {"_linalg_det", "_linalg_slogdet", "_linalg_solve_ex", "linalg_inv_ex"}
)


def _status(failed: Sym, check_errors: bool) -> Sym:
    """LAPACK's `info`: 0, or the number, from 1, of the first pivot that failed."""
    never = failed.shape[-1] + 1
    first = p.reduce(p.select(failed, positions(failed, -1) + 1, never), "min", [-1]).squeeze(-1)
    status = p.select(first < never, first, 0).to(DType.INT32)
    if check_errors:
        p.check(p.eq(status, 0), "the matrix is singular or not positive definite")
    return status


@rules("_linalg_check_errors")
def check_status(op: Context, status: Sym, api_name: str, *, is_matrix: bool) -> list[Sym]:
    p.check(p.eq(status, 0), f"{api_name}: the matrix is singular or not positive definite")
    return []


@rules("linalg_cholesky_ex")
def cholesky_ex(
    op: Context, a: Sym, *, upper: bool = False, check_errors: bool = False
) -> tuple[Sym, Sym]:
    a = a.transposed() if upper else a
    factor = m.cholesky(a)
    failed = c.is_nan(m.diagonal(factor))
    status = _status(failed, check_errors)
    # PyTorch leaves the failing pivot in its place, and the columns from there on as they were.
    row, column = positions(a, -2), positions(a, -1)
    unfinished = failed.unsqueeze(-2)
    finished = p.select(unfinished, 0, factor)
    pivots = a - c.total(finished * c.conjugate(finished), [-1])
    at_pivot = p.eq(row, column) & p.eq(row + 1, status.to(DType.INT64).unsqueeze(-1).unsqueeze(-1))
    factor = p.select(unfinished & (row >= column), p.select(at_pivot, pivots, a), factor)
    return factor.transposed() if upper else factor, status


@rules("cholesky")
def cholesky(op: Context, a: Sym, upper: bool = False) -> Sym:
    return cholesky_ex(op, a, upper=upper, check_errors=True)[0]


@rules("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(op: Context, b: Sym, factor: Sym, upper: bool = False) -> Sym:
    lower, b = m.same_batch(m.adjoint(factor) if upper else factor, b)
    halfway = m.triangular_solve(lower, b, upper=False)
    return m.triangular_solve(m.adjoint(lower), halfway, upper=True)


@rules("cholesky_inverse")
def cholesky_inverse(op: Context, factor: Sym, upper: bool = False) -> Sym:
    _status(p.eq(m.diagonal(factor), 0), check_errors=True)
    return cholesky_solve(op, m.identity(op.body, factor.shape[-1], factor.dtype), factor, upper)


@rules("linalg_solve_triangular")
def solve_triangular(
    op: Context, a: Sym, b: Sym, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Sym:
    a, b = m.same_batch(a, b.to(a.dtype))
    if left:
        return m.triangular_solve(a, b, upper, unitriangular)
    return m.triangular_solve(a.transposed(), b.transposed(), not upper, unitriangular).transposed()


@rules("triangular_solve")
def triangular_solve(
    op: Context,
    b: Sym,
    a: Sym,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Sym, Sym]:
    a, b = m.same_batch(a, b)
    system = a.transposed() if transpose else a
    return m.triangular_solve(system, b, upper != transpose, unitriangular), a


def _one_based(pivots: Sym) -> Sym:
    return (pivots + 1).to(DType.INT32)


def _zero_based(pivots: Sym) -> Sym:
    return pivots.to(DType.INT64) - 1


@rules("linalg_lu_factor_ex")
def lu_factor_ex(
    op: Context, a: Sym, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Sym, Sym, Sym]:
    if not pivot:
        raise BodyError("the primitive always pivots")
    factors, pivots = m.lu(a)
    return factors, _one_based(pivots), _status(p.eq(m.diagonal(factors), 0), check_errors)


@rules("lu_unpack")
def lu_unpack(
    op: Context, factors: Sym, pivots: Sym, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Sym, Sym, Sym]:
    rows, count = factors.shape[-2], min(factors.shape[-2:])
    swaps = lower = upper = factors.full(0, [0])
    if unpack_pivots:
        order = m.permutation(_zero_based(pivots), rows)
        swaps = p.eq(order.unsqueeze(-2), op.body.iota(rows).unsqueeze(1)).to(factors.dtype)
    if unpack_data:
        lower, upper = factors.slice(-1, 0, count), factors.slice(-2, 0, count)
        row, column = positions(lower, -2), positions(lower, -1)
        lower = p.select(row > column, lower, p.eq(row, column).to(factors.dtype))
        upper = p.select(positions(upper, -2) <= positions(upper, -1), upper, 0)
    return swaps, lower, upper


@rules("linalg_lu")
def lu(op: Context, a: Sym, *, pivot: bool = True) -> tuple[Sym, Sym, Sym]:
    factors, pivots, _ = lu_factor_ex(op, a, pivot=pivot)
    return lu_unpack(op, factors, pivots)


@rules("linalg_lu_solve")
def lu_solve(
    op: Context, factors: Sym, pivots: Sym, b: Sym, *, left: bool = True, adjoint: bool = False
) -> Sym:
    factors, b = m.same_batch(c.conjugate(factors) if adjoint else factors, b)
    pivots = _zero_based(pivots).broadcast(factors.shape[:-1])
    if left:
        return m.lu_solve(factors, pivots, b, transposed=adjoint)
    return m.lu_solve(factors, pivots, b.transposed(), transposed=not adjoint).transposed()


@rules("linalg_inv_ex")
def inv_ex(op: Context, a: Sym, *, check_errors: bool = False) -> tuple[Sym, Sym]:
    """PyTorch solves for the identity."""
    identity = m.identity(op.body, a.shape[-1], a.dtype).broadcast(a.shape)
    inverse, _, _, status = solve_ex(op, a, identity, check_errors=check_errors)
    return inverse, status


@cache
def _prefers_transpose(name: str) -> bool:
    """Whether this release of PyTorch factorises the transpose of a contiguous real matrix."""
    upper = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu")
    operator = getattr(torch.ops.aten, name)
    factors = operator(upper, upper)[1] if name == "_linalg_solve_ex" else operator(upper)[-2]
    return bool(factors[1, 0] != 0)


def _takes_transpose(op: Context, name: str, a: Sym) -> bool:
    return op.is_contiguous and not a.dtype.is_complex and _prefers_transpose(name)


@rules("_linalg_solve_ex")
def solve_ex(
    op: Context, a: Sym, b: Sym, *, left: bool = True, check_errors: bool = False
) -> tuple[Sym, Sym, Sym, Sym]:
    transposed = _takes_transpose(op, "_linalg_solve_ex", a)
    system = a.transposed() if transposed else a
    factors, pivots, status = lu_factor_ex(op, system, check_errors=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    x = lu_solve(op, factors, pivots, b, left=left, adjoint=transposed)
    return x.squeeze(-1) if is_vector else x, factors, pivots, status


@rules("_linalg_det")
def det(op: Context, a: Sym) -> tuple[Sym, Sym, Sym]:
    factors, pivots = m.lu(a.transposed() if _takes_transpose(op, "_linalg_det", a) else a)
    return m.signed_product(m.diagonal(factors), pivots), factors, _one_based(pivots)


@rules("_linalg_slogdet")
def slogdet(op: Context, a: Sym) -> tuple[Sym, Sym, Sym, Sym]:
    factors, pivots = m.lu(a.transposed() if _takes_transpose(op, "_linalg_slogdet", a) else a)
    values = m.diagonal(factors)
    sizes = abs(values)
    signs = values / sizes.to(a.dtype) if a.dtype.is_complex else p.sign(values)
    sign = m.signed_product(p.select(sizes > 0, signs, 0), pivots)
    return sign, m.log_abs_determinant(factors), factors, _one_based(pivots)


# The operators whose vectors have arbitrary signs: the positions of their vectors and values.
SIGNED_RESULTS = {"_linalg_eigh": (1, 0), "_linalg_svd": (0, 1)}


def chosen_signs(name: str, results: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """What `matrices.match_signs` needs of the real results. Empty for other operators."""
    if name not in SIGNED_RESULTS:
        return []
    vectors, values = (results[position] for position in SIGNED_RESULTS[name])
    if vectors is None or values is None or vectors.numel() == 0 or values.numel() == 0:
        return []
    vectors = vectors.detach()[..., : values.shape[-1]]
    rows = vectors.abs().argmax(-2, keepdim=True)
    phases = vectors.gather(-2, rows).sgn()
    return [rows, torch.where(phases.abs() > 0, phases, 1)]


def _with_recorded_signs(op: Context, *bases: Sym) -> list[Sym]:
    return m.match_signs(bases, *op.draws) if op.draws else list(bases)


@rules("_linalg_eigh")
def eigh(op: Context, a: Sym, triangle: str = "L", compute_v: bool = True) -> tuple[Sym, Sym]:
    if not op.results:
        m.check_factorisable(a)
    values, vectors = m.eigh(m.adjoint(a) if triangle.upper() == "U" else a)
    return values, _with_recorded_signs(op, vectors)[0] if compute_v else a.full(0, [0])


@rules("_linalg_svd")
def svd(
    op: Context,
    a: Sym,
    full_matrices: bool = False,
    compute_uv: bool = True,
    *,
    driver: str | None = None,
) -> tuple[Sym, Sym, Sym]:
    if not op.results:
        m.check_factorisable(a)
    u, values, v = m.svd(a, full_matrices and compute_uv)
    if not compute_uv:
        return a.full(0, [0]), values, a.full(0, [0])
    u, v = _with_recorded_signs(op, u, v)
    return u, values, m.adjoint(v)


@rules("linalg_qr")
def qr(op: Context, a: Sym, mode: str = "reduced") -> tuple[Sym, Sym]:
    q, r = m.qr(a, full=mode == "complete")
    return a.full(0, [0]) if mode == "r" else q, r


@rules("linalg_pinv")
def pinv(
    op: Context,
    a: Sym,
    *,
    atol: Sym | None = None,
    rtol: Sym | None = None,
    hermitian: bool = False,
) -> Sym:
    if not op.results:
        m.check_factorisable(a)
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
