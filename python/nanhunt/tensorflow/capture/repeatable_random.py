"""The option that makes TensorFlow's stateful random ops repeatable."""

from functools import partial
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.internals import Original, Tensor

_generator: Any = None
_seed: int | None = None
_is_on = _is_installed = False


def repeatable_random(seed: int | None = None) -> None:
    """Makes `tf.random.*` and `tf.nn.dropout` draw from a generator whose state is a variable.

    A step can then be run again with the same draws. This changes the random stream, and seeds
    given to single ops no longer count. It applies to functions that are traced from now on, but
    not to those of tf.data. Without `seed`, it takes the one from `tf.random.set_seed`, if any.
    """
    global _generator, _seed, _is_on, _is_installed
    _generator, _seed, _is_on = None, seed, True
    if not _is_installed and internals.names.has(internals.DRAWS):
        _is_installed = True
        for point, draw in _DRAWS.items():
            internals.install_hook(point, partial(_from_generator, draw))


def _from_generator(draw: Original, original: Original, *args: Any, **kwargs: Any) -> Tensor:
    global _generator
    # Only draws in a tf.function are replaced. Eager draws are saved instead, a pipeline's threads
    # would race for the generator, and a session would have to initialise it.
    is_traced = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
    if not (_is_on and is_traced) or internals.is_tracing_dataset():
        return original(*args, **kwargs)
    if _generator is None:
        with tf.init_scope(), tf.name_scope("repeatable_random"):
            seed = internals.global_seed() if _seed is None else _seed
            generators = tf.random.Generator
            _generator = (
                generators.from_non_deterministic_state()
                if seed is None
                else generators.from_seed(seed)
            )
    named = {key: value for key, value in kwargs.items() if key not in ("seed", "seed2")}
    return draw(_generator.make_seeds(1)[:, 0], *args, **named)


def _uniform(seed: Tensor, shape: Any, dtype: Any, name: str | None = None) -> Tensor:
    return tf.random.stateless_uniform(shape, seed, dtype=dtype, name=name)


def _uniform_int(
    seed: Tensor, shape: Any, minval: Any, maxval: Any, name: str | None = None
) -> Tensor:
    return tf.random.stateless_uniform(shape, seed, minval, maxval, minval.dtype, name)


def _normal(seed: Tensor, shape: Any, dtype: Any, name: str | None = None) -> Tensor:
    return tf.random.stateless_normal(shape, seed, dtype=dtype, name=name)


def _truncated_normal(seed: Tensor, shape: Any, dtype: Any, name: str | None = None) -> Tensor:
    return tf.random.stateless_truncated_normal(shape, seed, dtype=dtype, name=name)


def _multinomial(
    seed: Tensor, logits: Any, num_samples: Any, output_dtype: Any = None, name: str | None = None
) -> Tensor:
    return tf.random.stateless_categorical(
        logits, num_samples, seed, output_dtype or tf.int64, name
    )


def _shuffle(seed: Tensor, value: Any, name: str | None = None) -> Tensor:
    return tf.random.experimental.stateless_shuffle(value, seed, name=name)


_DRAWS: dict[str, Original] = {
    "random_uniform": _uniform,
    "random_uniform_int": _uniform_int,
    "random_standard_normal": _normal,
    "truncated_normal": _truncated_normal,
    "multinomial": _multinomial,
    "random_shuffle": _shuffle,
}
