"""Rotary positions (Su et al. 2021) and relative biases (Raffel et al. 2020)."""

import numpy as np

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.slicewise import map_elementwise, map_slices, map_slices_to_outputs
from mtf_embed.ops.variables import create_normal_weight
from mtf_embed.transformer.context import Context, get_or_build

_ROTARY_BASE = 10_000.0


def _compute_rotary_cos_sin(position: tf.Tensor, *, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    frequencies = _ROTARY_BASE ** (-np.arange(0, width, 2) / width)
    signed = np.concatenate([-frequencies, frequencies]).astype(np.float32)
    angles = tf.cast(position, tf.float32)[..., None] * signed
    return tf.cos(angles), tf.sin(angles)


def _rotate_pairs(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    values, cos, sin = tf.cast(x, tf.float32), tf.stop_gradient(cos), tf.stop_gradient(sin)
    swapped = tf.concat(tf.split(values, 2, -1)[::-1], -1)
    return tf.cast(values * cos + swapped * sin, x.dtype)


def apply_rotary_embedding(context: Context, x: mtf.Tensor) -> mtf.Tensor:
    """Turns each pair (i, i + width / 2) of the last dimension by its position's angle."""
    width_dim = x.shape[-1]

    def build_cos_sin() -> list[mtf.Tensor]:
        outputs = [([*context.position.shape, width_dim], tf.float32)] * 2
        return map_slices_to_outputs(
            _compute_rotary_cos_sin, [context.position], outputs, width=width_dim.size
        )

    cos, sin = get_or_build(context, ("rotary", width_dim), build_cos_sin)
    return map_elementwise(_rotate_pairs, x, cos, sin, unsharded_dims=[width_dim], fuse=True)


def _make_bucket_table(buckets: int, max_distance: int, is_causal: bool) -> np.ndarray:
    """The bucket of each offset (key - query) from `-max_distance` to `max_distance`."""
    offset = np.arange(-max_distance, max_distance + 1)
    per_side = buckets if is_causal else buckets // 2
    distance = np.maximum(-offset, 0) if is_causal else np.abs(offset)
    exact = per_side // 2
    # The margin keeps distances that fall exactly on a boundary in the bucket that starts there.
    log_distance = np.log(np.maximum(distance, 1) / exact) / np.log(max_distance / exact) + 1e-9
    far = np.minimum(exact + (log_distance * (per_side - exact)).astype(int), per_side - 1)
    bucket = np.where(distance < exact, distance, far)
    return (bucket + (0 if is_causal else per_side) * (offset > 0)).astype(np.int32)


def get_bias_by_offset(
    context: Context, heads_dim: mtf.Dimension, buckets: int, max_distance: int
) -> mtf.Tensor:
    """A learned logit for each offset (key - query) up to `max_distance` either way, and each head.

    The layers of a stack share the table.
    """
    dims = [mtf.Dimension("buckets", buckets), heads_dim]
    table = get_or_build(
        context,
        ("relative_bias", max_distance, *dims),
        lambda: create_normal_weight(
            context.mesh, "relative_bias", dims, context.variable_dtype, 1.0
        ),
    )
    bucket_by_offset = _make_bucket_table(buckets, max_distance, context.model.fully_autoregressive)

    def gather_buckets(table: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(table, bucket_by_offset), tf.float32)

    offsets_dim = mtf.Dimension("offsets", len(bucket_by_offset))
    return map_slices(gather_buckets, [table], [offsets_dim, heads_dim], tf.float32)


def look_up_bias(
    by_offset: mtf.Tensor, query_index: mtf.Tensor, key_index: mtf.Tensor
) -> mtf.Tensor:
    offsets_dim, heads_dim = by_offset.shape
    limit = offsets_dim.size // 2

    def find_row(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(key - query, -limit, limit) + limit

    rows = map_elementwise(find_row, query_index, key_index)
    return map_slices(tf.gather, [by_offset, rows], [*rows.shape, heads_dim])
