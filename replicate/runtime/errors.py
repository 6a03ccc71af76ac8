"""Define the error for want of memory."""

import tensorflow as tf


class OutOfMemory(tf.errors.ResourceExhaustedError):
    """A device has too little memory. Its message says what is needed, and what would fit."""

    original: tf.errors.OpError | None = None  # Keras drops `__cause__` as it shortens a traceback.


def is_for_want_of_memory(error: tf.errors.OpError) -> bool:
    """A copy to a GPU that is full fails with an internal error, and not with the usual one."""
    is_usual = isinstance(error, tf.errors.ResourceExhaustedError)
    return is_usual or "Dst tensor is not initialized" in error.message
