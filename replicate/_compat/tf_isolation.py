"""Call a function that is not inlined, so that an error inside it reaches the user.

A `PartitionedCall` that fails cancels its caller before it reports. The caller keeps only its first
error, which is then "RecvAsync is cancelled". A `RemoteCall` cancels nothing but its own function.
It places no ops, so it is given a function that holds just the `PartitionedCall`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

_ON_HOST = {dtype.as_datatype_enum for dtype in (tf.int32, tf.resource, tf.string)}


def isolated(function: AtomicFunction) -> Callable[[], AtomicFunction]:
    """Return what gives a stand-in for the function, which TensorFlow will inline."""

    @functools.cache
    def stand_in(config: bytes) -> AtomicFunction:
        serial = stand_in.cache_info().currsize
        kind = "StatefulPartitionedCall" if function.call_options.is_stateful else "PartitionedCall"
        definition, call = _calling(function, kind, f"placing_{serial}")
        call.attr["config_proto"].s = config
        placing = _added(definition, function, function)

        definition, call = _calling(placing, "RemoteCall", f"alone_{serial}")
        for side, name in ("Tin", "_input_hostmem"), ("Tout", "_output_hostmem"):
            types = enumerate(call.attr[side].list.type, start=side == "Tin")
            call.attr[name].list.i.extend([i for i, dtype in types if dtype in _ON_HOST])
        # A plain constant of text would be placed on the CPU, and be sent at each call.
        target = definition.node_def.add(name="target", op="HostConst")
        target.attr["_grappler_do_not_remove"].b = True  # Or it would become a plain one.
        target.attr["dtype"].type = tf.string.as_datatype_enum
        target.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(""))  # the caller's own device
        call.input.insert(0, f"{target.name}:output:0")
        definition.signature.is_stateful = True
        return _added(definition, function, placing)

    return lambda: stand_in(context.context().function_call_options.config_proto_serialized)


def _calling(function: AtomicFunction, kind: str, suffix: str) -> tuple[Any, Any]:
    """Return the definition of a function that only calls this one, and the node that does so."""
    inner = function.cached_definition
    definition = type(inner)()
    signature = definition.signature
    signature.name, signature.is_stateful = f"{inner.signature.name}_{suffix}", kind[0] == "S"
    call = definition.node_def.add(name="call", op=kind)
    call.attr["f"].func.name = inner.signature.name
    call.attr["Tin"].list.type.extend([given.type for given in inner.signature.input_arg])
    call.attr["Tout"].list.type.extend([made.type for made in inner.signature.output_arg])
    for i, dtype in enumerate(call.attr["Tin"].list.type):
        call.input.append(signature.input_arg.add(name=f"input_{i}", type=dtype).name)
    for i, dtype in enumerate(call.attr["Tout"].list.type):
        output = signature.output_arg.add(name=f"output_{i}", type=dtype)
        definition.ret[output.name] = f"call:output:{i}"
    signature.control_output.append(call.name)
    definition.control_ret[call.name] = call.name
    return definition, call


def _added(definition: Any, like: AtomicFunction, callee: AtomicFunction) -> AtomicFunction:
    context.context().add_function_def(definition)
    name, options = definition.signature.name, like.call_options
    return AtomicFunction(
        name, context.context(), like.function_type, [callee], options, like.graph
    )
