"""The state of stateful RNNs."""

from keras import layers

from tests.parts import SEQUENCES, stack
from tests.rig import assert_close, pair


def test_rnn_state_is_the_templates_and_resets():
    plain, parallel = pair(
        lambda: stack((5, 4), layers.Bidirectional(layers.GRU(4, stateful=True)), batch_size=10)
    )
    x = SEQUENCES[:10]
    first, second = plain(x), plain(x)
    assert_close(first, parallel.predict_on_batch(x))
    assert_close(second, parallel.template(x))
    parallel.reset_states()
    assert_close(first, parallel.predict_on_batch(x))
