"""Describes a program's variables, so that the host can initialize and save them."""

import zlib
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.storage.variables import VariableSpec


def describe_variable(
    variable: mtf.Variable, impl: mtf.MeshImpl | None, initializer: Any, seed: int
) -> VariableSpec:
    """Without `impl`, the host sees the variable replicated."""
    shape = variable.shape.to_integer_list
    axes: list[str | None] = [None] * len(shape)
    shard_shape = shape
    if impl:
        shard_shape = impl.slice_shape(variable.shape)
        mesh_axes = impl.tensor_layout(variable.shape).tensor_axis_to_mesh_axis
        axes = [None if axis is None else impl.shape[axis].name for axis in mesh_axes]
    distribution = _describe_initializer(variable, initializer, seed)
    return VariableSpec(shape, variable.slice_dtype.name, shard_shape, axes, *distribution)


def _describe_initializer(variable: mtf.Variable, initializer: Any, seed: int) -> tuple[Any, float]:
    if type(initializer) is tf.initializers.random_normal and initializer.seed is None:
        return float(initializer.mean), float(initializer.stddev)
    if type(initializer) in (tf.zeros_initializer, tf.ones_initializer):
        return float(type(initializer) is tf.ones_initializer), 0.0
    with tf.Graph().as_default() as graph:
        graph.seed = zlib.crc32(variable.name.encode(), seed) >> 1
        shape, dtype = variable.shape.to_integer_list, variable.master_dtype
        value = tf.get_variable("value", shape, dtype, initializer).initial_value
        with tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            return session.run(tf.cast(value, tf.float32)).tolist(), 0.0
