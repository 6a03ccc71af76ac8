"""Seeded property tests of plans, for any graph and layout. A few lines of Python run them."""

import collections
import dataclasses
import functools
import itertools
import os
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import machines, simulation
from replicate.ir.actions import Exchange, Primitive, Repack, Slot
from replicate.ir.graph import Group, Move, Node, Site, Subgraph, Update, Value, Way
from replicate.ir.layout import Layout, Policy
from replicate.ir.parameters import ParameterInfo
from replicate.plan import cost
from replicate.plan.fusion import fused
from replicate.plan.order import ordered
from replicate.plan.scheduler import schedule
from replicate.plan.subgraphs import assign_groups, make_steps

HOST = "CPU:0"
EXAMPLES = int(os.environ.get("EXAMPLES", 150))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=EXAMPLES)
layouts = st.builds(
    lambda replicas, stages, micro: Layout(
        HOST, tuple(tuple(f"GPU:{r}.{s}" for s in range(stages)) for r in range(replicas)), micro
    ),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 9),
)


class Graph:
    """A forward pass that ends in a sum, and a backward pass that mirrors it."""

    def __init__(self, seed, stages, coupled):
        choose, self.nodes, self.places = random.Random(seed), [], {}
        self.x, self.seed, self.weights, section = Value("x"), Value("seed"), [], 0
        rows, wholes = [self.move(Way.SPLIT, self.x)], []
        for stage in range(stages):
            for _ in range(choose.randint(1, 4)):
                name, shape = f"w{len(self.weights)}", (choose.randint(1, 300),)
                parameter = ParameterInfo(name, shape, "float32", "float32")
                self.weights.append(Value(name, parameter=parameter))
                wholes.append(self.weights[-1])
                section += choose.random() < 0.5
                kind = choose.choice(["rows", "free", *(["sum", "gather"] if coupled else [])])
                inputs = [rows[-1], choose.choice(rows), choose.choice(wholes), wholes[-1]]
                rows.append(self.add(inputs, (Site.SLICES, stage, section)))
                if kind == "free":
                    wholes.append(self.add([choose.choice(wholes)]))
                elif kind == "sum":
                    wholes.append(self.move(Way.SUM, rows[-1]))
                elif kind == "gather":
                    place = choose.choice([(Site.HOST, 0), (Site.DEVICE, stage, section)])
                    whole = self.add([self.move(Way.GATHER, rows[-1])], place)
                    rows.append(self.move(Way.SPLIT, whole))
        self.term = self.add([rows[-1]], (Site.SLICES, stages - 1, section))
        self.loss = self.add([self.move(Way.SUM, self.term)], (Site.HOST, 0))
        self.keep_only_what_leads_to([self.loss])
        assign_groups(self.nodes, self.places)
        self.wanted = [self.loss, *self.go_back()]
        self.keep_only_what_leads_to(self.wanted)

    def add(self, inputs, place=None, group=None, move=None):
        site = group.site if group else place and place[0]
        sliced = move.way.scatters if move else site is Site.SLICES
        name = f"n{len(self.places)}.{id(inputs)}.{len(self.nodes)}"
        self.nodes.append(Node(name, inputs, [Value(name, sliced)], group, move))
        if place:
            site, stage, section = (*place, 0)[:3]
            self.places[self.nodes[-1]] = site, stage, section, ""
        return self.nodes[-1].outputs[0]

    def move(self, way, value):
        return self.add([value], move=Move(way))

    def keep_only_what_leads_to(self, wanted):
        needed, kept = set(wanted), []
        for node in reversed(self.nodes):
            if node.outputs[0] in needed:
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def go_back(self):
        terms = collections.defaultdict(list, {self.loss: [self.seed]})
        for step in reversed(make_steps(self.nodes, [self.loss])):
            if not isinstance(step, Subgraph):
                for node in step.nodes:
                    opposite = node.move.opposite()
                    for term in terms[node.outputs[0]]:
                        held = (
                            self.add([term], group=Group(Site.HOST))
                            if opposite and not term.sliced
                            else term
                        )
                        terms[node.inputs[0]].append(
                            self.move(opposite.way, held) if opposite else term
                        )
                continue
            group = dataclasses.replace(step.group, backward_of=step.group)
            seeds = [term for value in step.outputs for term in terms[value]]
            saved = [n.outputs[0] for n in step.nodes if n.outputs[0] is not self.loss]
            for value in step.inputs:
                term = self.add(seeds + saved, group=group)
                merges = group.site is Site.SLICES and not value.sliced
                terms[value].append(self.move(Way.SUM, term) if merges else term)
                term.parameter = terms[value][-1].parameter = value.parameter
        return [term for weight in self.weights for term in terms[weight]]

    def plan(self, layout, recompute, packs=True, spread=False, clustered=False, updates=False):
        steps = make_steps(self.nodes, self.wanted, recompute=recompute, fuse=True)
        owners = itertools.cycle(layout.devices if spread else [HOST])
        self.owners = {weight.name: next(owners) for weight in self.weights}
        given = {"x": HOST, "seed": HOST, **self.owners}
        self.given = [Slot(name, None, device) for name, device in given.items()]
        policy, terms = Policy(packs, recompute, clustered), self.wanted[1:] if updates else []
        parts = [
            Update(self.owners[v.parameter.weight], [v], [], 12 * v.parameter.elements)
            for v in terms
        ]
        self.results = self.wanted[: 1 if updates else None]
        plan = schedule(steps, layout, self.given, self.results, policy, HOST, parts)
        # Any estimate of the subgraphs' times must give a sound order, however wrong it is.
        choose = random.Random(0)
        guess = functools.cache(lambda subgraph: 10 ** choose.uniform(-3, 0))
        return ordered(fused(plan, lambda work: updates), guess, policy)


def any_plan(test):
    @seeded
    @given(st.integers(0, 10**6), layouts, st.tuples(*[st.booleans()] * 5))
    def checked(seed, layout, settings):
        graph = Graph(seed, len(layout.replicas[0]), coupled=True)
        test(graph, graph.plan(layout, *settings))

    checked.__name__ = test.__name__
    return checked


@any_plan
def test_each_value_is_made_once_and_on_its_device_before_it_is_read(graph, plan):
    made, done = set(graph.given), set()
    for action in plan.actions:
        assert made.issuperset(action.reads) and made.isdisjoint(action.writes)
        crossing = [slot for slot in action.reads if slot.device != action.device]
        assert crossing == (action.reads if action.work is Primitive.COPY else [])
        assert done.issuperset(action.after)
        made.update(action.writes)
        done.add(action)
        if isinstance(action.work, Subgraph):
            inside = set(action.work.inputs)
            for node in action.work.nodes:
                assert inside.issuperset(node.inputs)
                inside.update(node.outputs)
            assert inside.issuperset(action.work.outputs)
    owners = [
        graph.owners[value.parameter.weight] if value.parameter else HOST for value in graph.results
    ]
    assert made.issuperset(plan.results) and [slot.device for slot in plan.results] == owners


@any_plan
def test_each_slice_counts_once_and_each_element_reaches_its_own_place(graph, plan):
    # A slot holds, for each element, the list of what was added up there.
    held = {slot: [[]] for slot in graph.given}
    values = {slot.name: slot for slot in graph.given}
    for weight in graph.weights:
        held[values[weight.name]] = [[(weight.name, i)] for i in range(weight.parameter.elements)]
    for action in plan.unfused():
        work, read = action.work, [held[slot] for slot in action.reads]
        if isinstance(work, Update):
            written = []
        elif work is Primitive.COPY or isinstance(work, Exchange):
            written = read
        elif work is Primitive.ADD:
            written = list(map(added, zip(read[::2], read[1::2], strict=True)))
        elif isinstance(work, Repack):
            flat = iter(added(read) if work.adds else itertools.chain(*read))
            written = [list(itertools.islice(flat, length)) for (length,) in work.shapes]
            assert next(flat, None) is None
        elif isinstance(work, Subgraph) or work.way.scatters:
            for value, own in zip(work.inputs, read, strict=True):
                if value in graph.weights:
                    assert own == held[values[value.name]]
                elif value.sliced:
                    assert {part for terms in own for *_, part in terms} == {action.part}
            outputs = {value.name: value for value in work.outputs}
            written = [terms_of(outputs[slot.name], [slot.part]) for slot in action.writes]
        else:
            each, written = len(read) // len(action.writes), [[[]]] * len(action.writes)
            for i, value in enumerate(work.inputs):
                total = [sorted(terms) for terms in added(read[i * each : (i + 1) * each])]
                assert total == terms_of(value, plan.layout.slices)
        held.update(zip(action.writes, written, strict=True))


def terms_of(value, parts):
    elements = range(value.parameter.elements if value.parameter else 1)
    return [[(value.name, i, part) for part in parts if part is not None] for i in elements]


def added(slots):
    return [list(itertools.chain(*terms)) for terms in zip(*slots, strict=True)]


@seeded
@given(st.integers(0, 10**6), layouts)
def test_a_weight_leaves_the_host_once_for_a_stage_and_its_gradient_enters_once(seed, layout):
    graph = Graph(seed, len(layout.replicas[0]), coupled=False)
    plan = graph.plan(layout, recompute=False)
    links = cost.bytes_on_links(plan, lambda slot: 0)
    subgraphs = [step for step in plan.steps if isinstance(step, Subgraph)]
    read = {(v, p.group.stage) for p in subgraphs for v in p.inputs if v in graph.weights}
    sent = [
        4 * sum(v.parameter.elements for v in values if v.parameter)
        for values in ([v for v, _ in read], graph.wanted)
    ]
    assert [sum(n for link, n in links.items() if link[end] == HOST) for end in (0, 1)] == sent


@any_plan
def test_the_estimate_lies_between_the_busiest_port_and_all_of_them_in_turn(graph, plan):
    spans = simulation.timeline(
        plan, machines.PCIE._replace(launch=0, latency=0), lambda slot: 100, lambda action: 1e-6
    )
    subgraphs = [action for action in plan.actions if isinstance(action.work, Subgraph)]
    busiest = max(collections.Counter(action.device for action in subgraphs).values()) * 1e-6
    step = max(span.stop for span in spans)
    assert busiest - 1e-12 <= step <= sum(span.stop - span.start for span in spans) + 1e-12


@seeded
@given(st.integers(0, 10**6), layouts, st.booleans(), st.booleans())
def test_a_subgraph_is_queued_after_every_copy_that_is_listed_before_it(
    seed, layout, again, spread
):
    plan = Graph(seed, len(layout.replicas[0]), coupled=True).plan(layout, again, spread=spread)
    waits, copies, makers = {}, collections.defaultdict(set), {}
    for action in plan.actions:
        earlier = {*action.after, *(makers[slot] for slot in action.reads if slot in makers)}
        waits[action] = earlier.union(*map(waits.get, earlier))
        makers.update(dict.fromkeys(action.writes, action))
        if action.work is Primitive.COPY:
            for end in action.ends:
                copies[end].add(action)
        elif isinstance(action.work, Subgraph) and action.work.group.site is not Site.HOST:
            assert waits[action] >= copies[action.device]


@any_plan
def test_devices_that_each_keep_to_their_own_list_all_finish(graph, plan):
    lists = [plan.on(device) for device in (HOST, *plan.layout.devices)]
    made, done, choose = set(graph.given), set(), random.Random(0)
    while any(lists):
        ready = [
            own for own in lists if own and done >= set(own[0].after) and made >= set(own[0].reads)
        ]
        assert ready, "deadlock"
        action = choose.choice(ready).pop(0)
        made.update(action.writes)
        done.add(action)


@seeded
@given(st.integers(0, 10**6), layouts, st.integers(1, 3), st.booleans(), st.booleans())
def test_processes_with_other_devices_meet_in_one_order(seed, layout, replicas, packs, spread):
    def meetings(layout, *carriage):
        works = (a.work for a in graph.plan(layout, False, *carriage, clustered=True).actions)
        return [[n.name for n in w.transfer.nodes] for w in works if isinstance(w, Exchange)]

    graph = Graph(seed, len(layout.replicas[0]), coupled=True)
    others = tuple(tuple(f"{s}-{r}" for s in layout.replicas[0]) for r in range(replicas))
    assert meetings(layout) == meetings(Layout(HOST, others, layout.micro_batches), packs, spread)
    merged = [node.name for node in graph.nodes if node.move and not node.move.way.scatters]
    assert sorted(itertools.chain(*meetings(layout))) == sorted(merged)


def test_gradients_cross_the_network_while_earlier_sections_go_back():
    graph, layout = Graph(6, 4, coupled=False), Layout(HOST, (tuple(f"GPU:{i}" for i in range(4)),))
    machine = machines.PCIE._replace(network=machines.Network(4, 1e9, 0.1))
    plan = graph.plan(layout, False, clustered=True)
    spans = simulation.timeline(plan, machine, lambda slot: 100, lambda action: 1)
    computed = max(span.stop for span in spans if span.port in layout.devices)
    sent = [span.stop <= computed for span in spans if span.port == "network"]
    assert sent.count(True) > 4 and sent.count(False) == 1


@seeded
@given(st.integers(0, 10**6), layouts, st.booleans())
def test_with_no_barrier_a_stage_holds_one_micro_batch_for_each_stage_from_it_on(
    seed, layout, again
):
    stages = layout.replicas[-1]
    plan = Graph(seed, len(stages), coupled=False).plan(layout, again)
    held = [cost.micro_batches_held(plan, device) for device in stages]
    assert held == [min(len(stages) - s, layout.micro_batches) for s in range(len(stages))]
