"""Builds a step's graph for either engine, under the run's gin bindings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.mesh.variables import describe_variable
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.steps.signatures import Builder
from mtf_embed.storage.variables import VariableSpec
from mtf_embed.transformer.model import Layers


class StepBuilder:
    def __init__(self, model: ModelSpec) -> None:
        self._settings, self._find_stops = model.settings, model.find_stops
        with model.settings.apply_bindings():
            self.layers = Layers(model.settings.config, model.find_vectors)
        stored, activation = map(tf.as_dtype, (model.weight_dtype, model.activation_dtype))
        self._dtype = mtf.VariableDType(stored, stored, activation)
        self._initializers: dict[str, Any] = {}
        self._specs: dict[str, VariableSpec] = {}

    @contextlib.contextmanager
    def _record_initializers(self, create_variable: Any) -> Iterator[None]:
        def get_variable(getter: Any, name: str, **options: Any) -> Any:
            self._initializers[name] = options["initializer"]
            return (create_variable or getter)(name, **options)

        with tf.variable_scope(
            "", reuse=tf.AUTO_REUSE, use_resource=True, custom_getter=get_variable
        ):
            yield

    def build(
        self, builder: Builder, program: Program, inputs: TensorDict, create_variable: Any = None
    ) -> TensorDict:
        """`create_variable(name, **options)` replaces the creation of TensorFlow variables."""
        program.find_stops = self._find_stops
        with self._settings.apply_bindings(), self._record_initializers(create_variable):
            return builder(self.layers, self._dtype, program, inputs)

    def describe_variables(self, program: Program, is_sharded: bool) -> dict[str, VariableSpec]:
        impl, seed = program.impl if is_sharded else None, self._settings.config.seed
        for variable in program.graph.all_variables:
            if (name := variable.name) not in self._specs:
                self._specs[name] = describe_variable(
                    variable, impl, self._initializers[name], seed
                )
        return {
            variable.name: self._specs[variable.name] for variable in program.graph.all_variables
        }
