"""Where a tensor lies, and what its device does differently from the CPU."""

import functools

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.internals import Tensor

# Each kind of saved tensor may use this much of an accelerator before it is copied to the host.
# Copies are avoided below that, since they wait for the device.
SPARE_BYTES = 16 << 20


@functools.cache
def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def type_of(tensor: Tensor) -> str:
    """`CPU`, `GPU` and so on."""
    return tensor.device.split(":")[-2] if has_accelerator() and tensor.device else "CPU"


def on_host(tensor: Tensor) -> Tensor:
    """A copy that holds no accelerator memory.

    A CPU tensor is copied too, since it keeps a mirror on each device whose ops have read it.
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
    """Whether a GPU computes float32 products and convolutions in TF32, with or without XLA."""
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return is_enabled and _has_tensor_cores_for_tf32()
