"""Make a model stand for its template, in its attributes and for Keras's savers."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from replicate._compat import keras_saving, keras_training
from replicate.driver.engine import Engine
from replicate.steps import methods


def _of_template(name: str) -> Any:
    """Make a property that `keras.Model` defines, and that the template answers for."""

    def read(self: "TemplateProxy") -> Any:
        # A Sequential has no `output`; this model gains one when it is used as a layer.
        with contextlib.suppress(AttributeError):
            return getattr(self.template, name)
        return getattr(super(TemplateProxy, self), name)

    def write(self: "TemplateProxy", value: Any) -> None:
        if "template" in vars(self):
            setattr(self.template, name, value)

    return property(read, write)


class TemplateProxy(keras_saving.SavedAsTemplate, keras.Model):
    """Its weights, its compiled state and any attribute that its class lacks are the template's."""

    _engine: Engine
    _methods: dict[str, Callable[..., Any]]

    def _stand_for(self, template: keras.Model) -> None:
        """End `__init__` with this. From here on, a new attribute is set on the template."""
        self.__dict__["_methods"] = {}
        for name in ("built", "compiled", "steps_per_execution", *keras_training.COMPILED_STATE):
            del self.__dict__[name]
        self.template = template
        self.__dict__.update(methods.overrides_left_to(template, type(self)))

    # Keras's savers choose what to write by `__class__` and `dir`. With the template's, any way
    # of saving this model, or one that contains it, gives a file that plain Keras opens.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("template", self))

    def __dir__(self) -> list[str]:
        return dir(self.template)

    def __getattr__(self, name: str) -> Any:
        if "template" not in vars(self):
            raise AttributeError(name)
        if not methods.is_own(self.template, name):
            return getattr(self.template, name)
        if name not in self._methods:
            self._methods[name] = methods.bound(self, self._engine, name)
        return self._methods[name]

    def _is_the_templates(self, name: str) -> bool:
        is_own = name in vars(self) or keras_saving.is_for_tracking(name)
        return "template" in vars(self) and not is_own and not hasattr(type(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "jit_compile":  # TensorFlow skips setting what the getter gives
            object.__setattr__(self, name, value)
        elif self._is_the_templates(name):
            setattr(self.template, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_templates(name):
            delattr(self.template, name)
        else:
            super().__delattr__(name)

    add_weight = _of_template("add_weight")
    compute_dtype = _of_template("compute_dtype")
    compute_loss = _of_template("compute_loss")
    compute_metrics = _of_template("compute_metrics")
    compute_output_shape = _of_template("compute_output_shape")
    compute_output_spec = _of_template("compute_output_spec")
    dtype_policy = _of_template("dtype_policy")
    get_build_config = _of_template("get_build_config")
    get_compile_config = _of_template("get_compile_config")
    get_config = _of_template("get_config")
    get_metrics_result = _of_template("get_metrics_result")
    input = _of_template("input")
    layers = _of_template("layers")
    load_own_variables = _of_template("load_own_variables")
    loss = _of_template("loss")
    losses = _of_template("losses")
    metrics = _of_template("metrics")
    output = _of_template("output")
    reset_metrics = _of_template("reset_metrics")
    save_own_variables = _of_template("save_own_variables")
    trainable = _of_template("trainable")
