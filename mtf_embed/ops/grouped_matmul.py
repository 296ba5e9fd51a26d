"""Sorts rows into groups, so that one kernel multiplies each group by its own matrix."""

from mtf_embed.compat import tf
from mtf_embed.ops.base import get_shape_list
from mtf_embed.ops.kernel_calls import call_differentiable_kernel
from mtf_embed.ops.routing import RowIndices

# Each group is padded to whole tiles, which are small where the groups are.
_SMALL_TILE_ROWS, _LARGE_TILE_ROWS = 16, 128


class RowGroups:
    """`is_member` is [rows, groups], with at most `max_groups_per_row` true in each row."""

    def __init__(self, is_member: tf.Tensor, max_groups_per_row: int) -> None:
        row_count, group_count = get_shape_list(is_member)
        max_members = row_count * min(max_groups_per_row, group_count)
        is_large = max_members >= 2 * _LARGE_TILE_ROWS * group_count
        self._tile_rows = tile = _LARGE_TILE_ROWS if is_large else _SMALL_TILE_ROWS
        capacity = (max_members // tile + group_count) * tile

        flags = tf.cast(is_member, tf.int32)
        self._sizes = (tf.reduce_sum(flags, 0) + tile - 1) // tile * tile
        slots = (tf.cumsum(self._sizes, exclusive=True) + tf.cumsum(flags)) * flags - 1
        numbers = tf.range(row_count * group_count) + 1
        members = tf.unsorted_segment_sum(numbers, tf.reshape(slots, [-1]), capacity) - 1
        # Padding points to different rows, so that a GPU's additions to them don't contend.
        index = tf.where_v2(members >= 0, members // group_count, tf.range(capacity) % row_count)
        self.rows, self.group_index = RowIndices(index, members >= 0), members % group_count

    def multiply(self, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Maps one vector for each of `rows` by `weights`, [groups, outputs, inputs]."""
        result = tf.TensorSpec([x.shape[0], weights.shape[1]], x.dtype)
        operands = [x, tf.cast(weights, x.dtype), self._sizes]
        return call_differentiable_kernel(
            "grouped_matmul", operands, result, tile_rows=self._tile_rows
        )
