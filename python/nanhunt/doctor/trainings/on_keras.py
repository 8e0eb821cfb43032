import sys
from typing import Any

import keras
import numpy as np
from keras import ops

import nanhunt

print(keras.__version__)


def loss_of(offset: Any, predicted: Any) -> Any:
    drive = offset + predicted
    return ops.where(drive > 0, drive**0.5, 0.0)


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "tanh")])
model.compile(keras.optimizers.SGD(0.01), loss_of)
offsets = np.full((6 * 8, 1), 2.0, np.float32)
offsets[3 * 8 + 2] = -3.0
callbacks = [nanhunt.keras.Watch(path=sys.argv[1])] if sys.argv[1:] else []
model.fit(np.ones((6 * 8, 4), np.float32), offsets, 8, 1, 0, callbacks, shuffle=False)
