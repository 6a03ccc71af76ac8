"""Know when Python runs a step's graph by itself, and do what must come before each run."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from replicate._compat import keras_training, tf_functions
from replicate.driver import precompile
from replicate.driver.batch_run import StepRecord
from replicate.driver.calls import Writes
from replicate.driver.engine import Engine
from replicate.driver.target import Retarget, Target, unchanged
from replicate.estimates import paper
from replicate.feeding.prefetch import Prefetcher
from replicate.feeding.weight_cache import CacheUser
from replicate.ir.layout import is_gpu
from replicate.lowering import compile_cache, cuda
from replicate.parameters.optimizer_state import optimizers_of
from replicate.plan.omissions import Omit
from replicate.steps.methods import is_stock_method
from replicate.tracing.tensors import Nest
from replicate.util import waiting
from replicate.util.shortcuts import Shortcut

_WORDS = {"train_step": "training", "test_step": "evaluation", "predict_step": "prediction"}


@dataclasses.dataclass
class Drive:
    """How Python runs a step by itself, as Keras's loops do."""

    name: str
    user: CacheUser
    # If its batch is the short one at the end of an epoch, that has at most so many rows.
    short_rows: int | None = None
    omit: Omit = Omit.NOTHING
    setting: Retarget = unchanged  # what "auto" has chosen for this kind of step alone
    prefetcher: Prefetcher | None = None
    # This is called with the step's graph, just before each run of it.
    before_run: Callable[[tf.Graph], None] = lambda graph: None
    specs: Nest = None  # of the batch that was traced last

    def retarget(self, target: Target) -> Target:
        target = self.setting(target)
        return dataclasses.replace(target, uncompiled=bool(self.short_rows), omit=self.omit)


class Runner:
    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template, self._jit_compile = engine, engine.template, jit_compile
        self._driven = threading.local()
        self.graphs: dict[str, tf.Graph] = {}  # of each kind of step, the one that ran last

    @contextlib.contextmanager
    def driving(self, drive: Drive) -> Iterator[None]:
        """Note that Python runs that step by itself, so that the devices may cache its weights."""
        self._driven.drive = drive
        try:
            with self._engine.weight_cache.running(drive.user), contextlib.ExitStack() as stack:
                self._driven.stack = stack
                yield
        finally:
            self._driven.drive = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Enter this around whatever may have XLA compile a step's programs."""
        is_direct = self._jit_compile and self._engine.target.policy.uses(Shortcut.DIRECT_LAUNCH)
        with cuda.launching_directly() if is_direct else contextlib.nullcontext():
            yield
        compile_cache.save()

    def takes_one_batch(self) -> bool:
        """Tell whether Keras calls a graph for each batch, from Python."""
        return not self._template.run_eagerly and all(map(self._is_outermost, _WORDS))

    def obstacle_to_prefetch(self, setting: Retarget = unchanged) -> str:
        layout = setting(self._engine.target).layout
        if not self._engine.target.policy.uses(Shortcut.PREFETCH):
            return Shortcut.PREFETCH.why_off
        if layout.stages > 1 or layout.micro_batches > 1 or not all(map(is_gpu, layout.devices)):
            return "that needs one slice on each GPU"
        return "" if self.takes_one_batch() else "Keras does not run one graph for each batch"

    def drive_of(self, name: str) -> Drive | None:
        drive = getattr(self._driven, "drive", None)
        return drive if drive and drive.name == name else None

    def _is_outermost(self, name: str) -> bool:
        """Tell whether Keras calls the step's graph once a batch, and from no loop or branch."""
        return self._template.steps_per_execution == 1 and self.has_stock_maker(name)

    def has_stock_maker(self, name: str) -> bool:
        return is_stock_method(self._template, f"make_{name.removesuffix('_step')}_function")

    @tf.autograph.experimental.do_not_convert
    def begin_graph(self, drive: Drive, data: Nest) -> StepRecord:
        """Set up the trace of a step that Python drives."""
        name, graph = drive.name, tf.compat.v1.get_default_graph()
        waiting.begin(f"tracing the {_WORDS[name]} step")
        drive.specs = paper.specs_of(data)
        short = "this is the short batch at the end of an epoch" * bool(drive.short_rows)
        record = StepRecord(obstacle_to_prefetch=short or self.obstacle_to_prefetch(drive.setting))
        if self._is_outermost(name):
            record.outermost = graph
            record.prefetched = drive.prefetcher.inputs(data) if drive.prefetcher else {}
        runs, graphs = record.runs, self.graphs
        with tf.init_scope(), tf.device("CPU:0"):
            nothing = tf.constant(0)

        def before_run() -> tf.Tensor:
            graphs[name] = graph
            drive.before_run(graph)
            waiting_runs, runs[:] = runs[:], []
            if waiting_runs:
                count = len(self._engine.target.layout.devices)
                waiting.begin(f"compiling the {_WORDS[name]} step for {count} devices")
                self._driven.stack.enter_context(self.compiling())
                if self._engine.target.policy.uses(Shortcut.PRECOMPILE):
                    precompile.compile_ahead(waiting_runs, count, compile_cache.is_shared())
            return nothing

        tf_functions.fed_at_each_call(before_run, tf.TensorSpec((), tf.int32))
        return record

    def writes(self, name: str) -> Writes | None:
        """Return None if a graph of the user's own may call the step's."""
        if not (drive := self.drive_of(name)) or not self.has_stock_maker(name):
            return None
        trains, assigned = name == "train_step", frozenset(drive.user.assigned)
        if trains:
            trained = map(keras_training.variables_trained_by, optimizers_of(self._template))
            assigned |= {id(variable) for own in trained for variable in own}
        return Writes(trains, assigned, tf.compat.v1.get_default_graph())
