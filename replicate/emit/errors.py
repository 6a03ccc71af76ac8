"""Define the error for want of memory."""

import re

import tensorflow as tf

# The class of an error does not tell: a full disk has the usual one, and a full GPU often another.
_ALLOCATION = re.compile(
    r"\bOOM\b|out.of.memory|(failed|unable) to allocate|Dst tensor is not initialized", re.I
)
# cuDNN and XLA's autotuner say these when there is no room for a kernel's workspace.
_WORKSPACE = re.compile(
    r"Failed to call (Do|Then)Rnn(Forward|Backward)|No algorithm worked|Autotuning failed"
    r"|_STATUS_ALLOC_FAILED|(allocate|allocating)[^\n]*(scratch|workspace)",
    re.I,
)
_CONVOLUTION = re.compile(r"Conv[23]D|[Cc]udnn|\bconvolution\b")


class OutOfMemory(tf.errors.ResourceExhaustedError):
    """A device has too little memory. Its message says what is needed, and what would fit."""

    original: tf.errors.OpError | None = None  # Keras drops `__cause__` as it shortens a traceback.


def is_for_want_of_memory(error: tf.errors.OpError) -> bool:
    return bool(_ALLOCATION.search(error.message) or _WORKSPACE.search(error.message))


def is_for_a_workspace(error: tf.errors.OpError) -> bool:
    """Tell whether a convolution or one of cuDNN's RNNs was what ran out of memory."""
    return bool(_WORKSPACE.search(error.message) or _CONVOLUTION.search(error.message))


def words_of_cudnn(error: tf.errors.OpError) -> str | None:
    """Return the words of an error that mostly means a full GPU, but does not say so."""
    found = None if _ALLOCATION.search(error.message) else _WORKSPACE.search(error.message)
    return found.group() if found else None
