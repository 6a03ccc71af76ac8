"""Find out, without running it, whether users' code has side effects. Nothing is ever undone.

Code that has none may be traced as often as we like. Any other runs just as often as in Keras.
It is found by following attributes, closures and globals, by the names that the code mentions.
"""

import builtins
import collections
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_training
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_in, optimizers_of
from replicate.tracing import bytecode
from replicate.tracing.leftovers import Leftovers
from replicate.util.changes import without_overrides

# Keras reads or calls these, so the user's code need not mention them.
_ENTRIES = frozenset(
    """
    __call__ activation activity_regularizer arguments call compute_loss compute_mask fn function
    quantized_call recurrent_activation regularizer update_state
    """.split()
)
# These packages' functions only compute, but for those that are named below.
_LIBRARIES = frozenset(
    """
    einops keras keras_hub ml_dtypes numpy opt_einsum replicate scipy tensorflow
    tensorflow_probability tensorflow_text
    _abc _collections _functools _operator abc builtins cmath collections contextlib copy
    dataclasses decimal enum fractions functools inspect itertools math numbers operator re
    statistics string textwrap types typing warnings
    """.split()
)
_WRITING_FUNCTIONS = frozenset(
    """
    breakpoint copyto delattr eval exec fill_diagonal init_scope input open place print put putmask
    save savetxt savez set_random_seed set_seed setattr
    """.split()
)
_WRITING_NAMES = frozenset({"__delattr__", "__setattr__", "tofile"})
# These trace code in a graph of their own, or need a variable itself, and not its value.
_NESTING_FUNCTIONS = frozenset(
    """
    ForwardAccumulator GradientTape Variable associative_scan case cond custom_gradient foldl foldr
    fori_loop function gradients map map_fn recompute_grad remat scan switch switch_case
    vectorized_map while_loop
    """.split()
)
_NESTING_NAMES = frozenset({"add_weight", "gradient_override_map", "handle"})
# By these, code can tell an eager call from a trace without failing.
_EAGER_TESTS = "EagerTensor", "executing_eagerly", "inside_function", "is_symbolic_tensor"
_PROBES = frozenset({"AttributeError", "getattr", "hasattr"})  # with which it may try `.numpy()`

_VALUES = (str, bytes, int, float, complex, type(None), np.generic, range, tf.Tensor)
_CONTAINERS = (dict, list, set, collections.deque, bytearray, np.ndarray)
_STREAMS = (Iterator, random.Random, np.random.RandomState, np.random.Generator)
_CACHES = (type(functools.cache(len)), functools.cached_property)
_WRAPPED = {  # the attributes by which each leads to code and to state
    functools.partial: ("func", "args"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
}
_MOST_FUNCTIONS = 2000


class UserCode:
    """What a call may do in Python, as far as its code tells."""

    def __init__(
        self, model: keras.Layer | None, *more: object, entries: Iterable[str] = ()
    ) -> None:
        """It follows the model's own code and `more`, from a call and from the `entries`."""
        self.effect: str | None = None  # the first side effect that it may have
        self.asks_if_eager: str | None = None  # the first way in which it may
        self.may_need_retracing = False  # One trace may show that it has to be traced otherwise.
        self.reaches_weights = False
        self.assigned: set[str] = set()  # the names of attributes, globals and closure variables
        self.mutated: set[str] = set()  # the names of containers
        self.leftovers = Leftovers()
        self._names = {*_ENTRIES, keras_training.METRIC_FUNCTION, *entries}
        self._unnamed: dict[object, list[object]] = collections.defaultdict(list)
        self._seen: dict[int, object] = {}
        self._functions: list[bytecode.CodeSummary] = []
        self._containers: set[object] = set()  # the names under which they were reached
        self._others: set[object] = set()  # the names of things that are no containers
        self._has_data = False  # It reaches a container of anything but layers.
        operations = keras_graphs.operations_in(model) if model is not None else []
        self._pending = [*filter(layer_traits.runs_own_code, operations), *more]
        while self._pending:
            thing = without_overrides(self._pending.pop())
            if not isinstance(thing, _VALUES) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(thing)
        self._judge_mutations()
        self.may_need_retracing |= bool(self.effect) and any(map(_nests_its_weights, operations))

    def _note(self, effect: str) -> None:
        self.effect = self.effect or effect

    def _visit(self, thing: Any) -> None:
        wrapped = next((own for kind, own in _WRAPPED.items() if isinstance(thing, kind)), None)
        if wrapped:
            self._pending += [getattr(thing, name) for name in wrapped]
            self._pending += thing.keywords.values() if isinstance(thing, functools.partial) else []
        elif isinstance(thing, keras.Variable | tf.Variable):
            self.reaches_weights |= thing.trainable
            self.may_need_retracing |= not isinstance(thing, keras.Variable)
        elif isinstance(thing, tuple | frozenset):
            self._pending += thing
        elif isinstance(thing, types.ModuleType):
            self._visit_module(thing)
        elif isinstance(thing, types.FunctionType) and _is_users(thing.__globals__.get("__name__")):
            self._visit_function(thing)
        elif isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
            self._visit_builtin(thing)
        elif isinstance(thing, _STREAMS + _CACHES):
            self._note(f"uses a {type(thing).__name__}")
        elif isinstance(thing, type) and _is_users(thing.__module__):
            self._pending.append(thing.__init__)  # type: ignore[misc]
            self._visit_class(thing)
        elif isinstance(thing, types.FunctionType | type):
            self._visit_library_code(thing, thing.__module__)
        else:
            self._visit_object(thing)

    def _visit_builtin(self, function: Any) -> None:
        owner = function.__self__
        if owner is None or isinstance(owner, types.ModuleType):
            self._visit_library_code(function, getattr(function, "__module__", None) or "builtins")
        else:  # such as `log.append`
            self._pending.append(owner)
            if isinstance(owner, _CONTAINERS) and function.__name__ in bytecode.MUTATING_METHODS:
                self._note(f"changes a {type(owner).__name__}")

    def _visit_library_code(self, code: Any, module: str) -> None:
        package = (module or "").partition(".")[0]
        inner = getattr(code, "__dict__", {}).get("__wrapped__")
        if _is_users(getattr(inner, "__module__", "builtins")):  # as under `tf.custom_gradient`
            self._pending.append(inner)
            self.may_need_retracing |= package != "contextlib"
        elif package not in _LIBRARIES or code.__name__ in _WRITING_FUNCTIONS:
            self._note(f"calls `{code.__name__}`")
        name = code.__name__.removesuffix("_v2").removesuffix("_for_tf")  # as TensorFlow exports it
        self.may_need_retracing |= package != "builtins" and name in _NESTING_FUNCTIONS
        self._has_data |= code in (vars, globals)

    def _visit_object(self, thing: Any) -> None:
        kind, attributes = type(thing), getattr(thing, "__dict__", None)
        if isinstance(thing, _CONTAINERS):
            self._visit_container(thing)
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            self.may_need_retracing = True
            self._pending.append(thing.python_function)
        elif _is_users(kind.__module__):
            self._visit_class(kind)
            slots = (name for each in kind.__mro__ for name in vars(each).get("__slots__", ()))
            self._hold(thing, {**(attributes or {}), **{n: getattr(thing, n, None) for n in slots}})
        elif kind.__module__.partition(".")[0] not in _LIBRARIES:
            self._note(f"uses a {kind.__name__}")
        elif attributes and (callable(thing) or isinstance(thing, types.SimpleNamespace)):
            self._hold(thing, attributes)
            if "__wrapped__" in attributes and hasattr(thing, "__name__"):
                self._visit_library_code(thing, kind.__module__)
        if isinstance(thing, keras.Layer):
            self._visit_layer(thing)

    def _visit_layer(self, layer: keras.Layer) -> None:
        self.reaches_weights |= bool(layer.trainable_weights)
        self._pending += layer_traits.own_methods(layer)
        if not layer.built:  # The layers that it will make have code too.
            build = type(layer).build
            self._pending += _layer_classes_named_by(build)

    def _visit_container(self, container: Any) -> None:
        if isinstance(container, np.ndarray | bytearray):
            self._has_data = True
            return
        items = list(container.values() if isinstance(container, dict) else container)
        self._has_data |= not items or not all(isinstance(x, keras.Operation) for x in items)
        self._pending += items
        self.leftovers.watch(container)

    def _visit_class(self, kind: type) -> None:
        """Follow the methods that an instance's users name, and those that Python calls."""
        for each in kind.__mro__:
            if _is_users(each.__module__):
                self._hold(each, vars(each))
                special = (name for name in vars(each) if name.startswith("__"))
                self._pending += [
                    vars(each)[name]
                    for name in set(special) - layer_traits.OUTSIDE_CALLS
                    if isinstance(vars(each)[name], types.FunctionType)
                ]
            elif each.__module__.partition(".")[0] not in _LIBRARIES:
                self._note(f"uses a {each.__name__}")

    def _visit_module(self, module: types.ModuleType) -> None:
        if _is_users(module.__name__):
            self._hold(module, vars(module))
        elif module is np:
            self._reach("random", np.random)
        elif module is np.random or module.__name__.partition(".")[0] not in _LIBRARIES:
            self._note(f"uses `{module.__name__}`")

    def _visit_function(self, function: types.FunctionType) -> None:
        if len(self._functions) == _MOST_FUNCTIONS:
            self.may_need_retracing = True
            return self._note("calls more code than can be followed")
        code = bytecode.summary_of(function.__code__)
        self._functions.append(code)
        for name in code.names - self._names:
            self._names.add(name)
            for value in self._unnamed.pop(name, []):
                self._reach(name, value)
        for name in sorted(code.assigned | (code.names & _WRITING_NAMES)):
            self._note(f"sets `{name}`" if name in code.assigned else f"calls `{name}`")
        self.assigned |= code.assigned
        self.may_need_retracing |= code.unwraps_variable or bool(code.names & _NESTING_NAMES)
        self._has_data |= "__dict__" in code.names
        tries_numpy = "numpy" in code.names and code.names & _PROBES
        for name in [*code.names.intersection(_EAGER_TESTS), *["numpy"] * bool(tries_numpy)]:
            self.asks_if_eager = self.asks_if_eager or f"uses `{name}`"
        for path in sorted(code.paths):
            self._reach(*_resolved(function, path), is_named=True)
        for name in code.imports:
            self._pending.append(sys.modules.get(name))
            if name not in sys.modules:
                self._note(f"imports `{name}`")
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        self._hold(function, vars(function))
        if code.assigned:
            for holder in function.__globals__, *(function.__closure__ or ()):
                self.leftovers.watch(holder)

    def _hold(self, holder: object, attributes: Any) -> None:
        self.leftovers.watch(holder)
        for name, value in list(attributes.items()):
            self._reach(name, value)

    def _reach(self, name: str, value: object, is_named: bool = False) -> None:
        """Follow the value once some code has mentioned its name."""
        if is_named or name in self._names:
            (self._containers if isinstance(value, _CONTAINERS) else self._others).add(name)
            self._pending.append(value)
        else:
            self._unnamed[name].append(value)

    def _judge_mutations(self) -> None:
        """Only now is it known which names stand for containers."""
        for code in self._functions:
            for name in sorted(code.mutated & self._containers):
                self.mutated.add(name)
                self._note(f"changes `{name}`")
            named = code.names | {path[0] for path in code.paths}
            augments = code.augments_argument or (code.augments_alias and named & self._containers)
            if self._has_data and (augments or code.mutated - self._others):
                self._note("may change a list, a dict or an array")


def of_training(model: keras.Model) -> UserCode:
    """Return all the code that a training step of the model may run."""
    optimizers = [own for outer in optimizers_of(model) for own in optimizers_in(outer)]
    schedules = (held for own in optimizers for held in vars(own).values() if callable(held))
    of_weights = (code for w in model.weights for code in (w.constraint, w.regularizer))
    more = [*keras_training.scoring_code(model), *optimizers, *schedules, *of_weights]
    entries = "apply", "apply_gradients", "compute_metrics", "result", "train_step", "update_step"
    return UserCode(model, model, *more, entries=entries)


def _is_users(module: str | None) -> bool:
    """Tell whether it is a module whose code must be read. Where it is installed does not count."""
    package = (module or "").partition(".")[0]
    is_known = package in _LIBRARIES or package in sys.stdlib_module_names or package == "absl"
    return not is_known


def _resolved(function: types.FunctionType, path: tuple[str, ...]) -> tuple[str, object]:
    """Return the last name and value on a path such as `np.random.rand` that no module is."""
    name, *attributes = path
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        value = None if cells[name] == types.CellType() else cells[name].cell_contents
    else:
        value = function.__globals__.get(name, vars(builtins).get(name))
    for attribute in attributes:
        if not isinstance(value, types.ModuleType):
            break
        name, value = attribute, getattr(value, attribute, None)
    return name, value


def _layer_classes_named_by(build: object) -> list[object]:
    if not isinstance(build, types.FunctionType) or not _is_users(build.__module__):
        return []
    named = (_resolved(build, path)[1] for path in bytecode.summary_of(build.__code__).paths)
    return [each for each in named if isinstance(each, type) and issubclass(each, keras.Layer)]


def _nests_its_weights(layer: keras.Operation) -> bool:
    """Tell whether Keras itself uses the layer's weights in a graph within the call's."""
    if isinstance(layer, keras.layers.RNN):
        own = filter(layer_traits.runs_own_code, keras_graphs.layers_in(layer))
        return any(cell.non_trainable_weights for cell in own)
    is_grouped = getattr(layer, "groups", 1) != 1 and hasattr(layer, "kernel_size")
    is_parallel = isinstance(layer, keras.Model) and bool(layer_traits.parallel_models_in(layer))
    return is_grouped or is_parallel or keras_calls.is_rematerialized(layer)
