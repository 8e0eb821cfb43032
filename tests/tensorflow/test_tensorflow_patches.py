"""The patches, as TensorFlow spells them."""

import pytest

from small_programs import (
    LARGE,
    NEGATIVE,
    TENSORFLOW,
    ZERO_ROW,
    Patched,
    assert_patch_is_the_replayed_cure,
    program,
)

CASES = {
    "where": Patched(NEGATIVE, "return tf.where(h > 0, h**0.3, 0.0)", "tf.where(h > 0, h, 1.0)"),
    "second_branch": Patched(
        LARGE, "return tf.where(h > 20, h, tf.exp(h))", "tf.exp(tf.where(h > 20, 1.0, h))"
    ),
    "log_of_softmax": Patched(
        LARGE, "return -tf.math.log(tf.nn.softmax(h))", "tf.nn.log_softmax(h"
    ),
    "complement": Patched(LARGE, "return -tf.math.log(1 - tf.sigmoid(h))", "log_sigmoid(-h)"),
    "softplus_by_hand": Patched(LARGE, "return tf.math.log(1 + tf.exp(h))", "softplus(h)"),
    "mask": Patched(
        ZERO_ROW, 'return h * tf.nn.softmax(tf.where(h > 0, h, float("-inf")))', "-1e9"
    ),
    "count": Patched(
        ZERO_ROW,
        """
        count = tf.reduce_sum(tf.cast(h > 0, tf.float32), 1)
        return tf.reduce_sum(h, 1) / count
        """,
        "tf.maximum(count, 1.0)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_patch_cures(name, tmp_path):
    rows, body, written = CASES[name]
    assert_patch_is_the_replayed_cure(program(TENSORFLOW, rows, body), written, tmp_path)
