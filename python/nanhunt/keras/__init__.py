"""nanhunt for Keras 3, on any backend, and for `tf_keras`."""

# Import Keras first. Under `nanhunt record` that import loads `callback.py`, which must not be half
# imported.
import keras  # noqa: F401

from nanhunt.keras.callback import Watch

__all__ = ["Watch"]
