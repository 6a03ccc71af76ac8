"""Data as users give it."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests import models
from tests.parts import X, Y, floats, mlp
from tests.rig import assert_close, pair


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[10 * i : 10 * i + 10], Y[10 * i : 10 * i + 10]


FORMS = {
    "tf.data": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)},
    "PyDataset": lambda: {"x": Batches()},
    "generator": lambda: {"x": (Batches()[i] for i in range(3))},
    "float64": lambda: {"x": X.astype("float64"), "y": Y.astype("float64"), "batch_size": 10},
    "pandas": lambda: {"x": pd.DataFrame(X), "y": pd.DataFrame(Y), "validation_split": 0.2},
    "class_weight": lambda: {"x": X, "y": Y, "class_weight": {0: 1.0, 1: 3.0, 2: 0.5}},
}


@pytest.mark.parametrize("form", FORMS)
def test_fit(form):
    results = []
    for model in pair(mlp, 3):
        model.compile("sgd", "mse")
        history = model.fit(**FORMS[form](), shuffle=False, verbose=0).history
        results.append((history, model.get_weights()))
    assert_close(*results)


def test_single_batches_of_any_size():
    plain, parallel = pair(mlp)
    for model in (plain, parallel):
        model.compile("sgd", "mse", metrics=["mae"])
    for rows in (1, 7, 3):
        x, y = X[:rows], Y[:rows]
        assert_close(plain.train_on_batch(x, y), parallel.train_on_batch(x, y))
        assert_close(plain.test_on_batch(x, y), parallel.evaluate_on_batch(x, y))
        assert_close(plain.predict_on_batch(x), parallel.predict_on_batch(x))
    assert_close(plain.evaluate(X, Y, verbose=0), parallel.template.evaluate(X, Y, verbose=0))


def test_generator_of_dicts_keeps_the_templates_names():
    case = models.CASES["dict_io"]
    histories = [
        case.compile(model).fit((case.batch()[:2] for _ in range(2)), verbose=0).history
        for model in pair(case.build)
    ]
    assert_close(*histories)
    assert {"u_loss", "v_loss", "u_mae"} < set(histories[1])


def test_one_row_through_convolutions():
    plain, parallel = pair(models.cnn)
    x = floats(8, 8, 1, rows=1)
    assert_close(np.asarray(plain(x)), parallel.predict(x, verbose=0))
