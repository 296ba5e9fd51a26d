"""The model's variables, and the dimensions of a batch."""

from collections.abc import Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.transformer.model import Layers, Transformer


def get_batch_dims(
    config: Config, shape: Sequence[int | None] = (None, None)
) -> list[mtf.Dimension]:
    """Where `shape` is dynamic, the config's size is an upper bound."""
    rows, length = shape
    return [
        mtf.Dimension("batch", rows or config.batch_size),
        mtf.Dimension("length", length or config.sequence_length),
    ]


def _create_weights(layers: Layers, dtype: mtf.VariableDType, mesh: mtf.Mesh) -> None:
    zeros = mtf.constant(mesh, 0, mtf.Shape(get_batch_dims(layers.config)), tf.int32)
    Transformer(layers, mesh, dtype).read(
        dict.fromkeys(get_converter(layers.config).feature_names, zeros), "eval"
    )


def declare_weights(
    layers: Layers, dtype: mtf.VariableDType, program: Program, inputs: TensorDict
) -> TensorDict:
    _create_weights(layers, dtype, program.mesh)
    program.graph.operations[:] = program.graph.all_variables
    program.flush()
    return {}


def get_weight_shapes(layers: Layers) -> dict[str, tuple[int, ...]]:
    with tf.Graph().as_default():
        _create_weights(layers, mtf.VariableDType(), mtf.Mesh(mtf.Graph(), "mesh"))
        return {
            variable.op.name: tuple(variable.shape.as_list()) for variable in tf.global_variables()
        }
