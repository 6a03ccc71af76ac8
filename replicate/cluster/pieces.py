"""Read variables a piece at a time, so that to compare or send them takes little memory."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.parameters import owners

_PIECE = 2**20  # bytes

Piece = tuple[int | slice, ...]  # an index. An empty one is the whole variable.


def of_variable(variable: keras.Variable) -> Iterator[Piece]:
    shape, room = tuple(variable.shape), _PIECE // tf.as_dtype(variable.dtype).size
    if math.prod(shape) <= room:
        yield ()
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= room)
    step = room // math.prod(shape[axis + 1 :])
    for leading, start in itertools.product(np.ndindex(shape[:axis]), range(0, shape[axis], step)):
        yield *leading, slice(start, start + step)


def read(variable: keras.Variable, piece: Piece) -> tf.Tensor:
    with tf.device(owners.of(variable)):
        # An ordinary read copies a table whose rows were looked up or assigned.
        whole = keras_variables.storage(variable).read_value_no_copy()
        return whole[piece] if piece else whole


def write(variable: keras.Variable, piece: Piece, value: tf.Tensor) -> None:
    stored = keras_variables.storage(variable)
    with tf.device(owners.of(variable)):
        if piece:
            stored.read_value_no_copy()  # Or the slice below would begin with a copy of all.
            stored[piece].assign(value)
        else:
            stored.assign(value)


def digest(variable: keras.Variable) -> int:
    def mark(piece: Piece) -> bytes:
        value = read(variable, piece)
        with tf.device("CPU:0"):
            return tf.fingerprint(tf.reshape(tf.identity(value), [1, -1])).numpy().tobytes()

    return _combined(map(mark, of_variable(variable)))


def digest_of_all(variables: Iterable[keras.Variable]) -> int:
    return _combined(digest(variable).to_bytes(8, "big") for variable in variables)


def _combined(marks: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(marks), digest_size=7).digest(), "big")
