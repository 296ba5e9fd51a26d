"""The einsum of two tensors, as one matmul."""

import math
from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops import onednn
from mtf_embed.ops.base import Dims, get_shape_list
from mtf_embed.ops.single_threaded import may_pack_weights
from mtf_embed.ops.slicewise import map_slices, permute


def einsum(x: mtf.Tensor, y: mtf.Tensor, dims: Dims, dtype: tf.DType | None = None) -> mtf.Tensor:
    """Sums `x * y` over their shared dimensions that are not in `dims`, in the type of `x`.

    The result is then cast to `dtype`.
    """
    x_dims, y_dims = x.shape.dims, y.shape.dims
    shared = [dim for dim in x_dims if dim in y_dims]
    batch = [dim for dim in dims if dim in shared]
    summed = [dim for dim in shared if dim not in dims]
    rows = [dim for dim in x_dims if dim not in shared]
    columns = [dim for dim in y_dims if dim not in shared]
    row_count, column_count = mtf.Shape(rows).size, mtf.Shape(columns).size
    has_few_rows = (
        not batch
        and x_dims == rows + summed
        and row_count <= min(onednn.MAX_STREAMING_ROWS, column_count)
    )
    is_output_transposed = bool(rows and columns) and list(dims) == batch + columns + rows
    streams_weights = has_few_rows and onednn.should_stream_weights(
        mtf.Shape(summed).size, y.size, x.dtype
    )
    swap = is_output_transposed or streams_weights
    is_weight = isinstance(y.operation, mtf.Variable)
    packs_weights = has_few_rows and is_weight and not swap and may_pack_weights()
    result_dims = batch + (columns + rows if swap else rows + columns)

    def to_matrices(value: tf.Tensor, value_dims: Dims, free: Dims) -> tuple[tf.Tensor, bool]:
        """Returns [batch..., free, summed], or its transpose and True where that is less work."""
        # A copy that keeps the last axis in place is several times as fast as one that moves it.
        is_flipped = bool(value_dims) and value_dims[-1] in free
        groups = [summed, free] if is_flipped else [free, summed]
        value = permute(value, [value_dims.index(dim) for dim in [*batch, *groups[0], *groups[1]]])
        if any(len(group) != 1 for group in groups):
            value = _merge_axes(value, len(batch), len(groups[0]))
        return value, is_flipped

    def matmul(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        size = dict(zip(x_dims + y_dims, get_shape_list(left) + get_shape_list(right), strict=True))
        operands = [
            to_matrices(left, x_dims, rows),
            to_matrices(tf.cast(right, left.dtype), y_dims, columns),
        ]
        (a, a_is_flipped), (b, b_is_flipped) = operands[::-1] if swap else operands
        if packs_weights and not a_is_flipped:
            result = onednn.multiply_packed(a, b, not b_is_flipped)
        else:
            result = onednn.dispatch_matmul(a, b, a_is_flipped, not b_is_flipped, streams_weights)
        if batch and not rows and len(columns) == 1:
            result = tf.squeeze(result, -2)
        elif len(rows) != 1 or len(columns) != 1:
            result = _reshape(result, [size[dim] for dim in result_dims])
        result = permute(result, [result_dims.index(dim) for dim in dims])
        return tf.cast(result, dtype or left.dtype)

    return map_slices(matmul, [x, y], dims, dtype, gradient=_compute_gradients)


def _compute_gradients(
    inputs: Sequence[mtf.Tensor], _: mtf.Tensor, value_dims: mtf.Tensor
) -> list[mtf.Tensor | None]:
    x, y = inputs
    return [einsum(value_dims, y, x.shape, x.dtype), einsum(value_dims, x, y.shape, y.dtype)]


def _merge_axes(x: tf.Tensor, batch_rank: int, first_rank: int) -> tf.Tensor:
    shape = get_shape_list(x)
    middle = batch_rank + first_rank
    merged = [math.prod(shape[batch_rank:middle]), math.prod(shape[middle:])]
    return _reshape(x, shape[:batch_rank] + merged)


def _reshape(x: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """A constant shape, where there is one, saves several ops per matmul in a decoding step."""
    constant = [size if isinstance(size, int) else -1 for size in shape]
    return tf.reshape(x, constant if constant.count(-1) <= 1 else shape)
