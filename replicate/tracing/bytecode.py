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
_CALLS_BACK = "numpy_function", "py_function"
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
    found, bodies = CodeSummary(), _bodies(code)
    arguments = {name for each in bodies for name in _arguments(each)}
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
        named = (step.argument for step in body if not step.name.endswith(("_DEREF", "_FAST")))
        found.names.update(name for name in named if isinstance(name, str))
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


def _bodies(code: types.CodeType) -> dict[types.CodeType, list[_Instruction]]:
    """Return the instructions of the code and of the functions in it, less those of callbacks."""
    body = list(_instructions(code))
    handed_over = _remove_callbacks(body)
    inner = [_bodies(step.argument) for step in body if isinstance(step.argument, types.CodeType)]
    steps = (step for own in [{code: body}, *inner] for each in own.values() for step in each)
    handed_over -= {step.argument for step in steps if step.name in _LOADS}
    kept = (own for own in inner if next(iter(own)).co_name not in handed_over)
    return {code: body} | {each: steps for own in kept for each, steps in own.items()}


def _remove_callbacks(body: list[_Instruction]) -> set[str]:
    """Take out each function that is given to `tf.py_function`, and return the local ones' names.

    A trace does not run such a function.
    """
    names = set()
    for position in reversed(range(len(body))):
        if body[position].name in {*_LOADS, "LOAD_ATTR"} and body[position].argument in _CALLS_BACK:
            start = position + 1 + (body[position + 1].name == "PUSH_NULL")
            end = _end_of_function(body, start)
            if end and _consumer(body, end)[0] == _consumer(body, start)[0]:
                is_local = end == start + 1 and body[start].name == "LOAD_FAST"
                names |= {body[start].argument} if is_local else set()
                body[start:end] = [_Instruction("CALLBACK", None, 1)]
    return names


def _end_of_function(body: Sequence[_Instruction], start: int) -> int | None:
    """Return where a lambda, or a name with its attributes, ends, if one begins at `start`."""
    end = start
    while body[end].name == "LOAD_CLOSURE":
        end += 1
    end += end > start and body[end].name == "BUILD_TUPLE"
    if isinstance(body[end].argument, types.CodeType):
        return next(i + 1 for i in range(end, len(body)) if body[i].name == "MAKE_FUNCTION")
    if body[start].name not in _LOADS:
        return None
    return next(i for i in range(start + 1, len(body)) if body[i].name != "LOAD_ATTR")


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
