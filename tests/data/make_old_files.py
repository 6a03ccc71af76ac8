"""Write the files in this folder with Keras 2's own `multi_gpu_model`.

Run it here with Python 3.7, keras==2.2.4, tensorflow==1.15.5, protobuf<3.21 and h5py<3.
"""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.backend.set_session(tf.Session(config=tf.ConfigProto(allow_soft_placement=True)))
np.random.seed(0)
x, y = np.random.normal(size=(8, 5, 4)), np.random.normal(size=(8, 3))

for name, frozen in [("old_parallel", False), ("old_parallel_frozen", True)]:
    inputs = keras.Input((5, 4))
    hidden = layers.Conv1D(4, 2, name=f"conv{'_f' * frozen}", trainable=not frozen)(inputs)
    hidden = layers.BatchNormalization(name=f"norm{'_f' * frozen}")(hidden)
    outputs = layers.Dense(3, name=f"out{'_f' * frozen}")(layers.Flatten()(hidden))
    template = keras.Model(inputs, outputs)
    with mock.patch("keras.utils.multi_gpu_utils._get_available_devices") as found:
        found.return_value = ["/cpu:0", "/gpu:0", "/gpu:1"]
        parallel = keras.utils.multi_gpu_model(template, gpus=2)
    parallel.compile("sgd", "mse")
    parallel.train_on_batch(x, y)
    (parallel.save if frozen else parallel.save_weights)(f"{name}.h5")
    np.savez(f"{name}.npz", x=x, y=parallel.predict(x))
