import keras
import numpy as np
import pytest
import tensorflow as tf

from replicate.cluster import pieces
from tests.rig import DEVICES, HOST


@pytest.mark.parametrize("device", [HOST, DEVICES[1]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (70,), (9, 5), (2, 3, 40)])
def test_pieces_are_small_and_make_up_the_variable(shape, dtype, device, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 64)
    values = np.random.default_rng(0).integers(1, 99, shape)
    with tf.device(device):
        source, target = (
            keras.Variable(tf.cast(own, dtype), dtype=dtype, trainable=False)
            for own in (values, 0 * values)
        )
    before = pieces.digest(target)
    for piece in pieces.of_variable(source):
        value = pieces.read(source, piece)
        assert value.numpy().nbytes <= 64
        pieces.write(target, piece, value)
    np.testing.assert_array_equal(target.numpy(), source.numpy())
    assert pieces.digest(target) == pieces.digest(source)
    assert (pieces.digest(target) == before) == (values.size == 0)
