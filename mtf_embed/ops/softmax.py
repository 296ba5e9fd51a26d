"""The masked softmax of attention."""

import functools
import math
from collections.abc import Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.slicewise import map_elementwise, map_slices

_MAX_SOFTMAX_RANK = 5  # In oneDNN. Upstream's models add an outer batch dimension.


def softmax(
    logits: mtf.Tensor, attention_mask: mtf.Tensor, *bias: mtf.Tensor, scale: float, has_sink: bool
) -> mtf.Tensor:
    """Normalizes `logits * scale + bias` along the last dimension, in float32.

    With `has_sink`, an extra logit of 0 takes part, so the weights sum to less than 1.
    """
    gradient = functools.partial(_compute_gradients, scale=scale)
    return map_elementwise(
        _softmax,
        logits,
        attention_mask,
        *bias,
        fuse=True,
        gradient=gradient,
        scale=scale,
        has_sink=has_sink,
    )


def _softmax(
    logits: tf.Tensor, attention_mask: tf.Tensor, *bias: tf.Tensor, scale: float, has_sink: bool
) -> tf.Tensor:
    scores = tf.where_v2(attention_mask, sum(bias, tf.cast(logits, tf.float32) * scale), MASK_VALUE)
    if not has_sink and logits.shape.rank <= _MAX_SOFTMAX_RANK:
        return tf.cast(tf.nn.softmax(scores), logits.dtype)
    sink_logit = 0.0 if has_sink else -math.inf
    max_logit = tf.maximum(tf.reduce_max(scores, -1, keepdims=True), sink_logit)
    weights = tf.exp(scores - max_logit)
    total = tf.reduce_sum(weights, -1, keepdims=True) + tf.exp(sink_logit - max_logit)
    return tf.cast(weights / total, logits.dtype)


def _compute_gradients(
    inputs: Sequence[mtf.Tensor], weights: mtf.Tensor, output_grad: mtf.Tensor, *, scale: float
) -> list[mtf.Tensor | None]:
    """From the weights, which are kept anyway, so that nothing is exponentiated again."""
    logit_grad = map_slices(
        _compute_logit_grad, [weights, output_grad], weights.shape, fuse=True, scale=scale
    )
    bias_grads = [
        mtf.reduce_sum(mtf.to_float(logit_grad), output_shape=x.shape) for x in inputs[2:]
    ]
    return [logit_grad, None, *(x / scale for x in bias_grads)]


def _compute_logit_grad(weights: tf.Tensor, output_grad: tf.Tensor, *, scale: float) -> tf.Tensor:
    probs, grad = tf.cast(weights, tf.float32), tf.cast(output_grad, tf.float32)
    centered = grad - tf.reduce_sum(probs * grad, -1, keepdims=True)
    return tf.cast(probs * centered * scale, weights.dtype)
