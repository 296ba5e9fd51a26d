"""Trainable weights."""

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import Dims


def create_weight(
    mesh: mtf.Mesh, name: str, dims: Dims, dtype: mtf.VariableDType, initializer: object
) -> mtf.Tensor:
    """A variable in its stored type. Operations cast it, so its gradient keeps that precision."""
    stored = mtf.VariableDType(dtype.master_dtype, dtype.slice_dtype, dtype.slice_dtype)
    return mtf.get_variable(mesh, name, mtf.Shape(list(dims)), stored, initializer=initializer)


def create_normal_weight(
    mesh: mtf.Mesh, name: str, dims: Dims, dtype: mtf.VariableDType, stddev: float
) -> mtf.Tensor:
    return create_weight(mesh, name, dims, dtype, tf.random_normal_initializer(stddev=stddev))
