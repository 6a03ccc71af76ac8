"""Turn a plan into TensorFlow ops that keep its order. Under `fit` that is done once."""
