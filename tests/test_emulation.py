"""The emulated GPUs run what the peers in the benchmark need of them."""

import subprocess
import sys

from tests.rig import needs_emulation

GATHER = """
import tensorflow as tf

def step():
    context = tf.distribute.get_replica_context()
    own = context.replica_id_in_sync_group
    rows = tf.IndexedSlices(tf.cast([[own + 5]], "float32"), tf.stack([own]), tf.constant([2, 1]))
    return tf.convert_to_tensor(context.all_reduce("sum", rows))

strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"])
results = tf.function(lambda: strategy.experimental_local_results(strategy.run(step)))()
print([own.numpy().tolist() for own in results])
"""


@needs_emulation
def test_mirrored_replicas_gather_an_embeddings_gradient():
    # It has a process of its own, because a collective that lacks a stand-in never returns.
    done = subprocess.run([sys.executable, "-c", GATHER], capture_output=True, timeout=120)
    assert done.stdout.decode().strip() == str([[[5.0], [6.0]]] * 2), done.stderr
