"""Run a call on the devices: trace, shard, lower, plan, and emit the plan as ops.

A function that calls a layer, and one batch, come in at `calls.prepare`. The call's outputs, its
gradients or a finished update come out. Under `fit` the ops are emitted once, into the graph of
Keras's step function.
"""
