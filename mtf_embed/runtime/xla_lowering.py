"""Lowers a step to one device's StableHLO, with TensorFlow. The result suits every platform."""

import contextlib
import types
from typing import Any

from mtf_embed.compat import tf, tf2
from mtf_embed.mesh.spmd import SpmdMeshImpl, SpmdProgram
from mtf_embed.runtime.builder import StepBuilder
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.programs import LoweredProgram
from mtf_embed.steps.signatures import Step


class Lowerer:
    def __init__(self, model: ModelSpec) -> None:
        # TensorFlow would reserve the memory that JAX needs. It is too late once it has started.
        with contextlib.suppress(RuntimeError):
            tf2.config.set_visible_devices([], "GPU")
        self._model, self._builder = model, StepBuilder(model)

    def lower(self, step: Step) -> LoweredProgram:
        layout, specs = self._model.layout, step.describe_inputs(self._model.settings.config)
        traced: dict[str, Any] = {}

        def run_step(*arguments: tf.Tensor) -> list[tf.Tensor]:
            impl = SpmdMeshImpl(*layout.mesh_arguments)
            program, inputs = SpmdProgram(impl), dict(zip(specs, arguments, strict=True))
            outputs = self._builder.build(step.get_builder(), program, inputs, _skip_master)
            output_specs = {name: (x.dtype.name, x.shape.as_list()) for name, x in outputs.items()}
            traced.update(program=program, outputs=output_specs, updates=list(impl.updates))
            return [*outputs.values(), *impl.updates.values()]

        signature = []
        for dtype, shape, is_sharded in specs.values():
            shard_shape = layout.get_feature_shard_shape(shape) if is_sharded else shape
            signature.append(tf.TensorSpec(shard_shape, dtype))
        with tf2.__internal__.eager_context.eager_mode():
            function = tf2.function(run_step, jit_compile=True, autograph=False)
            has_results = function.get_concrete_function(*signature).outputs
            get_ir = function.experimental_get_compiler_ir(*signature) if has_results else None
            stablehlo = get_ir(stage="stablehlo") if get_ir else ""
        variables = self._builder.describe_variables(traced["program"], is_sharded=True)
        accepts_any_shape = self._builder.layers.supports_dynamic_shapes
        return LoweredProgram(
            stablehlo, traced["outputs"], traced["updates"], variables, accepts_any_shape
        )


def _skip_master(name: str, **options: Any) -> Any:
    """Mesh TensorFlow reads only the name of a master variable."""
    return types.SimpleNamespace(name=f"{name}:0")
