"""Resharding: all-gather and shard along a dimension."""

from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import (
    MeshOperation,
    Slices,
    get_shape_list,
    get_sharding_axes,
    pad_axis,
    slice_axis,
)
from mtf_embed.ops.slicewise import map_slices


def get_replicated_dim(dim: mtf.Dimension) -> mtf.Dimension:
    """A dimension of the same size that is replicated under every layout."""
    return mtf.Dimension(f"whole_{dim.name}", dim.size)


def replace_dimension(
    dims: Sequence[mtf.Dimension], old: mtf.Dimension, *new: mtf.Dimension
) -> list[Any]:
    axis = list(dims).index(old)
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def _reshard_slices(
    impl: mtf.MeshImpl, slices: Slices, source: mtf.Tensor, destination: mtf.Tensor
) -> Slices:
    """All-gathers the sharded dimensions of `source`, then shards those of `destination`."""
    pairs = enumerate(zip(source.shape, destination.shape, strict=True))
    changed = [(axis, old, new) for axis, (old, new) in pairs if old != new]
    for axis, old, _ in changed:
        for mesh_axis in get_sharding_axes(impl, [old]):
            slices = impl.allconcat(slices, mesh_axis, axis)
            if old.size % impl.shape[mesh_axis].size:
                slices = impl.slicewise(slice_axis, slices, axis, 0, old.size)
    for axis, _, new in changed:
        for mesh_axis in get_sharding_axes(impl, [new]):
            shard_count = impl.shape[mesh_axis].size
            if new.size % shard_count:
                slices = impl.slicewise(pad_axis, slices, axis, 0, -new.size % shard_count)
            slices = impl.slicewise(
                _select_shard, slices, axis, shard_count, impl.laid_out_pcoord(mesh_axis)
            )
    return slices


def _select_shard(x: tf.Tensor, axis: int, shard_count: int, shard_index: tf.Tensor) -> tf.Tensor:
    shape = get_shape_list(x)
    shape[axis] //= shard_count
    shard = tf.slice(
        x, [shard_index * shape[axis] if i == axis else 0 for i in range(len(shape))], shape
    )
    shard.set_shape([size if isinstance(size, int) else None for size in shape])
    return shard


class _Reshard(MeshOperation):
    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        return [_reshard_slices(impl, inputs[0], self.inputs[0], self.outputs[0])]

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices | None) -> Sequence[Slices]:
        return [_reshard_slices(impl, gradients[0], self.outputs[0], self.inputs[0])]


def reshard_dimension(x: mtf.Tensor, old: mtf.Dimension, new: mtf.Dimension) -> mtf.Tensor:
    """The same values under another dimension, all-gathered or sharded as the layout requires."""
    return _Reshard([x], [(replace_dimension(x.shape.dims, old, new), x.dtype)], "reshard").outputs[
        0
    ]


def count_preceding(flags: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """How many of the booleans before each one along `dim` are true."""
    replicated = reshard_dimension(mtf.cast(flags, tf.int32), dim, get_replicated_dim(dim))
    axis = flags.shape.dims.index(dim)
    counts = map_slices(tf.cumsum, [replicated], replicated.shape, axis=axis, exclusive=True)
    return reshard_dimension(counts, get_replicated_dim(dim), dim)
