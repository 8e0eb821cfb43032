"""nanhunt for Keras 3, on any backend."""

from nanhunt.keras.callback import Watch

__all__ = ["Watch"]
