"""Watch one step of `fit` on null CUDA."""

import inspect

import keras
import numpy as np
import tensorflow as tf

import replicate
from tests import nullcuda


def compiled(build, policy="float32", xla="auto", optimizer="adam", scales=True, **options):
    """A parallel model, or with no options a plain one."""
    keras.config.set_dtype_policy(policy)
    model = replicate.to_multi_gpu(build, **options) if options else build()
    if "loss" in inspect.signature(getattr(model, "template", model).compile).parameters:
        model.compile(optimizer, "mse", jit_compile=xla, auto_scale_loss=scales)
    else:
        model.compile()
    return model


def ones(model, rows=8):
    def like(tensors):
        own = [
            np.ones((rows, *t.shape[1:]), t.dtype.replace("bfloat16", "float32")) for t in tensors
        ]
        return tuple(own) if own[1:] else own[0]

    return like(model.inputs), like(model.outputs)


def late_step(model, batch=None):
    """The calls of the fourth step."""
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensors(ones(model) if batch is None else batch).repeat()
    marks = keras.callbacks.Callback()
    marks.on_train_batch_begin = lambda batch, logs=None: nullcuda.mark(batch)
    calls = nullcuda.watch(
        lambda: model.fit(data, steps_per_epoch=5, shuffle=False, verbose=0, callbacks=[marks])
    )
    start, stop = [i for i, call in enumerate(calls) if call.kind == "mark"][3:]
    return calls[start:stop]


def of_kind(calls, *kinds):
    return [call for call in calls if call.kind in kinds]


def round_trips(calls):
    """The values that an op needs on the host, and that a GPU has to send back."""
    return [call.op.partition("#")[0] for call in of_kind(calls, "d2h") if "_HostRecv" in call.op]


def pageable(calls):
    return [call.op for call in calls if call.name == nullcuda.PAGEABLE]


def assert_is_quick(calls, plain_calls):
    """`plain_calls` gives plain Keras's step. It is asked only where ours needs an excuse."""
    assert of_kind(calls, "kernel") and not of_kind(calls, "error")
    # TensorFlow loads a kernel at its first use, which in a branch may come at any step.
    loads = [call.op for call in of_kind(calls, "module") if "case/branch" not in call.op]
    assert not loads, "It was compiled again."
    waits = [
        call.op for call in of_kind(calls, "sync") if call.op and "edge_name=copy" not in call.op
    ]
    if stalls := waits + round_trips(calls):  # XLA waits for a value where TensorFlow sends it.
        plain, gpus = plain_calls(), len({call.device for call in of_kind(calls, "kernel")})
        usual = [call.op for call in of_kind(plain, "sync") if call.op] + round_trips(plain)
        # What reads only weights runs on each GPU, and once more if it advances some state.
        most = (gpus + any("whole_batch" in op for op in stalls)) * len(usual)
        print(*sorted(stalls), "\nIn plain Keras:", *sorted(usual), sep="\n")
        assert len(stalls) <= most
