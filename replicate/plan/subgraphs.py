"""Cut a graph into subgraphs, and the transfers between them."""

import collections
import graphlib
from collections.abc import Collection, Mapping, Sequence

from replicate.ir.graph import Group, Node, Site, Step, Subgraph, Transfer, Value, Way

Place = tuple[Site, int, int, str]  # the first fields of a group
Where = tuple[Site, str] | None  # a site and an owner, or None for a move
Depth = tuple[int, int]  # rounds of work on the slices that follow, then changes of site in this


def assign_groups(
    nodes: Sequence[Node], places: Mapping[Node, Place], light: Collection[Node] = ()
) -> None:
    """Give each placed node a group. `nodes` are in order, and no stage or section goes back.

    Each goes as late as it can. So the count of a mask, say, is a small round of its own, and
    leaves the rest of the model in one subgraph. Where a round would begin with a group that has
    only `light` nodes, they join the next section's.
    """
    # For each value, the earliest of its readers at each site.
    readers: dict[Value, dict[Where, Depth]] = collections.defaultdict(dict)
    groups: dict[tuple[Depth, Place], Group] = {}
    for node in reversed(nodes):
        found: dict[Where, Depth] = {}
        for value in node.outputs:
            _keep_earliest(found, readers.pop(value, {}))
        if node.move or node in places:
            site = None if node.move else (places[node][0], places[node][3])
            depth = max((_before(site, *reader) for reader in found.items()), default=(0, 0))
            found = {site: depth}
            if node in places:
                node.group = groups.setdefault((depth, places[node]), Group(*places[node]))
        for value in node.inputs:
            _keep_earliest(readers[value], found)
    rounds = collections.defaultdict(list)
    for (depth, _), group in groups.items():
        if group.site is Site.SLICES:
            rounds[depth, group.stage].append(group)
    heavy, joined = {node.group for node in places if node not in light}, {}
    for own in rounds.values():
        first, *later = sorted(own, key=lambda group: group.section)
        if later and first not in heavy:
            joined[first] = later[0]
    for node in places:
        node.group = joined.get(node.group, node.group) if node.group else None


def first_sections(nodes: Sequence[Node]) -> dict[str, int]:
    """Return the first section in which the devices read each value, by its name."""
    found: dict[str, int] = {}
    for node in reversed(nodes):
        if node.group:
            sections = [node.group.section] if node.group.site is not Site.HOST else []
        else:
            sections = [found[v.name] for v in node.outputs if v.name in found and not node.move]
        if sections:
            for value in node.inputs:
                found[value.name] = min(*sections, found.get(value.name, sections[0]))
    return found


def _keep_earliest(into: dict[Where, Depth], more: dict[Where, Depth]) -> None:
    for site, depth in more.items():
        into[site] = max(depth, into.get(site, depth))


def _before(where: Where, reader: Where, depth: Depth) -> Depth:
    rounds, changes = depth
    if where and where[0] is Site.SLICES:
        return rounds, 0
    if reader and reader[0] is Site.SLICES:
        return rounds + 1, 0
    return rounds, changes + (where != reader)


def make_steps(
    nodes: Sequence[Node],
    wanted: Collection[Value],
    effects: Collection[Node] = (),
    *,
    recompute: bool = False,
    repeated: Collection[str] = (),
    fuse: bool = False,
) -> list[Step]:
    """Return the steps that give `wanted` and run `effects`, each after those that it reads from.

    With `recompute` a backward subgraph repeats its forward one, and keeps nothing of it. Without,
    it repeats the nodes named in `repeated`. With `fuse` the two become one, where no other step
    lies between them.
    """
    again = {node for node in nodes if node.repeatable and (recompute or node.name in repeated)}
    steps = _in_order(nodes, _subgraphs(nodes, wanted, effects, again, None), recompute)
    fused = _fusable(steps) if fuse else None
    if not fused:
        return steps
    return _in_order(nodes, _subgraphs(nodes, wanted, effects, again, fused), recompute)


def _subgraphs(
    nodes: Sequence[Node],
    wanted: Collection[Value],
    effects: Collection[Node],
    again: Collection[Node],
    fused: Group | None,
) -> list[Subgraph]:
    # None reads for a transfer, or for the caller.
    readers: dict[Value, dict[Group | None, None]] = collections.defaultdict(dict)
    for value in wanted:
        readers[value][None] = None
    subgraphs: dict[Group, Subgraph] = {}
    for node in reversed(nodes):
        if node.move:
            readers[node.inputs[0]][None] = None
            continue
        own = fused.backward_of if fused and node.group is fused else node.group
        repeats = node in again and own is not None and own.site is Site.SLICES
        makers = dict.fromkeys([own] if node in effects else [])
        exported = []
        for value in node.outputs:
            for reader in readers[value]:
                local = (
                    not own or reader is own or (repeats and reader and reader.backward_of is own)
                )
                makers[reader if local else own] = None
                if not local and value not in exported:
                    exported.append(value)
        for group in makers:
            assert group, f"'{node.name}' is needed outside any group, and has none of its own"
            if group not in subgraphs:
                subgraphs[group] = Subgraph(
                    group, [], [], [], bool(fused and group is fused.backward_of)
                )
            subgraphs[group].nodes.append(node)
            subgraphs[group].outputs += exported if group is own else []
            for value in node.inputs:
                readers[value][group] = None
    for subgraph in subgraphs.values():
        subgraph.nodes.reverse()
        made = {value for node in subgraph.nodes for value in node.outputs}
        read = (value for node in subgraph.nodes for value in node.inputs)
        subgraph.inputs = [value for value in dict.fromkeys(read) if value not in made]
    return list(subgraphs.values())[::-1]


def _in_order(nodes: Sequence[Node], subgraphs: list[Subgraph], recompute: bool) -> list[Step]:
    """Sort the steps.

    Each move goes just before its first reader, so that it waits for nothing else. A weight's
    gradient goes just after its section's last, so that it travels while others are made. With
    `recompute` memory is short, and it goes just after its maker.
    """
    moves = {node.outputs[0]: node for node in nodes if node.move}
    makers = {value: subgraph for subgraph in subgraphs for value in subgraph.outputs}
    makers |= {v: makers[node.inputs[0]] for v, node in moves.items() if node.inputs[0] in makers}
    earlier = {
        subgraph: [makers[v] for v in subgraph.inputs if v in makers] for subgraph in subgraphs
    }
    in_order = list(graphlib.TopologicalSorter(earlier).static_order())
    gradients = {value: makers[value] for value in moves if value.parameter and value in makers}
    making = set(gradients.values())
    last = {subgraph.group.share: subgraph for subgraph in in_order if subgraph in making}
    summed = collections.defaultdict(list)
    for value, maker in gradients.items():
        summed[maker if recompute else last[maker.group.share]].append(value)
    steps: list[Step] = []
    for subgraph in in_order:
        steps += _transfers([moves.pop(v) for v in subgraph.inputs if v in moves], subgraph.group)
        steps.append(subgraph)
        steps += _transfers([moves.pop(v) for v in summed.get(subgraph, []) if v in moves], None)
    return steps + _transfers(list(moves.values()), None)


def _transfers(nodes: list[Node], reader: Group | None) -> list[Step]:
    by_way: dict[Way, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        assert node.move
        by_way[node.move.way].append(node)
    return [Transfer(way, own, reader) for way, own in by_way.items()]


def _fusable(steps: list[Step]) -> Group | None:
    """Return the largest backward group whose seeds do not wait for its forward group's results."""
    behind: dict[Value, frozenset[Group]] = {}  # the groups that lead to a value
    makers: dict[Value, Step] = {}
    found = []
    for step in steps:
        direct = {makers[v]: behind[v] for v in step.inputs if v in makers}
        groups = frozenset().union(*direct.values())
        if isinstance(step, Subgraph):
            forward = step.group.backward_of
            others = (by for maker, by in direct.items() if not _is_of(maker, forward))
            if forward and forward.site is Site.SLICES and not any(forward in by for by in others):
                found.append(step)
            groups |= {step.group}
        behind.update(dict.fromkeys(step.outputs, groups))
        makers.update(dict.fromkeys(step.outputs, step))
    return max(found, key=lambda subgraph: len(subgraph.nodes)).group if found else None


def _is_of(step: Step, group: Group | None) -> bool:
    return isinstance(step, Subgraph) and step.group is group


def computable(steps: Sequence[Step], known: Collection[str]) -> tuple[list[Step], list[Step]]:
    """Return the forward steps that can run from what is `known`, and then the others."""
    have, now, later = set(known), list[Step](), list[Step]()
    for step in steps:
        if isinstance(step, Transfer):
            ready = [node for node in step.nodes if node.inputs[0].name in have]
            step = Transfer(step.way, ready, step.reader)
        elif step.group.backward_of or any(value.name not in have for value in step.inputs):
            later.append(step)
            continue
        if step.nodes:
            now.append(step)
            have.update(value.name for value in step.outputs)
    return now, later
