"""Predict on, stream from and train over Dask collections.

Dask arrays or data frames come in. Lazy predictions, a `tf.data` dataset or a trained model come
out. This package needs the `dask` extra.
"""

try:
    from replicate.dask.predicting import predict
    from replicate.dask.streaming import dataset
    from replicate.dask.training import fit
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "`replicate.dask` needs keras-replicate's `dask` extra: install it with [dask].",
        name=error.name,
    ) from error

__all__ = ["dataset", "fit", "predict"]
