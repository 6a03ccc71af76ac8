"""Define the error for want of memory."""

import tensorflow as tf


class OutOfMemory(tf.errors.ResourceExhaustedError):
    """A device has too little memory. Its message says what is needed, and what would fit."""

    original: tf.errors.OpError | None = None  # Keras drops `__cause__` as it shortens a traceback.
