"""Gathers whose gradients are scatter-adds, along dimensions that may be sharded."""

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import is_in_xla_context
from mtf_embed.ops.slicewise import make_indices, map_slices, transpose


def _get_local_indices(
    ids: tf.Tensor, shard_ids: tf.Tensor, count: int, may_be_negative: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each id's index in this device's shard, and whether it is in that shard."""
    index = ids - shard_ids[0]
    is_in_shard = (index >= 0) & (index < shard_ids.shape[0]) & (ids < count)
    # XLA's gradient skips a negative index, where a GPU's additions to one row would contend.
    return tf.where_v2(is_in_shard, index, -1 if may_be_negative else 0), is_in_shard


def lookup(
    table: mtf.Tensor, ids: mtf.Tensor, dtype: tf.DType, count: int | None = None
) -> mtf.Tensor:
    """The rows `ids` of a matrix. Ids outside its first `count` rows give zeros."""
    row_dim, width_dim = table.shape

    def gather_rows(rows: tf.Tensor, ids: tf.Tensor, shard_ids: tf.Tensor) -> tf.Tensor:
        index, is_in_shard = _get_local_indices(
            tf.cast(ids, tf.int32), shard_ids, count or row_dim.size, is_in_xla_context()
        )
        # Casting after the gather keeps the gradient's sums in the table's precision.
        return tf.cast(tf.where_v2(is_in_shard[..., None], tf.gather(rows, index), 0), dtype)

    inputs = [table, ids, make_indices(table, row_dim)]
    return map_slices(gather_rows, inputs, [*ids.shape, width_dim], dtype)


def gather_by_id(x: mtf.Tensor, ids: mtf.Tensor) -> mtf.Tensor:
    """For each id, the entry of `x` at that index along the one dimension that `ids` lacks."""
    (dim,) = x.shape - ids.shape

    def gather_entries(x: tf.Tensor, ids: tf.Tensor, shard_ids: tf.Tensor) -> tf.Tensor:
        index, is_in_shard = _get_local_indices(tf.cast(ids, tf.int32), shard_ids, dim.size)
        return tf.where_v2(is_in_shard, tf.gather(x, index, axis=-1, batch_dims=ids.shape.rank), 0)

    return map_slices(
        gather_entries, [transpose(x, [*ids.shape, dim]), ids, make_indices(x, dim)], ids.shape
    )
