"""The order of copies and kernels, in the plan and in the graph that TensorFlow really runs."""

import collections
import graphlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from benchmarks.machines import Machine
from benchmarks.simulation import step_seconds
from replicate._compat import tf_profiles
from replicate.estimates import paper
from replicate.ir.graph import Site, Subgraph, Update
from replicate.util.devices import short_name
from tests import fakegpu
from tests.parameters.test_weights import WIDTH, OwnStep, X, Y, deep, peak_of, trained
from tests.parts import stack
from tests.rig import DEVICES, assert_close, needs_emulation, needs_gpus, pair, parallelize, slow

pytestmark = needs_gpus
SPREAD = {"weights_device": "spread"}


def own_step():
    return OwnStep([keras.Input((WIDTH,)), *deep().layers])


class Executed:
    """The optimised graph of a step. Its nodes are (device, name)."""

    def __init__(self, step):
        nodes = [node for node in tf_profiles.executed_nodes(step) if node.input or node.attr]
        self.nodes = {(short_name(node.device), node.name): node for node in nodes}
        sends = {self.key(n): n for n in self.nodes if self.nodes[n].op.endswith("Send")}
        receives = (n for n in self.nodes if self.nodes[n].op.endswith("Recv"))
        self.copies = {sends[self.key(n)]: n for n in receives}
        earlier = {
            (device, name): [(device, each.lstrip("^").partition(":")[0]) for each in node.input]
            for (device, name), node in self.nodes.items()
        }
        for send, receive in self.copies.items():
            earlier[receive].append(send)
        self.before = {}
        for n in graphlib.TopologicalSorter(earlier).static_order():
            self.before[n] = set(earlier.get(n, [])).union(
                *map(self.before.get, earlier.get(n, []))
            )

    def key(self, n):
        return self.nodes[n].attr["tensor_name"].s

    def products(self, device):
        """The compiled subgraphs, or the plain MatMuls."""
        own = (n for n in self.nodes if n[0] == device and "replica_" in n[1])
        kinds = ("MatMul", "_FusedMatMul", "PartitionedCall")
        return [n for n in own if self.nodes[n].op in kinds]

    def on_streams(self):
        """Each send and its receive. An int32 on a GPU stays in the host's memory."""
        return {s: r for s, r in self.copies.items() if self.nodes[s].attr["T"].type != tf.int32}

    def is_ours(self, send):
        return self.key(send).startswith(b"replicate")


@pytest.mark.parametrize(
    "build, options, jit_compile",
    [
        (deep, {}, True),
        (deep, SPREAD, False),
        (own_step, SPREAD, True),
        slow(deep, {}, False),
        slow(deep, SPREAD, True),
        slow(deep, {"recompute": True}, True),
        slow(deep, {"micro_batches": 2}, False),
    ],
)
def test_the_optimised_graph_issues_copies_before_the_products_that_hide_them(
    build, options, jit_compile
):
    parallel = parallelize(build, **options)
    parallel.compile("adam", "mse", jit_compile=jit_compile)
    graph = Executed(lambda: parallel.train_on_batch(X, Y))
    copies, hidden = graph.on_streams(), []
    for send, receive in copies.items():
        if graph.is_ours(send) and send[0].startswith("GPU") and receive[0].startswith("GPU"):
            # No product at the sender is left to race with it.
            for product in graph.products(send[0]):
                assert send in graph.before[product] or product in graph.before[send]
            behind = (graph.before[product] for product in graph.products(receive[0]))
            hidden.append(any(send in own and receive not in own for own in behind))
    # Nothing can hide the first section's weights, or its gradients.
    assert len(hidden) > 100 and np.mean(hidden) > 0.7
    # Grappler has made no token into an edge between devices, which would drain a queue.
    awaited = set().union(*(graph.before[n] for d in DEVICES[:4] for n in graph.products(d)))
    empty = (
        s for s in copies if graph.nodes[s[0], graph.nodes[s].input[0].split(":")[0]].op == "Const"
    )
    assert not [send for send in empty if send in awaited and send[0].startswith("GPU")]


@pytest.mark.parametrize("options", [{}, SPREAD, {"stages": 4, "micro_batches": 16}])
def test_the_cost_model_finds_the_copies_hidden_and_the_updates_in_the_plan(options):
    parallel = parallelize(lambda: deep(24), **options)
    parallel.compile("adam", "mse", jit_compile=False)
    batch = (tf.zeros((16, WIDTH)),) * 2
    estimate = paper.estimate(parallel._engine, parallel._steps.workload("train_step", batch))
    program, plan = estimate.program, estimate.plan
    updated = sum(a.work.state_bytes for a in plan.actions if isinstance(a.work, Update))
    assert updated >= 3 * 4 * parallel.count_params()

    def seconds(action):
        return sum(op.type == "MatMul" for op in program.operations(action.work))

    # On each link, the weights take half as long as the forward pass.
    rate = 4 * parallel.count_params() / 12
    machine = Machine("", rate, None, 100 * rate, 10 * rate, 1, launch=0, latency=0)
    ideal = 19 * 18 if "stages" in options else 71
    assert step_seconds(plan, machine, estimate.size, seconds) < 1.06 * ideal


@needs_emulation
@pytest.mark.parametrize("options", [SPREAD, slow({}), slow({"stages": 2, "micro_batches": 3})])
@pytest.mark.parametrize("steps", [slow(1), 2])
def test_results_are_the_same_when_copies_take_time(options, steps):
    def weights(model):
        model.compile(
            keras.optimizers.SGD(0.1), "mse", steps_per_execution=steps, jit_compile=False
        )
        model.fit(X, Y, 2, shuffle=False, verbose=0)  # the last execution has a step too few
        return model.get_weights(), model.predict(X, 2, verbose=0)

    fakegpu.set_speeds(1e-3, link=1e-8, host_memory=1e-9, launch=1e-5, latency=1e-3)
    try:
        assert_close(*map(weights, pair(lambda: deep(4), 2, **options)))
    finally:
        fakegpu.set_speeds()


def test_a_function_that_is_called_twice_at_once_keeps_each_calls_copies_apart():
    def both(model):
        inner = tf.function(lambda x: model(x))
        return tf.function(lambda: (inner(X), inner(Y)))()

    plain, parallel = pair(lambda: deep(4), 2)
    graph = Executed(lambda: assert_close(both(plain), both(parallel)))
    assert graph.copies and not any(map(graph.is_ours, graph.copies))


@needs_emulation
def test_the_order_runs_nothing_that_is_not_read():
    class Unread(OwnStep):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data[:2], self(data[0], training=True))
            last = self.trainable_weights[-2:]
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights)[-2:], last)
            return {"loss": loss}

    parallel = parallelize(lambda: Unread([keras.Input((WIDTH,)), *deep().layers]), 2)
    trained(parallel, "sgd", 1, jit_compile=False)
    kernels = fakegpu.watch(lambda: parallel.train_on_batch(X, Y))[1]
    assert kernels[DEVICES[1], "matmuls"] == 8 + 1


# Counts and memory


def convolutions(norms):
    x = inputs = keras.Input((16, 16, 16))
    for i in range(6):
        y = layers.Conv2D(16, 3, padding="same")(x)
        x = layers.ReLU()(x + (layers.BatchNormalization()(y) if i < norms else y))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))


@needs_emulation
@pytest.mark.parametrize("options", [slow({}), SPREAD])
def test_by_slice_copies_do_not_grow_with_the_batch_norm_layers(options):
    def sends(norms):
        body = (layers.BatchNormalization() for _ in range(norms))
        model = stack((8,), layers.Dense(128), *body)
        parallel = parallelize(model, 2, sync_batch_norm=False, **options)
        parallel.compile("sgd", "mse", jit_compile=False)
        step = Executed(lambda: parallel.train_on_batch(X[:, :8], Y))
        return len(step.on_streams())

    assert sends(10) <= sends(4)


def test_a_forward_subgraph_writes_out_only_what_is_costly_to_repeat():
    parallel = parallelize(lambda: convolutions(6), 2, sync_batch_norm=False)
    parallel.compile("sgd", "mse", jit_compile=True)
    batch = np.zeros((64, 16, 16, 16), "f"), np.zeros((64, 1), "f")
    estimate = paper.estimate(parallel._engine, parallel._steps.workload("train_step", batch))
    program, plan = estimate.program, estimate.plan
    subgraphs = [s for s in plan.steps if isinstance(s, Subgraph) and s.group.site is Site.SLICES]
    forward = [subgraph for subgraph in subgraphs if not subgraph.group.backward_of]
    # Each convolution's result, and the input of each section after the first.
    first = (a for a in plan.unfused() if a.work in forward and a.part == 0)
    written = sum(estimate.size(slot) for action in first for slot in action.writes)
    assert written <= 1.01 * (6 + len(forward) - 1) * 32 * 16**3 * 4
    graph = program.trace.graph
    exported = (graph.get_tensor_by_name(v.name) for subgraph in forward for v in subgraph.outputs)
    assert tf.int32 not in {tensor.dtype for tensor in exported}
    for subgraph in forward:
        kinds = collections.Counter(op.type for op in program.operations(subgraph))
        assert kinds["Conv2D"] == kinds["Rsqrt"], "a convolution was parted from its batch norm"


@needs_emulation
@pytest.mark.slow
def test_a_replica_needs_no_more_memory_than_one_gpu_with_xla():
    def peak(model, rows):
        model.compile("sgd", "mse", jit_compile=True)
        batch = np.ones((rows, 16, 16, 16), "f"), np.ones((rows, 1), "f")
        return peak_of(lambda: model.train_on_batch(*batch))[0]

    with tf.device(DEVICES[1]):
        one = peak(convolutions(6), 32)
    assert 0 < peak(parallelize(lambda: convolutions(6), 2), 64) < 1.1 * one
