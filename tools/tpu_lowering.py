"""Lowers a training step for TPUs on a machine that has none."""

import jax

from mtf_embed.config.gin_loader import Settings
from mtf_embed.mesh.layout import choose_layout
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.xla import get_padded_shape, shard_program
from mtf_embed.runtime.xla_lowering import Lowerer
from mtf_embed.steps.signatures import TrainStep


def lower_train_step(settings: Settings) -> str:
    """The StableHLO that XLA would compile, with the TPU's kernels linked in."""
    layout = choose_layout(settings.config, 1)
    model = ModelSpec(settings, layout, "bfloat16", is_training=True)
    program, specs = Lowerer(model).lower(TrainStep()), TrainStep().describe_inputs(settings.config)
    axes = layout.axes or {"batch": 1}
    mesh = jax.sharding.AbstractMesh(
        tuple(axes.values()), tuple(axes), (jax.sharding.AxisType.Auto,) * len(axes)
    )
    inputs = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs.values()]
    variables = {
        name: jax.ShapeDtypeStruct(get_padded_shape(spec, layout), spec.dtype)
        for name, spec in program.variables.items()
    }
    traced = jax.jit(shard_program(program, specs, model, mesh, "tpu")).trace(inputs, variables, {})
    return traced.lower(lowering_platforms=("tpu",)).as_text()
