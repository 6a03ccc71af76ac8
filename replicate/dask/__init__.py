"""Predict on, stream from and train over Dask collections. Needs the `dask` extra."""

from replicate.dask.predicting import predict
from replicate.dask.streaming import dataset
from replicate.dask.training import fit

__all__ = ["dataset", "fit", "predict"]
