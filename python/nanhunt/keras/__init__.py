"""nanhunt for Keras 3, on any backend, and for `tf_keras`."""

# First, since under `nanhunt record` the end of this import needs the callback's module.
import keras  # noqa: F401

from nanhunt.keras.callback import Watch

__all__ = ["Watch"]
