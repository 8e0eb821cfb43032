"""The lowering rules of TensorFlow's ops."""

from nanhunt.lowering.rules import collect_rules
from nanhunt.tensorflow.lowering import (
    activations,
    arithmetic,
    ctc,
    fourier,
    images,
    indexing,
    linalg,
    losses,
    normalization,
    optimizers,
    pooling,
    products,
    reductions,
    segments,
    shapes,
    sorting,
    special,
)

RULES = collect_rules(
    *(activations, arithmetic, ctc, fourier, images, indexing, linalg),
    *(losses, normalization, optimizers, pooling, products, reductions, segments),
    *(shapes, sorting, special),
)
