"""`tf.compat.v1.Session`: each run is shown to the recorder and to `watch` as a function's call."""
