"""The position-wise feed-forward layer."""

import dataclasses
import math

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.dropout import dropout
from mtf_embed.ops.slicewise import map_elementwise
from mtf_embed.transformer.context import Context
from mtf_embed.transformer.layer import Layer, apply_dense


def _apply_gated_gelu(gate: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """With the tanh approximation, as in T5 1.1."""
    x = tf.cast(gate, tf.float32)
    gelu = 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
    return tf.cast(gelu, value.dtype) * value


@dataclasses.dataclass(eq=False)
class FeedForward(Layer):
    """Dense, ReLU, dense; or with `gated`, a GELU that gates a second projection."""

    d_ff: int = 2048
    gated: bool = False
    dropout_rate: float = 0.0

    supports_open_shapes = True

    def call(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        d_model, d_ff = x.shape[-1:], [mtf.Dimension("d_ff", self.d_ff)]
        hidden = apply_dense(context, "wi", x, d_ff, d_model)
        if self.gated:
            gate = apply_dense(context, "gate", x, d_ff, d_model)
            hidden = map_elementwise(_apply_gated_gelu, gate, hidden, fuse=True)
        else:
            hidden = map_elementwise(tf.nn.relu, hidden)
        return apply_dense(
            context, "wo", dropout(context, hidden, self.dropout_rate), d_model, d_ff
        )
