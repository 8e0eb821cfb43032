"""Factorisations, solves and determinants."""

import numpy as np

from nanhunt.lowering import composites as c
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.tensorflow.lowering.products import adjoint_if
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("Cholesky")
def cholesky(op: Context, a: Sym) -> Sym:
    """Where it fails, TensorFlow's CPU kernel fills the whole triangle with NaN."""
    factor = m.cholesky(a)
    last = m.diagonal(factor).slice(-1, -1, None).unsqueeze(-1)
    return p.select(c.is_nan(last) & (positions(a, -2) >= positions(a, -1)), last, factor)


def _solved(op: Context, a: Sym, b: Sym) -> Sym:
    factors, pivots = m.lu(adjoint_if(op, "adjoint", a))
    if not op.results:
        p.check(abs(m.diagonal(factors)) > 0, "the matrix is not invertible")
    return m.lu_solve(factors, pivots, b)


@rules("MatrixSolve")
def solve(op: Context, a: Sym, b: Sym) -> Sym:
    return _solved(op, *m.same_batch(a, b))


@rules("MatrixInverse")
def inverse(op: Context, a: Sym) -> Sym:
    return solve(op, a, m.identity(op.body, a.shape[-1], a.dtype))


@rules("MatrixTriangularSolve")
def triangular_solve(op: Context, a: Sym, b: Sym) -> Sym:
    a, b = m.same_batch(adjoint_if(op, "adjoint", a), b)
    if not op.results:
        p.check(abs(m.diagonal(a)) > 0, "the matrix is not invertible")
    return m.triangular_solve(a, b, upper=op.flag("lower") == op.flag("adjoint"))


@rules("Lu")
def lu(op: Context, a: Sym) -> tuple[Sym, Sym]:
    factors, pivots = m.lu(a)
    if not op.results:
        p.check(abs(m.diagonal(factors)) > 0, "the matrix is not invertible")
    return factors, m.permutation(pivots, a.shape[-1])


@rules("MatrixDeterminant")
def determinant(op: Context, a: Sym) -> Sym:
    factors, pivots = m.lu(a)
    return m.signed_product(m.diagonal(factors), pivots)


@rules("LogMatrixDeterminant")
def log_determinant(op: Context, a: Sym) -> tuple[Sym, Sym]:
    factors, pivots = m.lu(a)
    diagonal = m.diagonal(factors)
    phases = p.select(p.eq(diagonal, 0), 0, diagonal / abs(diagonal).to(a.dtype))
    return m.signed_product(phases, pivots), m.log_abs_determinant(factors)


def _with_recorded_signs(op: Context, count: int, *bases: Sym) -> list[Sym]:
    """The op's second result holds the first basis. Only its first `count` columns are matched."""
    if not op.results:
        return list(bases)
    vectors = np.nan_to_num(op.result_array(1)[..., :count])
    rows = np.abs(vectors).argmax(-2)[..., None, :]
    phases = np.take_along_axis(vectors, rows, -2)
    phases = np.where(phases == 0, 1, phases)
    stored_rows = op.store(DType.INT64, rows.astype(np.int64))
    return m.match_signs(bases, stored_rows, op.store(bases[0].dtype, phases / np.abs(phases)))


@rules("SelfAdjointEigV2")
def eigh(op: Context, a: Sym) -> list[Sym]:
    if not op.results:
        m.check_factorisable(a)
    values, vectors = m.eigh(a)
    if not op.flag("compute_v"):
        return [values, *op.zeros_from(1)]
    return [values, *_with_recorded_signs(op, a.shape[-1], vectors)]


@rules("Svd")
def svd(op: Context, a: Sym) -> list[Sym]:
    if not op.results:
        m.check_factorisable(a)
    u, values, v = m.svd(a, op.flag("full_matrices"))
    if not op.flag("compute_uv"):
        return [values, *op.zeros_from(1)]
    return [values, *_with_recorded_signs(op, values.shape[-1], u, v)]


@rules("Qr")
def qr(op: Context, a: Sym) -> tuple[Sym, Sym]:
    return m.qr(a, op.flag("full_matrices"))
