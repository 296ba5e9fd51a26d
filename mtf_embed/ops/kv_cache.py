"""KV caches, written and reordered by index.

A cache has the dimensions [batch..., heads, memory_length, d_kv].
"""

import math
from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import MeshOperation, Slices, get_shape_list, require_unsharded
from mtf_embed.ops.slicewise import broadcast_to_rows, map_slices

# Under dynamic shapes a cache grows by this many slots, so a step costs what its past costs.
GROWTH_SLOTS = 16


class _SlotIndices:
    """Where one device's new vectors go, in any cache of the same shape."""

    def __init__(self, cache: tf.Tensor, slot: tf.Tensor) -> None:
        *rows, capacity, self._width = get_shape_list(cache)
        self._padding = None
        if not isinstance(capacity, int):
            missing = tf.reduce_max(slot) + 1 - capacity
            extra = tf.where_v2(missing > 0, missing + GROWTH_SLOTS, 0)
            self._padding = extra * tf.constant([[0, 0]] * len(rows) + [[0, 1], [0, 0]])
            capacity += extra
        self._shape = tf.stack([*rows, capacity, self._width])
        # Rows that have finished may run past the end while the others go on.
        slot = tf.minimum(slot, capacity - 1)
        self._index = tf.range(math.prod(rows)) * capacity + tf.reshape(slot, [-1])

    def write(self, cache: tf.Tensor, value: tf.Tensor, add: bool) -> tf.Tensor:
        grown = cache if self._padding is None else tf.pad(cache, self._padding)
        flat, value = (tf.reshape(x, [-1, self._width]) for x in (grown, value))
        if cache.shape.is_fully_defined():
            scatter = tf.tensor_scatter_nd_add if add else tf.tensor_scatter_nd_update
            flat = scatter(flat, self._index[:, None], value)
        else:  # Outside XLA a scatter copies the whole cache first.
            in_place = tf.raw_ops.InplaceAdd if add else tf.raw_ops.InplaceUpdate
            flat = in_place(x=flat, i=self._index, v=value)
        written = tf.reshape(flat, self._shape)
        written.set_shape(cache.shape)
        return written


class KVCacheWriter:
    """Writes to the caches of one shape at `slot`: a scalar, or one slot for each row.

    Sharing a writer between layers saves most of a decoding step's small operations.
    """

    def __init__(self, slot: mtf.Tensor, like_value: mtf.Tensor) -> None:
        self._slot = broadcast_to_rows(slot, like_value)
        self.addresses: Any = None

    def write(self, cache: mtf.Tensor, value: mtf.Tensor, add: bool = False) -> mtf.Tensor:
        """Stores `value`, or adds it."""
        return _Write(self, [cache, value, self._slot], add).outputs[0]


class _Write(MeshOperation):
    def __init__(self, writer: KVCacheWriter, inputs: Sequence[mtf.Tensor], add: bool) -> None:
        super().__init__(inputs, [(inputs[0].shape, inputs[0].dtype)], "write")
        self._writer, self._add = writer, add

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        require_unsharded(impl, self.outputs[0].shape[-2:], "A cache")
        (cache, value, slot), writer = inputs, self._writer
        writer.addresses = writer.addresses or impl.slicewise(_SlotIndices, cache, slot)
        return [impl.slicewise(_SlotIndices.write, writer.addresses, cache, value, self._add)]


def copy_for_inplace_update(cache: tf.Tensor) -> tf.Tensor:
    """A cache of dynamic shape is written in place, so it must start as a copy that none shares."""
    return cache if cache.shape.is_fully_defined() else tf.raw_ops.DeepCopy(x=cache)


def reorder(state: mtf.Tensor, parents: mtf.Tensor) -> mtf.Tensor:
    """Gives each beam its parent's state. `parents` has the leading dimensions [batch, beam]."""
    return map_slices(tf.gather, [state, parents], state.shape, axis=1, batch_dims=1)
