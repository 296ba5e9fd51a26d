"""Top-k and categorical sampling over rows as wide as a vocabulary, chunk by chunk.

TensorFlow takes a row's sum or maximum tens of times faster than its running sum or its top k.
"""

import math

from mtf_embed.compat import tf
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.base import VECTOR_WIDTH, is_in_xla_context

_MIN_CHUNKED_WIDTH = 1024  # For narrower rows, the extra ops cost more than they save.

Pair = tuple[tf.Tensor, tf.Tensor]


def top_k(x: tf.Tensor, k: int | tf.Tensor) -> Pair:
    """`tf.math.top_k`, padded with impossible entries where `x` has fewer than `k`."""
    _, width = x.shape.as_list()
    if not isinstance(k, int) or k > width:
        missing = k - width if isinstance(k, int) else tf.maximum(k - width, 0)
        x = tf.pad(x, [(0, 0), (0, missing)], constant_values=MASK_VALUE)
    elif width >= max(_MIN_CHUNKED_WIDTH, 4 * VECTOR_WIDTH * k):
        chunks = _split_chunks(x, math.sqrt(width / k), MASK_VALUE)
        _, _, size = chunks.shape.as_list()
        best = tf.math.top_k(tf.reduce_max(chunks, 2), k).indices
        candidates = tf.reshape(tf.gather(chunks, best, batch_dims=1), [-1, k * size])
        values, indices = tf.math.top_k(candidates, k)
        return values, tf.gather(best, indices // size, batch_dims=1) * size + indices % size
    values, indices = tf.math.top_k(x, k)
    return values, indices


def sample_categorical(weights: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """An index for each row, in proportion to its weights, given a number in (0, 1)."""
    _, width = weights.shape.as_list()
    if width is None or width < _MIN_CHUNKED_WIDTH:
        return _invert_cdf(weights, uniform)[0]
    chunks = _split_chunks(weights, math.sqrt(width), 0.0)
    chunk, remainder = _invert_cdf(tf.reduce_sum(chunks, 2), uniform)
    _, _, size = chunks.shape.as_list()
    return chunk * size + _invert_cdf(tf.gather(chunks, chunk, batch_dims=1), remainder)[0]


def _split_chunks(x: tf.Tensor, target_size: float, padding_value: float) -> tf.Tensor:
    """From [rows, width] to [rows, chunks, size]."""
    width, size = x.shape.as_list()[1], VECTOR_WIDTH * math.ceil(target_size / VECTOR_WIDTH)
    padded = tf.pad(x, [(0, 0), (0, -width % size)], constant_values=padding_value)
    return tf.reshape(padded, [-1, math.ceil(width / size), size])


def _invert_cdf(weights: tf.Tensor, quantile: tf.Tensor) -> Pair:
    """The index at which a row's CDF reaches `quantile`, and the quantile within that entry."""
    # In float32, the running sum would swallow the rarest tokens.
    cumulative = tf.cumsum(weights if is_in_xla_context() else tf.cast(weights, tf.float64), 1)
    target = tf.cast(quantile, cumulative.dtype)[:, None] * cumulative[:, -1:]
    index = tf.searchsorted(cumulative, target)
    start = tf.gather(tf.pad(cumulative, [(0, 0), (1, 0)]), index, batch_dims=1)
    stop = tf.gather(cumulative, index, batch_dims=1)
    return index[:, 0], ((target - start) / (stop - start))[:, 0]
