"""Meet Keras on its own terms: its loops, its step functions, and its calls of layers.

Each call of the template that they make goes to `driver`, as a function to run on the devices.
"""
