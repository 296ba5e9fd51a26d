"""Sums over blocks of consecutive positions, where the blocks restart at each packed example."""

import math
from typing import Any, NamedTuple

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import get_shape_list
from mtf_embed.ops.reshard import get_replicated_dim, reshard_dimension
from mtf_embed.ops.slicewise import broadcast_to_rows, map_slices, map_slices_to_outputs


class Blocks(NamedTuple):
    slot: mtf.Tensor  # [rows..., length]: each position's block, or -1 if that is never completed.
    end: mtf.Tensor  # [rows..., blocks]: each block's last position, or -1 for a spare slot.

    def sum_blocks(self, x: mtf.Tensor) -> mtf.Tensor:
        """Maps [rows..., length, width] to [rows..., blocks, width]."""

        def sum_by_block(x: tf.Tensor, slot: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
            return _sum_by_slot(x, slot, get_shape_list(end)[-1])

        slot = broadcast_to_rows(self.slot, x)
        dims = [*x.shape[:-2], self.end.shape[-1], x.shape[-1]]
        return map_slices(sum_by_block, [x, slot, self.end], dims)

    def gather_at_ends(self, x: mtf.Tensor) -> mtf.Tensor:
        """The value of `x`, which is [rows..., length], at each block's last position."""
        x = reshard_dimension(x, x.shape[-1], get_replicated_dim(x.shape[-1]))
        rows = list(dict.fromkeys([*self.end.shape[:-1], *x.shape[:-1]]))
        return map_slices(_gather_from_rows, [x, self.end], [*rows, self.end.shape[-1]])


def assign_blocks(segment: mtf.Tensor, size: int, dim_name: str) -> Blocks:
    """Cuts each run of equal ids in `segment`, [rows..., length], into blocks of `size`."""
    *rows, length = segment.shape
    segment = reshard_dimension(segment, length, get_replicated_dim(length))
    blocks = mtf.Dimension(dim_name, -(-length.size // size))
    outputs = [(segment.shape, tf.int32), ([*rows, blocks], tf.int32)]
    slot, end = map_slices_to_outputs(_assign_slots, [segment], outputs, size=size)
    return Blocks(reshard_dimension(slot, get_replicated_dim(length), length), end)


def _assign_slots(segment: tf.Tensor, *, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    length = get_shape_list(segment)[-1]
    index = tf.range(length) + tf.zeros_like(segment)
    previous = tf.concat([segment[..., :1], segment[..., :-1]], -1)
    run = tf.cumsum(tf.cast(tf.not_equal(segment, previous), tf.int32), -1)
    run_lengths = _sum_by_slot(tf.ones_like(run)[..., None], run, length)[..., 0]
    position = index - _gather_from_rows(tf.cumsum(run_lengths, -1, exclusive=True), run)
    is_completed = position // size < _gather_from_rows(run_lengths, run) // size
    is_end = tf.cast(tf.equal(position % size, size - 1), tf.int32)
    slot = tf.where_v2(is_completed, tf.cumsum(is_end, -1, exclusive=True), -1)
    end = _sum_by_slot(((index + 1) * is_end)[..., None], slot, -(-length // size))[..., 0] - 1
    return slot, end


def _sum_by_slot(x: tf.Tensor, slot: tf.Tensor, slots: Any) -> tf.Tensor:
    """Sums the vectors `x[..., i, :]` into row `slot[..., i]`, leaving out negative slots."""
    *rows, length, width = get_shape_list(x)
    count = math.prod(rows)
    first = tf.reshape(tf.range(count) * slots, [*rows, 1])
    flat_slot = tf.reshape(tf.where_v2(slot >= 0, first + slot, -1), [count * length])
    sums = tf.unsorted_segment_sum(tf.reshape(x, [-1, width]), flat_slot, count * slots)
    return tf.reshape(sums, [*rows, slots, width])


def _gather_from_rows(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    x, index = x + tf.zeros_like(index[..., :1]), tf.maximum(index, 0) + tf.zeros_like(x[..., :1])
    return tf.gather(x, index, axis=x.shape.rank - 1, batch_dims=x.shape.rank - 1)
