"""Newton-Schulz orthogonalization of a batch of matrices, each on one device of the mesh."""

import math
from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.config.optimizer_constants import NEWTON_SCHULZ_COEFFICIENTS
from mtf_embed.ops.base import MeshOperation, Slices, get_sharding_axes

_EPSILON = 1e-20


def _compute_inverse_norm(x: tf.Tensor) -> tf.Tensor:
    return tf.rsqrt(tf.reduce_sum(tf.square(x), [1, 2], keepdims=True) + _EPSILON)


def _run_newton_schulz(x: tf.Tensor, row_rank: int, dtype: tf.DType) -> tf.Tensor:
    """`x` is [batch, rows..., columns...], with `row_rank` axes of rows."""
    shape = x.shape.as_list()
    x = tf.reshape(x, [shape[0], math.prod(shape[1 : 1 + row_rank]), -1])
    x = tf.cast(x * _compute_inverse_norm(x), dtype)
    is_tall = x.shape[1] > x.shape[2]  # The Gram matrix is that of the shorter side.
    identity = tf.eye(min(x.shape.as_list()[1:]), dtype=dtype)
    for index, (a, b, c) in enumerate(NEWTON_SCHULZ_COEFFICIENTS):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        if index == 0:  # Its norm bounds the largest singular value more tightly than that of x.
            scale = _compute_inverse_norm(tf.cast(gram, tf.float32))
            x, gram = x * tf.cast(tf.sqrt(scale), dtype), gram * tf.cast(scale, dtype)
        polynomial = tf.matmul(gram, c * gram + b * identity) + a * identity
        x = tf.matmul(x, polynomial) if is_tall else tf.matmul(polynomial, x)
    return tf.reshape(tf.cast(x, tf.float32), shape)


class _Orthogonalize(MeshOperation):
    """Each replica takes a part of the batch, and an all-to-all gives each shard whole matrices."""

    def __init__(
        self, inputs: Sequence[mtf.Tensor], batch_rank: int, row_rank: int, dtype: tf.DType
    ) -> None:
        super().__init__(inputs, [(x.shape, x.dtype) for x in inputs], "orthogonalize")
        self._batch_rank, self._row_rank, self._dtype = batch_rank, row_rank, dtype

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        shape, rank = self.inputs[0].shape, self._batch_rank
        local_shape, used_axes = impl.slice_shape(shape), get_sharding_axes(impl, shape)
        replica_axes = [
            x for x in range(impl.ndims) if x not in used_axes and impl.shape[x].size > 1
        ]
        # Pairs of a mesh axis and the axis of the stack that it shards.
        sharded = [
            (x, i) for i, dim in enumerate(shape[rank:], 1) for x in get_sharding_axes(impl, [dim])
        ]
        count = len(inputs) * math.prod(local_shape[:rank])
        shard_count = math.prod(impl.shape[axis].size for axis, _ in sharded)
        replica_count = math.prod(impl.shape[axis].size for axis in replica_axes)
        own_count = math.ceil(count / (replica_count * shard_count)) * shard_count

        def list_own_indices(*coordinates: Any) -> tf.Tensor:
            replica = 0
            for axis, coordinate in zip(replica_axes, coordinates, strict=True):
                replica = replica * impl.shape[axis].size + coordinate
            indices = replica * own_count + tf.range(own_count)
            return tf.where_v2(indices < count, indices, -1)

        x = impl.slicewise(
            lambda *x: tf.reshape(tf.stack(x), [count, *local_shape[rank:]]), *inputs
        )
        if is_partial := bool(replica_axes) or own_count != count:
            indices = impl.slicewise(list_own_indices, *map(impl.laid_out_pcoord, replica_axes))
            x = impl.slicewise(lambda x, i: tf.gather(x, tf.maximum(i, 0)), x, indices)
        for mesh_axis, axis in sharded:
            x = impl.alltoall(x, mesh_axis, 0, axis)
        x = impl.slicewise(_run_newton_schulz, x, self._row_rank, self._dtype)
        for mesh_axis, axis in reversed(sharded):
            x = impl.alltoall(x, mesh_axis, axis, 0)
        if is_partial:
            x = impl.slicewise(tf.unsorted_segment_sum, x, indices, count)
            x = impl.allreduce(x, replica_axes, "SUM")
        return impl.slicewise(
            lambda x: tuple(tf.unstack(tf.reshape(x, [len(inputs), *local_shape]))), x
        )


def orthogonalize(
    tensors: Sequence[mtf.Tensor], batch_rank: int, row_rank: int, dtype: tf.DType
) -> list[mtf.Tensor]:
    """Float32 `tensors` of one shape, [batch..., rows..., columns...], computed in `dtype`."""
    return _Orthogonalize(tensors, batch_rank, row_rank, dtype).outputs
