"""Turn a model into bytes that Dask can send, and that each process loads once."""

import dataclasses
import gc
import hashlib
import inspect
import io
import tempfile
import threading
import weakref
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle
import keras

from replicate._compat import keras_graphs
from replicate.util.changes import overridden


@dataclasses.dataclass
class Loaded:
    model: keras.Model
    lock: Any = dataclasses.field(default_factory=threading.Lock)


_loading = threading.Lock()
# A model stays while Dask holds a snapshot of it, and the newest until another comes.
_loaded: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()
_newest: list[Loaded] = []


@dataclasses.dataclass
class Snapshot:
    key: str
    archive: bytes = dataclasses.field(repr=False)
    # Pickled until they are used: they may hold tensors, which would start TensorFlow too soon.
    custom_objects: dict[str, Any] | bytes = dataclasses.field(repr=False)
    held: Loaded | None = None

    @classmethod
    def of(cls, model: keras.Model, *, compiled: bool, key: str = "") -> "Snapshot":
        uncompiled = {} if compiled else {"optimizer": None, "compiled": False}
        with tempfile.TemporaryDirectory() as folder, overridden(model, **uncompiled):
            model.save(Path(folder, "model.keras"))
            archive = Path(folder, "model.keras").read_bytes()
            custom_objects = _custom_objects(model)
        digest = hashlib.sha256()
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            for name in sorted(set(files.namelist()) - {"metadata.json"}):  # it has the time
                digest.update(files.read(name))
        # A notebook may define a class again, under the same name.
        code = hash(frozenset(map(id, custom_objects.values())))
        return cls(f"{key or digest.hexdigest()}{code:x}", archive, custom_objects)

    def __reduce__(self) -> tuple[Any, ...]:
        objects = self.custom_objects
        pickled = objects if isinstance(objects, bytes) else cloudpickle.dumps(objects)
        return Snapshot, (self.key, self.archive, pickled)

    def __sizeof__(self) -> int:
        return len(self.archive)

    def load(self) -> keras.Model:
        if isinstance(self.custom_objects, bytes):
            self.custom_objects = cloudpickle.loads(self.custom_objects)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            path.write_bytes(self.archive)
            # These bytes came from a live model of the user's, never straight from a file.
            return keras.saving.load_model(path, self.custom_objects, safe_mode=False)

    def shared(self) -> Loaded:
        """Return this process's one copy of the model."""
        with _loading:
            self.held = _loaded.get(self.key)
            if self.held is None:
                _newest.clear()
                gc.collect()  # a Keras model is full of cycles
                self.held = _loaded[self.key] = Loaded(self.load())
            _newest[:] = [self.held]
            return self.held


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """Return the user's classes and functions in the model, by the names that Keras saves."""
    found, seen, waiting = {}, set(), [model]
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, list | tuple | dict):
            waiting += thing.values() if isinstance(thing, dict) else thing
        elif inspect.isfunction(thing) or hasattr(type(thing), "get_config"):
            code = thing if inspect.isfunction(thing) else type(thing)
            if not keras_graphs.is_stock(code):
                found[keras.saving.get_registered_name(code)] = code
            if code is not thing:
                waiting += vars(thing).values()
    return found
