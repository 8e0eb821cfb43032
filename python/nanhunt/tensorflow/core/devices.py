"""Where a tensor lies, and what its device does differently from the CPU."""

import functools

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.internals import Tensor

# So much of one kind may stay on an accelerator, since a copy waits for the device.
SPARE_BYTES = 16 << 20


@functools.cache
def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def type_of(tensor: Tensor) -> str:
    """`CPU`, `GPU` and so on."""
    return tensor.device.split(":")[-2] if has_accelerator() and tensor.device else "CPU"


def on_host(tensor: Tensor) -> Tensor:
    """A tensor that holds none of an accelerator's memory.

    One of the CPU is made anew too, since it keeps a copy on each device whose ops have read it.
    """
    if not has_accelerator():
        return tensor
    with internals.eagerly(), tf.device("CPU"):
        return internals.run_op("Identity", [tensor], ("T", internals.type_number(tensor)), 1)[0]


@functools.cache
def _has_tensor_cores_for_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)


def may_use_tf32() -> bool:
    """On a GPU, for products and convolutions, with or without XLA."""
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return is_enabled and _has_tensor_cores_for_tf32()
