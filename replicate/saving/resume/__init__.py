"""Stop a `fit` that has a `BackupAndRestore` at any step, and go on from the next one.

The arguments of `fit` come in at `fitting.resumable`. Backups go out: Keras's own files, with the
run's progress stored beside the weights.
"""
