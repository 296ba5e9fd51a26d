"""Sends only the rows that need it through a computation: a tail's, or an expert's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import VECTOR_WIDTH, Slices, get_shape_list, is_in_xla_context

_BLOCK_SIZES = 8
# Every count of up to four significant bits.
_BUCKET_SIZES = np.unique(np.arange(16, dtype=np.int32)[:, None] << np.arange(28, dtype=np.int32))


@dataclasses.dataclass(frozen=True)
class RowIndices:
    """Indices of a tensor's rows. Those outside `valid_mask` pad a block to its size."""

    index: tf.Tensor
    valid_mask: tf.Tensor

    def _mask_padding(self, x: tf.Tensor) -> tf.Tensor:
        valid_mask = self.valid_mask[(...,) + (None,) * (x.shape.rank - 1)]
        return tf.where_v2(valid_mask, x, tf.zeros([], x.dtype))

    def gather_rows(self, x: tf.Tensor) -> tf.Tensor:
        """These rows of `x`, with zeros for padding."""
        return self._mask_padding(tf.gather(x, self.index))

    def scatter_add_rows(self, total: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Adds one row of `values` to each of these rows of `total`."""
        return tf.tensor_scatter_nd_add(total, self.index[:, None], self._mask_padding(values))

    def accumulate(self, total: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """`scatter_add_rows` in place and without a gradient, for `make_accumulator`'s result."""
        if is_in_xla_context():
            return self.scatter_add_rows(total, values)
        # A GPU's additions to one row would race, so padding goes to the spare row.
        index = tf.where_v2(self.valid_mask, self.index, get_shape_list(total)[0] - 1)
        return tf.raw_ops.InplaceAdd(x=total, i=index, v=values)

    def scatter_update_rows(self, target: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Replaces these rows of `target`."""
        # `select_all` pads only under XLA, which skips an index that is out of range.
        index = tf.where_v2(self.valid_mask, self.index, get_shape_list(target)[0])
        return tf.tensor_scatter_nd_update(target, index[:, None], values)


def make_accumulator(like: tf.Tensor, dtype: tf.DType, spare_rows: int = 1) -> tf.Tensor:
    """Zeros of its own. TensorFlow would keep `tf.zeros` as a constant, and copy it at each use."""
    rows, *rest = get_shape_list(like)
    shape = [rows + spare_rows, *rest]
    if is_in_xla_context():
        return tf.zeros(shape, dtype)
    return tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True)


def add_rows_in_place(total: tf.Tensor, index: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Adds `values` to the rows `index` of `total` in place; a scatter would copy all of it."""
    if is_in_xla_context():
        return tf.tensor_scatter_nd_add(total, index[:, None], values)
    rows, slots = tf.unique(index)  # A GPU's additions to one row would race.
    sums = tf.unsorted_segment_sum(values, slots, tf.size(rows))
    return tf.raw_ops.InplaceAdd(x=total, i=rows, v=sums)


class RowSelection:
    """The rows that a boolean vector selects, in order."""

    def __init__(self, selected: tf.Tensor) -> None:
        (self._capacity,) = get_shape_list(selected)
        flags = tf.cast(selected, tf.int32)
        self.count = tf.reduce_sum(flags)
        slots = tf.cumsum(flags) * flags - 1
        self._order = tf.unsorted_segment_sum(tf.range(self._capacity), slots, self._capacity)

    def select_block(self, start: Any, size: Any) -> RowIndices:
        slots = start + tf.range(size)
        return RowIndices(
            tf.gather(self._order, tf.minimum(slots, self._capacity - 1)), slots < self.count
        )

    def select_all(self) -> RowIndices:
        """Every selected row at once; under static shapes that costs as much as all the rows."""
        return self.select_block(0, self._capacity if is_in_xla_context() else self.count)

    def select_bucketed(self) -> RowIndices:
        """`select_all`, with up to an eighth more as padding.

        In bfloat16, oneDNN compiles and keeps megabytes of kernels for each size that it meets.
        """
        if is_in_xla_context():
            return self.select_all()
        return self.select_block(
            0, tf.reduce_min(tf.where_v2(self.count <= _BUCKET_SIZES, _BUCKET_SIZES, 2**31 - 1))
        )


def for_each_block(
    impl: mtf.MeshImpl,
    selections: Slices,
    max_rows: int,
    body: Callable[[Slices, Slices], Slices],
    initial: Slices,
) -> Slices:
    """Folds `body(rows, state)` over the routes, in as few blocks as the fullest device needs.

    All devices make the same number of rounds, so `body` may hold collectives.
    """
    counts = impl.slicewise(lambda selection: selection.count, selections)
    count = impl.allreduce(counts, list(range(impl.ndims)), "MAX").tensor_list[0]
    size = max_rows if is_in_xla_context() else _get_even_block_size(count, max_rows)

    def process_block(start: tf.Tensor, state: list[Any]) -> tuple[tf.Tensor, list[Any]]:
        rows = impl.slicewise(RowSelection.select_block, selections, start, size)
        return start + size, body(rows, impl.LaidOutTensor(state)).tensor_list

    _, state = tf.while_loop(
        lambda start, _: start < count,
        process_block,
        (0, initial.tensor_list),
        parallel_iterations=1,
    )
    return impl.LaidOutTensor(state)


def round_block_size(rows: int) -> int:
    """The largest block of at most `rows` that the smaller sizes divide evenly."""
    unit = VECTOR_WIDTH * max(rows // (VECTOR_WIDTH * _BLOCK_SIZES), 1)
    return unit * min(max(rows // unit, 1), _BLOCK_SIZES)


def _get_even_block_size(count: tf.Tensor, max_rows: int) -> tf.Tensor:
    """Divides the rows evenly between blocks, in few enough sizes to compile a kernel for each."""
    unit = VECTOR_WIDTH * -(-max_rows // (VECTOR_WIDTH * _BLOCK_SIZES))
    blocks = tf.maximum(-(-count // max_rows), 1)
    return unit * -(-count // (blocks * unit))
