"""Write and read a model's files: checkpoints, Keras 2's weights, and backups of a `fit`.

Every file is the template's, so plain Keras opens it. None is left half written.
"""
