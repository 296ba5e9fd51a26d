"""Dropout whose mask is a hash of each element's coordinates.

The mask is then the same on every mesh, in every microbatch split and when a layer is recomputed,
and it costs less than TensorFlow's generator.
"""

import zlib
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.prng import hash_coordinates
from mtf_embed.ops.slicewise import make_indices, map_elementwise


def apply_dropout_mask(
    x: tf.Tensor, keys: tf.Tensor, *coordinates: tf.Tensor, rate: float
) -> tf.Tensor:
    is_kept = hash_coordinates(keys, *coordinates) >= round(rate * 2**32) - 2**31
    return tf.where_v2(is_kept, x * (1 / (1 - rate)), tf.zeros([], x.dtype))


def is_dropout_active(context: Any, rate: float) -> bool:
    return bool(rate and context.mode == "train" and getattr(context, "has_dropout", True))


def make_token_keys(context: Any, token_dims: list[mtf.Dimension]) -> mtf.Tensor:
    """A random int32 for each token, different at each call."""
    keys = getattr(context, "dropout_keys", None)
    if not isinstance(keys, mtf.Tensor):  # Upstream's contexts carry none.
        keys = mtf.random_uniform(
            context.mesh, mtf.Shape(token_dims), maxval=2**31 - 1, dtype=tf.int32
        )
    site = zlib.crc32(keys.graph.unique_name("dropout_site").encode()) >> 1
    return map_elementwise(lambda keys: hash_coordinates(keys, site), keys)


def apply_dropout(
    x: mtf.Tensor, rate: float, keys: mtf.Tensor, *coordinates: mtf.Tensor
) -> mtf.Tensor:
    """Dropout where `keys` and `coordinates` together tell every element of `x` apart."""
    return map_elementwise(apply_dropout_mask, x, keys, *coordinates, fuse=True, rate=rate)


def dropout(context: Any, x: mtf.Tensor, rate: float) -> mtf.Tensor:
    """Dropout in training, for a tensor of [token dimensions..., features]."""
    if not is_dropout_active(context, rate):
        return x
    *token_dims, feature_dim = x.shape
    return apply_dropout(
        x, rate, make_token_keys(context, token_dims), make_indices(x, feature_dim)
    )
