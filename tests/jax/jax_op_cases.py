"""Calls whose replay must give what JAX gives. A case is a function and its arguments."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

from jax_helpers import normal

INF, NAN = np.inf, np.nan
EDGES = np.array([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -2.5, 3.5, 1e-20, 89, -105, 3e38], "float32")
PAIRS = EDGES[:, None], EDGES[None, :]
# Rows with NaN, with each infinity, with both, with zeros, and with nothing special.
ROWS = np.array(
    [[1, NAN, 2], [INF, 1, 2], [-INF, -INF, -INF], [INF, 1, -INF], [0, 2, 0], [3, -1, 2]], "float32"
)
INTEGERS = np.array([0, 1, -1, 7, -7, 100, 33, -(2**31)], "int32")
INTEGER_PAIRS = INTEGERS[:, None], INTEGERS[None, :]
POSITIVE = np.array([1e-3, 0.3, 1, 2.5, 9, 60, 140, 4000], "float32")
COMPLEX = (normal(6) + 1j * normal(6, seed=1)).astype("complex64")
BAD_INDEXES = np.array([0, 3, -1, 4, -5, 100, 3], "int32")
TABLE, CUBE, IMAGES = normal(4, 3), normal(3, 4, 5), normal(2, 6, 5, 4)
SQUARES, TALL = normal(2, 4, 4), normal(5, 3)
DEFINITE = SQUARES @ SQUARES.transpose(0, 2, 1) + np.eye(4, dtype="float32")
HERMITIAN = (DEFINITE + 1j * (SQUARES - SQUARES.transpose(0, 2, 1))).astype("complex64")


def gradient(function):
    """Of a weighted sum of the results, by every float argument."""

    def weighted(*args):
        results = jax.tree.leaves(function(*args))
        return sum(jnp.sum(jnp.real(y) * normal(*y.shape, seed=7)) for y in results)

    def differentiate(*args):
        floats = tuple(n for n, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.inexact))
        return jax.value_and_grad(weighted, floats)(*args)

    return differentiate


def each(names, module, *args):
    return {name: (getattr(module, name), *args) for name in names.split()}


def conv(x, w, strides=(1, 1), padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers, **options)


def pool(start, combine, padding="SAME", **options):
    return lambda x: lax.reduce_window(
        x, start, combine, (1, 3, 2, 1), (1, 2, 1, 1), padding, **options
    )


def update(how, mode):
    return lambda x, i, y: getattr(x.at[i], how)(y, mode=mode)


def window_gather(mode):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0, 1))
    return lambda x, i: lax.gather(x, i, numbers, (2, 2), mode=mode)


WINDOW_STARTS = np.array([[0, 0], [2, 1], [3, 1], [-1, 0], [1, 2]], "int32")

ELEMENTS = {
    **each("neg sign floor ceil abs is_finite exp exp2 expm1 log log1p sqrt rsqrt", lax, EDGES),
    **each("cbrt square tanh logistic asin acos atan sinh cosh asinh acosh atanh", lax, EDGES),
    **each("erf erfc erf_inv round", lax, EDGES),
    **each("sin cos tan", lax, EDGES[:-1]),
    **each("add sub mul rem pow max min atan2 nextafter eq ne lt le gt ge", lax, *PAIRS),
    # XLA would multiply by the reciprocal of a divisor that is broadcast.
    "div": (lax.div, *map(np.array, np.broadcast_arrays(*PAIRS))),
    "round to even": (jnp.round, EDGES),
    "integer powers": (lambda x: [x**n for n in (0, 1, 3, -1, -2)], EDGES),
    "power of integers": (lax.pow, EDGES[:, None], INTEGERS[None, :5]),
    "clamp": (lambda x: lax.clamp(-1.0, x, 1.0), EDGES),
    "select": (lambda x: lax.select_n(jnp.arange(14) % 3, x, -x, x * 2), EDGES),
    "to integers": (lambda x: [x.astype(t) for t in ("int32", "uint8", "bool")], EDGES),
    "to narrow floats": (
        lambda x: [x.astype(t) for t in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")],
        EDGES,
    ),
    "less precision": (lambda x: lax.reduce_precision(x, 5, 10), EDGES),
    "bits of floats": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), TABLE),
    "denormals": (lambda x: (jnp.log(x), x / x), np.array([1e-40, 1e-37], "float32")),
}

if jax.__version_info__ >= (0, 12, 2):
    ELEMENTS |= {
        **each("log2 log2p1 exp2m1 one_minus_square asinpi acospi atanpi", lax, EDGES),
        **each("sinpi cospi tanpi", lax, np.append(EDGES, np.float32([0.3, 1.5, -7.25, 1001.1]))),
        **each("atan2pi", lax, *PAIRS),
        "fma": (lambda x, y: lax.fma(x, y, -x), *map(np.array, np.broadcast_arrays(*PAIRS))),
        "fmuladd": (lax.fmuladd, TABLE, TABLE, TABLE),
        "polynomial": (lambda x: lax.polynomial(x, [1.0, -2.0, 0.5]), EDGES),
        "sinc": (gradient(jnp.sinc), TABLE),
    }

WHOLE_NUMBERS = {
    **each("div rem bitwise_and bitwise_xor shift_left", lax, *INTEGER_PAIRS),
    **each("shift_right_logical shift_right_arithmetic", lax, *INTEGER_PAIRS),
    **each("population_count clz bitwise_not sign", lax, INTEGERS),
    "floor division": (lambda x, y: (x // y, x % y), *INTEGER_PAIRS),
}

SPECIAL_FUNCTIONS = {
    **each("gammaln digamma", jsp.special, np.append(POSITIVE, np.float32([-1.5, NAN]))),
    **each("i0e i1e", jsp.special, np.append(POSITIVE, np.float32([0, -3, -200, NAN]))),
    **each("logit expit ndtr log_ndtr entr", jsp.special, EDGES[:-1]),
    "ndtri": (jsp.special.ndtri, np.float32([0, 1e-8, 0.3, 0.9, 1, NAN])),
    "xlogy": (jsp.special.xlogy, EDGES[:-1, None], EDGES[None, :]),
    "zeta": (lambda q: jsp.special.zeta(2.5, q), POSITIVE),
    "gradient of digamma": (gradient(jsp.special.digamma), POSITIVE),
    "polygamma": (lambda x: jsp.special.polygamma(2, x), POSITIVE),
    "complex": (
        lambda z: [f(z) for f in (jnp.exp, jnp.log, jnp.sqrt, jnp.abs, jnp.angle, jnp.conj)],
        COMPLEX,
    ),
    "complex waves": (
        lambda z: [f(z) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.log1p, jnp.sign)],
        COMPLEX,
    ),
    "complex gradient": (gradient(lambda z: jnp.abs(z**1.5 / (z + 2))), COMPLEX),
}

ALONG_AXES = {
    **{
        name: (lambda x, name=name: getattr(jnp, name)(x, axis=1), ROWS)
        for name in [
            "sum",
            "prod",
            "max",
            "min",
            "argmax",
            "argmin",
            "any",
            "all",
            "mean",
            "var",
            "nansum",
            "sort",
            "argsort",
        ]
    },
    **{
        name: (
            lambda x, name=name: [getattr(lax, name)(x, 1, back) for back in (False, True)],
            ROWS,
        )
        for name in ("cumsum", "cumprod", "cummax", "cummin")
    },
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x, 1), ROWS[[0, 2, 4, 5]]),
    **each("softmax log_softmax relu softplus gelu", jax.nn, ROWS),
    "logsumexp": (lambda x: jax.nn.logsumexp(x, axis=1), ROWS),
    "over nothing": (lambda x: (x.sum(1), x.mean(1), x.max(1, initial=-INF)), normal(2, 0)),
    "parity": (lambda x: lax.reduce_xor(x > 0, (1,)), CUBE),
    "two keys": (lambda x, y: lax.sort((x, y), num_keys=2), np.int32([2, 1, 2, 1]), normal(4)),
    "top_k": (lambda x: lax.top_k(x, 2), ROWS),
    "median": (lambda x: jnp.median(x, axis=1), CUBE),
    "searchsorted": (jnp.searchsorted, POSITIVE, EDGES),
    "gradients at zeros": (gradient(lambda x: (x.prod(1), x.max(1), x.cumprod(1))), ROWS[4:]),
}

MOVES = {
    "views": (lambda x: (x.T, x[::-1, 1:, ::2], x.reshape(6, 10), x[None].squeeze(0)), CUBE),
    "joins": (lambda x: (jnp.stack([x, -x], 1), jnp.concatenate([x, x], 2), jnp.tile(x, 2)), CUBE),
    "parts": (lambda x: (jnp.split(x, [1, 4], 2), jnp.unstack(x, axis=1)), CUBE),
    "pad": (gradient(lambda x: lax.pad(x, 7.0, [(1, -1, 2), (-1, 2, 0)])), TABLE),
    "triangles": (lambda x: (jnp.tril(x), jnp.roll(x, 1, 0), jnp.diagonal(x), jnp.eye(3)), TABLE),
}

INDEXING = {
    "index": (gradient(lambda x, i: x[i]), TABLE, BAD_INDEXES),
    **{
        f"take, {mode}": (lambda x, i, mode=mode: jnp.take(x, i, 1, mode=mode), CUBE, BAD_INDEXES)
        for mode in ("fill", "clip", "wrap")
    },
    "take of integers": (jnp.take, INTEGERS[:4], BAD_INDEXES),
    "take_along_axis": (
        lambda x, i: jnp.take_along_axis(x, i[:4, None], axis=1),
        TABLE,
        BAD_INDEXES,
    ),
    "two indexes": (gradient(lambda x, i: x[i, :, i[::-1]]), CUBE, BAD_INDEXES),
    "under vmap": (gradient(jax.vmap(lambda x, i: x[i, 1:3])), CUBE, BAD_INDEXES[1:4]),
    **{
        f"windows, {mode}": (window_gather(mode), TABLE, WINDOW_STARTS) for mode in ("clip", "fill")
    },
    **{
        f"gradient of windows, {mode}": (
            gradient(lambda x, i, mode=mode: jnp.nan_to_num(window_gather(mode)(x, i))),
            TABLE,
            WINDOW_STARTS,
        )
        for mode in ("clip", "fill")
    },
    **{
        f"{how}, {mode}": (update(how, mode), TABLE, BAD_INDEXES[:6], ROWS)
        for how in ("set", "add", "subtract", "multiply", "min", "max")
        for mode in ("drop", "clip")
    },
    "set part of a row": (lambda x, i: x.at[i, 1:3].set(5.0), CUBE, BAD_INDEXES),
    "set a slice": (gradient(lambda x: x.at[:, ::2].set(x[:, 1:3] ** 2)), CUBE),
    "segment_sum": (lambda x, i: jax.ops.segment_sum(x, i[:6], 4), ROWS, BAD_INDEXES),
    "dynamic_slice": (
        gradient(lambda x, i: [lax.dynamic_slice(x, (0, n, n), (3, 2, 1)) for n in i[1:6:2]]),
        CUBE,
        BAD_INDEXES,
    ),
    "dynamic_update_slice under vmap": (
        jax.vmap(lambda x, i: lax.dynamic_update_slice(x, jnp.ones((2, 3)), (i, 1))),
        CUBE,
        BAD_INDEXES[1:4],
    ),
}

PRODUCTS = {
    "zero times infinity": (lambda x: x @ x[4:].T, ROWS),
    "einsum": (gradient(lambda x, y: jnp.einsum("abc,dba->cad", x, y)), CUBE, normal(2, 4, 3)),
    "outer and inner": (lambda x: (jnp.outer(x, x), x @ x), POSITIVE),
    "integers": (lambda x: x[:6].reshape(2, 3) @ x[:3], INTEGERS),
    "wider result": (
        lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32),
        np.full(4, 200, "float16"),
    ),
    "strided": (gradient(lambda x, w: conv(x, w, (2, 1))), IMAGES, normal(3, 2, 4, 3)),
    "depthwise": (
        gradient(lambda x, w: conv(x, w, feature_group_count=4, rhs_dilation=(2, 1))),
        IMAGES,
        normal(2, 2, 1, 8),
    ),
    "transposed": (
        gradient(lambda x, w: conv(x, w, padding=[(2, -1), (0, 1)], lhs_dilation=(2, 3))),
        IMAGES,
        normal(2, 2, 4, 2),
    ),
    "complex convolution": (lambda z: jnp.convolve(z, z[:3]), COMPLEX),
    "max pool": (gradient(pool(-INF, lax.max)), IMAGES.round()),
    "max pool of NaN": (pool(-INF, lax.max), ROWS.reshape(1, 6, 3, 1)),
    "min pool": (gradient(pool(INF, lax.min, "VALID")), IMAGES),
    "tangent of max pool": (lambda x: jax.jvp(pool(-INF, lax.max), [x], [x * x]), IMAGES),
    "dilated sum pool": (gradient(pool(0.0, lax.add, window_dilation=(1, 2, 2, 1))), IMAGES),
    "resize": (lambda x: jax.image.resize(x, (2, 9, 3, 4), "bilinear"), IMAGES),
    "fft": (lambda z: (jnp.fft.fft(z), jnp.fft.ifft2(z.reshape(2, 3))), COMPLEX),
    "rfft": (gradient(lambda x: jnp.abs(jnp.fft.rfft2(x))), CUBE),
    "irfft": (lambda x: [jnp.fft.irfft2(jnp.fft.rfft2(x), (4, n)) for n in (4, 5)], CUBE),
}

MATRICES = {
    **{
        name: (gradient(getattr(jnp.linalg, name)), DEFINITE)
        for name in ("cholesky", "inv", "det", "slogdet", "eigh", "qr")
    },
    "indefinite": (jnp.linalg.cholesky, DEFINITE - np.float32([0, 3])[:, None, None] * np.eye(4)),
    "singular": (jnp.linalg.slogdet, np.ones((4, 4), "float32")),
    "solve": (gradient(jnp.linalg.solve), SQUARES, normal(2, 4, 3)),
    "lu": (lax.linalg.lu, TALL),
    "svd": (gradient(lambda a: jnp.linalg.svd(a, full_matrices=False)), TALL),
    "singular values": (lambda a: jnp.linalg.norm(a, "nuc"), TALL),
    "pinv": (jnp.linalg.pinv, TALL),
    "expm": (jsp.linalg.expm, SQUARES[0]),
    "hermitian": (lambda a: (jnp.linalg.eigh(a, "U"), jnp.linalg.cholesky(a)), HERMITIAN),
    "triangular": (
        lambda a, b: [
            lax.linalg.triangular_solve(a, b, left_side=left, lower=lower, transpose_a=flipped)
            for left, lower, flipped in [
                (True, True, True),
                (False, False, True),
                (False, True, False),
            ]
        ],
        DEFINITE,
        SQUARES,
    ),
    "tridiagonal": (
        lambda d, b: lax.linalg.tridiagonal_solve(
            d[0].at[0].set(0), d[1] + 4, d[2].at[3].set(0), b
        ),
        SQUARES[0],
        TABLE,
    ),
}


def draws(key):
    first, second = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key), 3))
    return [
        jax.random.normal(first, (5,)),
        jax.random.bernoulli(second, 0.3, (5,)),
        jax.random.randint(first, (5,), 0, 9),
        jax.random.categorical(second, TABLE),
        jax.random.permutation(first, 6),
        jax.random.uniform(jax.random.key(1, impl="rbg"), (3,)),
    ]


def newton(x):
    def improve(state):
        root, passes = state
        return (root + x / root) / 2, passes + 1

    return lax.while_loop(lambda state: jnp.abs(state[0] ** 2 - x) > 1e-3 * x, improve, (x, 0))


def recurrence(w, xs, **options):
    def cell(carry, x):
        return jnp.tanh(carry * w + x), carry.sum()

    return lax.scan(cell, jnp.zeros(xs.shape[1:]), xs, **options)


def branches(number, x):
    return lax.switch(number, [jnp.sin, jnp.exp, lambda x: x * x], x)


TRANSFORMATIONS = {
    "random": (draws, np.uint32([1, 2])),
    "while": (newton, np.float32(9)),
    "while under vmap": (jax.vmap(newton), POSITIVE),
    "scan": (gradient(recurrence), normal(3), TABLE),
    "scan in reverse": (gradient(lambda w, x: recurrence(w, x, reverse=True)), normal(3), TABLE),
    "scan of nothing": (recurrence, normal(3), normal(0, 3)),
    "nested scans": (
        gradient(lambda w, x: lax.map(lambda y: recurrence(w, y), x)),
        normal(5),
        CUBE,
    ),
    "checkpoint": (gradient(jax.checkpoint(recurrence)), normal(3), TABLE),
    "switch": (gradient(branches), np.int32(7), normal(3)),
    "switch under vmap": (gradient(jax.vmap(branches)), np.int32([2, 0, 1]), normal(3)),
    "hessian": (jax.hessian(lambda x: jnp.linalg.norm(jnp.sin(x))), normal(3)),
    "third derivative": (jax.grad(jax.grad(jax.grad(jnp.tanh))), np.float32(0.3)),
    "associative_scan": (gradient(lambda x: lax.associative_scan(jnp.multiply, x)), TABLE),
}

FAMILIES = {
    "elements": ELEMENTS,
    "whole numbers": WHOLE_NUMBERS,
    "special functions": SPECIAL_FUNCTIONS,
    "along axes": ALONG_AXES,
    "moves": MOVES,
    "indexing": INDEXING,
    "products": PRODUCTS,
    "matrices": MATRICES,
    "transformations": TRANSFORMATIONS,
}
