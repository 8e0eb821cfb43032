"""The private names of Keras that its callback uses. TensorFlow's recorder lists its own."""

import keras

from nanhunt.private import Limitation, PrivateNames

names = PrivateNames("keras", "Keras", keras.__version__)

BATCH_LISTS = Limitation("a model with several `steps_per_execution` is not watched on JAX")

# From 3.16 on, JAX's trainer gives the batches of one execution as one stack, or in this type.
BatchList = None
if names.release >= (3, 16):
    BatchList = names.find(
        "keras.src.trainers.data_adapters.data_adapter_utils:PartialBatchList", BATCH_LISTS
    )


class WithoutBatchHooks:
    """The private attributes that `tf_keras` expects of a callback, and Keras 3 lacks."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
