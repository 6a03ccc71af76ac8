"""Read from a function's bytecode what it names, and what it may write to."""

import collections
import dataclasses
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

UNNAMED = ""  # stands for a container that is reached by an expression, or by a local name

MUTATING_METHODS = frozenset(
    """
    __delitem__ __iadd__ __setitem__ add append appendleft at clear discard extend extendleft fill
    insert itemset move_to_end partition pop popitem popleft put remove resize reverse rotate
    setdefault setitem sort subtract update
    """.split()
)
_CONSTRUCTORS = "__init__", "__post_init__"
_FILLERS = frozenset("CACHE EXTENDED_ARG KW_NAMES NOP NOT_TAKEN RESUME".split())
_LOADS = frozenset("LOAD_DEREF LOAD_FAST LOAD_GLOBAL LOAD_NAME".split())
_BUILDERS = ("BUILD_", "DICT_UPDATE", "LIST_EXTEND", "SET_UPDATE")
_COMPUTERS = ("BINARY_", "CALL", "INPLACE_", "LOAD_CONST", "LOAD_SMALL_INT", "UNARY_")
# These have a container on the stack, with so many items above it.
_ITEM_WRITES = {"DELETE_SUBSCR": 1, "STORE_SLICE": 2, "STORE_SUBSCR": 1}


@dataclasses.dataclass
class CodeSummary:
    """This covers a function, and the functions and comprehensions inside it."""

    names: set[str] = dataclasses.field(default_factory=set)  # Text counts, for `getattr`'s sake.
    # Each global or closure variable that it loads, followed by the attributes that it takes
    paths: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)  # attributes and outer variables
    mutated: set[str] = dataclasses.field(default_factory=set)  # containers, unless it made them
    augments_alias: bool = False  # It has `+=` on a local that may name a list or an array.
    augments_argument: bool = False
    unwraps_variable: bool = False  # It takes an attribute of some `.value`.


class _Instruction(NamedTuple):
    name: str
    argument: Any
    effect: int = 0  # on the depth of the stack


@functools.lru_cache(4096)
def summary_of(code: types.CodeType) -> CodeSummary:
    found, codes = CodeSummary(), list(_with_inner(code))
    bodies = {each: list(_instructions(each)) for each in codes}
    arguments = {name for each in codes for name in _arguments(each)}
    sources = collections.defaultdict(set)  # the instructions that give each local its values
    for body in bodies.values():
        for before, now in itertools.pairwise(body):
            if now.name in ("STORE_DEREF", "STORE_FAST"):
                sources[now.argument].add(before.name)

    def is_always(local: str, kinds: tuple[str, ...]) -> bool:
        return all(source.startswith(kinds) for source in sources[local])

    made_here = {name for name in sources if is_always(name, _BUILDERS)} - arguments
    made_here |= {inspect.getargs(code).varkw or "", "self"}
    for each, body in bodies.items():
        found.names.update(each.co_names, (c for c in each.co_consts if isinstance(c, str)))
        if any(isinstance(constant, tuple) and "out" in constant for constant in each.co_consts):
            found.mutated.add(UNNAMED)  # as in `np.add(a, b, out=a)`
        _note_writes(found, body, code, made_here)
        for before, now in itertools.pairwise(body):
            if before.name.startswith("INPLACE_") and now.name in ("STORE_DEREF", "STORE_FAST"):
                found.augments_alias |= not is_always(now.argument, _BUILDERS + _COMPUTERS)
                found.augments_argument |= now.argument in arguments and each.co_name != "call"
    if code.co_name in _CONSTRUCTORS:
        found.names.discard("__setattr__")  # By this a frozen dataclass fills itself.
    return found


def _note_writes(
    found: CodeSummary, body: list[_Instruction], outermost: types.CodeType, made_here: set[str]
) -> None:
    receivers: dict[int, str | None] = {}  # by the position of the write. None is a new container.
    for start, load in enumerate(body):
        if load.name not in _LOADS:
            continue
        is_local = load.name == "LOAD_FAST" or (
            load.name == "LOAD_DEREF" and load.argument not in outermost.co_freevars
        )
        path, end = [load.argument], start + 1
        name = (None if load.argument in made_here else UNNAMED) if is_local else load.argument
        while body[end].name == "LOAD_ATTR":
            receivers[end], name = name, body[end].argument
            path.append(name)
            end += 1
        found.paths.update([] if is_local else [tuple(path)])
        found.unwraps_variable |= "value" in path[1:-1]
        position, above = _consumer(body, end)
        if _ITEM_WRITES.get(body[position].name) == above:
            receivers[position] = name
    for position, (kind, argument, _) in enumerate(body):
        if kind in _ITEM_WRITES or (kind == "LOAD_ATTR" and argument in MUTATING_METHODS):
            receiver = receivers.get(position, UNNAMED)
            found.mutated.update([] if receiver is None else [receiver])
        elif kind in ("DELETE_ATTR", "STORE_ATTR"):
            is_new = outermost.co_name in _CONSTRUCTORS
            is_new &= body[position - 1].argument in outermost.co_varnames[:1]
            found.assigned.update([] if is_new or argument.startswith("_keras_") else [argument])
        elif kind in ("DELETE_GLOBAL", "STORE_GLOBAL") or (
            kind in ("DELETE_DEREF", "STORE_DEREF") and argument in outermost.co_freevars
        ):
            found.assigned.add(argument)
        elif kind == "IMPORT_NAME":
            found.imports.add(argument)


def _consumer(body: Sequence[_Instruction], start: int) -> tuple[int, int]:
    """Find what takes the value on top of the stack, and count the items above it by then."""
    above = 0
    for position in range(start, len(body)):
        if above + body[position].effect <= 0:
            return position, above
        above += body[position].effect
    return len(body) - 1, -1


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _arguments(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _instructions(code: types.CodeType) -> Iterator[_Instruction]:
    """Yield the instructions, in terms that are the same for every version of Python."""
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        if name.count("_FAST") == 2:  # two in one, such as `STORE_FAST_LOAD_FAST`
            for verb, argument in zip(name.split("_")[::2], each.argval, strict=True):
                yield _Instruction(f"{verb}_FAST", argument, 1 if verb == "LOAD" else -1)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and each.argrepr == "[]"):
            yield _Instruction("LOAD_ITEM", None, effect)
        elif name == "BINARY_OP" and each.argrepr.endswith("="):
            yield _Instruction("INPLACE_OP", None, effect)
        elif name not in _FILLERS:
            yield _Instruction("LOAD_ATTR" if name == "LOAD_METHOD" else name, each.argval, effect)
