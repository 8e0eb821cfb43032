"""Cases for the lowerings that TensorFlow's usual API does not reach. They take no gradient."""

import tensorflow as tf

from tensorflow_op_cases import IMAGE, VOLUME, M, V, applied, assigned, complex_of, data, sparse

raw = tf.raw_ops

_POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}


def _batch_norm(forward, backward):
    def function(x, scale, offset):
        scale, offset = tf.cast(scale, "float32"), tf.cast(offset, "float32")
        y, *_, first, second = forward(x=x, scale=scale, offset=offset, mean=[], variance=[])
        saved = {"reserve_space_1": first, "reserve_space_2": second}
        return y, *backward(y_backprop=x * x, x=x, scale=scale, **saved)[:3]

    return function, IMAGE, (4,), (4,)


def _max_pool(x):
    y = raw.MaxPoolV2(input=x, **_POOL)
    return y, raw.MaxPoolGradV2(orig_input=x, orig_output=y, grad=tf.ones_like(y), **_POOL)


def _read_rows(x):
    variable = tf.Variable(x)
    return variable.sparse_read(data([3, 0])), variable.gather_nd(data([[1, 2], [0, 5]]))


def _scatter_into_variable(x, rows, items):
    places = data([[3, 1], [0, 2]])
    changes = [
        lambda v: v.assign_add(x),
        lambda v: v.scatter_min(tf.IndexedSlices(rows, data([3, 1]))),
        lambda v: v.scatter_nd_update(places, items),
        lambda v: v.scatter_nd_sub(places, items),
        lambda v: v.scatter_nd_max(places, items),
        lambda v: v.scatter_nd_min(places, items),
    ]
    return [assigned(x, change) for change in changes]


def _diagonals(x):
    zero = tf.zeros([], x.dtype)
    return (
        raw.MatrixDiagV2(diagonal=x, k=1, num_rows=-1, num_cols=-1, padding_value=zero),
        raw.MatrixDiagPartV2(input=x, k=-1, padding_value=zero),
        raw.MatrixSetDiagV2(input=x, diagonal=x[:, 5], k=0),
    )


@tf.function(jit_compile=True, autograph=False)
def _segments(x):
    """On the CPU only XLA has these."""
    ops = raw.SegmentSumV2, raw.SegmentProdV2, raw.SegmentMaxV2, raw.SegmentMinV2
    return [op(data=x, segment_ids=data([0, 0, 2, 3]), num_segments=5) for op in ops]


def _sparse_segments(x):
    choice = {"indices": data([3, 0, 3, 1]), "segment_ids": data([0, 0, 0, 3])}
    results = []
    for name in ("Sum", "Mean", "SqrtN"):
        reduce = getattr(raw, f"SparseSegment{name}WithNumSegments")
        gradient = getattr(raw, f"SparseSegment{name}GradV2")
        results += [reduce(data=x, **choice, num_segments=5)]
        results += gradient(grad=x, **choice, dense_output_dim0=4)
    return results


def _bits():
    x, y = data([7, -7, 12, 0]), data([1, 2, 3, 4])
    ops = raw.BitwiseAnd, raw.BitwiseOr, raw.LeftShift, raw.RightShift, raw.Div, raw.Mod
    return [raw.Invert(x=x), *(op(x=x, y=y) for op in ops)]


def _integer_tables():
    x = data([2, 0, 3, 1])
    counts = raw.Bincount(arr=x // 2, size=3, weights=data([]))
    return [raw.InvertPermutation(x=x), counts, *raw.Unique(x=x // 2)]


def _asserted(x):
    raw.Assert(condition=tf.reduce_all(tf.math.is_finite(x)), data=[x])
    return x + 1


def _slice_update(x, rows):
    bounds = {"begin": data([0]), "end": data([4]), "strides": data([2])}
    return raw.TensorStridedSliceUpdate(input=x, **bounds, value=rows)


def _fft3d(x):
    spectrum = tf.signal.fft3d(complex_of(x))
    return spectrum, tf.signal.ifft3d(spectrum), tf.signal.irfft3d(tf.signal.rfft3d(x))


# How many variables each update takes, and its other inputs, with None for the gradient.
_UPDATES = {
    "Adadelta": (3, 0.1, 0.9, 1e-3, None),
    "Adagrad": (2, 0.1, None),
    "CenteredRMSProp": (4, 0.1, 0.1, 0.5, 1.0, None),
    "Ftrl": (3, None, 0.1, 0.01, 0.02, -0.5),
    "FtrlV2": (3, None, 0.1, 0.01, 0.02, 0.03, -0.5),
}
_UPDATES_OF_ROWS = _UPDATES | {
    "AdagradV2": (2, 0.1, 1e-3, None),
    "KerasMomentum": (2, 0.1, None, 0.9),
    "Momentum": (2, 0.1, None, 0.9),
    "RMSProp": (3, 0.1, 0.9, 0.5, 1e-3, None),
}


def _applied_to_rows(name, slots, *inputs):
    after = inputs.index(None) + 1
    return applied(f"ResourceSparseApply{name}", slots, *inputs[:after], [3, 0], *inputs[after:])


RAW = {
    **{f"apply_{x}": (applied(f"ResourceApply{x}", *_UPDATES[x]), M, M) for x in _UPDATES},
    **{
        f"apply_{name}_to_rows": (_applied_to_rows(name, *inputs), M, (2, 6))
        for name, inputs in _UPDATES_OF_ROWS.items()
    },
    "apply_AdaMax": (applied("ResourceApplyAdaMax", 3, 0.81, 0.1, 0.9, 0.99, 1e-3, None), M, M),
    "numeric_summary": (
        lambda x: raw.DebugNumericSummaryV2(input=x, tensor_debug_mode=8, output_dtype=tf.float32),
        V,
    ),
    "old_arithmetic": (
        lambda x, y: [raw.Add(x=x, y=y), raw.Div(x=x, y=y), raw.Inv(x=x), raw.InvGrad(y=x, dy=y)],
        V,
        V,
    ),
    "approximate_equal": (lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=0.5), V, V),
    "next_after": (lambda x, y: tf.math.nextafter(x, y) - x, V, V),
    "clip": (lambda x, y: raw.ClipByValue(t=x, clip_value_min=y, clip_value_max=y + 1), V, V),
    "elu_gradients": (
        lambda x, y: [op(gradients=x, outputs=y) for op in (raw.EluGrad, raw.SeluGrad)],
        V,
        V,
    ),
    "old_bias_add": (lambda x, y: raw.BiasAddV1(value=x, bias=y), M, (6,)),
    "old_batch_matmul": (lambda x: raw.BatchMatMul(x=x, y=x, adj_y=True), (2, 3, 4)),
    "typed_batch_matmul": (lambda x: raw.BatchMatMulV3(x=x, y=x, Tout=x.dtype), (2, 3, 3)),
    "sparse_matmul": (lambda x, y: raw.SparseMatMul(a=x, b=y, transpose_b=True), M, M),
    "sparse_add": (lambda x, y: tf.sparse.add(sparse(x), y), (4,), (3, 4)),
    "old_batch_norm": _batch_norm(raw.FusedBatchNorm, raw.FusedBatchNormGrad),
    "second_batch_norm": _batch_norm(raw.FusedBatchNormV2, raw.FusedBatchNormGradV2),
    "second_max_pool": (_max_pool, IMAGE),
    "volume_patches": (
        lambda x: tf.extract_volume_patches(x, [1, 2, 2, 1, 1], [1, 1, 2, 1, 1], "SAME"),
        VOLUME,
    ),
    "second_check_numerics": (lambda x: raw.CheckNumericsV2(tensor=x, message="x"), V),
    "assert": (_asserted, V),
    "empty": (lambda x: x + raw.Empty(shape=data(V), dtype=x.dtype, init=True), V),
    "adjoint": (lambda x: tf.transpose(complex_of(x), conjugate=True), M),
    "old_gather": (lambda x: raw.Gather(params=x, indices=data([3, 0])), M),
    "stitch": (lambda x: tf.dynamic_stitch([data([3, 0]), data([1, 2])], [x[:2], x[2:]]), M),
    "slice_update": (_slice_update, M, (2, 6)),
    "read_rows": (_read_rows, M),
    "scatter_into_variable": (_scatter_into_variable, M, (2, 6), (2,)),
    "second_diagonals": (_diagonals, M),
    "second_segments": (_segments, M),
    "counted_sparse_segments": (_sparse_segments, M),
    "bits": (_bits,),
    "integer_tables": (_integer_tables,),
    "fft3d": (_fft3d, (2, 3, 4)),
    "special_series": (
        lambda x: [
            tf.math.bessel_i0e(x),
            tf.math.bessel_i1e(x),
            tf.math.zeta(x * x + 1.5, tf.abs(x) + 0.5),
            tf.math.polygamma(tf.ones_like(x), tf.abs(x) + 0.5),
        ],
        V,
    ),
}
