"""Schedule a step: say what each device does, and in what order.

Subgraphs, transfers and a layout of devices come in. A `Plan` comes out, with every copy, packing
kernel and update as an action. `scheduler.schedule` lists the actions, and `order.ordered` sorts
them. Nothing here imports TensorFlow or Keras.
"""
