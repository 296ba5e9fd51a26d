"""Normalization along `d_model`, in float32."""

import functools
from collections.abc import Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import get_mesh_impl, get_shape_list
from mtf_embed.ops.kernel_calls import has_fused_kernels
from mtf_embed.ops.slicewise import map_slices, map_slices_to_outputs
from mtf_embed.ops.variables import create_weight
from mtf_embed.transformer.context import Context


def normalize(context: Context, name: str, x: mtf.Tensor, kind: str, epsilon: float) -> mtf.Tensor:
    """The "rms" norm, or the "layer" norm, which also centers `x` and has a bias."""
    d_model = x.shape[-1:]
    apply = functools.partial(
        map_slices, dims=x.shape, unsharded_dims=d_model, fuse=True, epsilon=epsilon
    )
    scale = create_weight(
        context.mesh, name, d_model, context.variable_dtype, tf.ones_initializer()
    )
    if kind == "rms":
        if has_fused_kernels(get_mesh_impl(context.mesh)):  # XLA then fuses the whole step.
            return apply(_apply_rms_norm, [x, scale])
        gradient = functools.partial(_build_rms_gradients, epsilon=epsilon)
        return apply(_apply_rms_norm, [x, scale], gradient=gradient)
    zeros = tf.zeros_initializer()
    bias = create_weight(context.mesh, f"{name}_bias", d_model, context.variable_dtype, zeros)
    return apply(_apply_layer_norm, [x, scale, bias])


def _compute_inverse_rms(x: tf.Tensor, *, epsilon: float) -> tf.Tensor:
    return tf.rsqrt(tf.reduce_mean(tf.square(tf.cast(x, tf.float32)), -1, keepdims=True) + epsilon)


def _apply_rms_norm(x: tf.Tensor, scale: tf.Tensor, *, epsilon: float) -> tf.Tensor:
    values = tf.cast(x, tf.float32)
    inverse_rms = _compute_inverse_rms(values, epsilon=epsilon)
    return tf.cast(values * inverse_rms * tf.cast(scale, tf.float32), x.dtype)


def _apply_layer_norm(
    x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, *, epsilon: float
) -> tf.Tensor:
    values = tf.cast(x, tf.float32)
    centered = values - tf.reduce_mean(values, -1, keepdims=True)
    return tf.cast(
        _apply_rms_norm(centered, scale, epsilon=epsilon) + tf.cast(bias, tf.float32), x.dtype
    )


def _build_rms_gradients(
    inputs: Sequence[mtf.Tensor], _: mtf.Tensor, output_grad: mtf.Tensor, *, epsilon: float
) -> list[mtf.Tensor | None]:
    """In two kernels: in one, XLA would store a float32 copy of `x` for both to read."""
    x = inputs[0]
    dims = [*x.shape[:-1], mtf.Dimension("mean", 1)]
    inverse_rms = map_slices(
        _compute_inverse_rms, [x], dims, tf.float32, fuse=True, epsilon=epsilon
    )
    outputs = [(y.shape, y.dtype) for y in inputs]
    return [
        *map_slices_to_outputs(
            _compute_rms_gradients, [*inputs, inverse_rms, output_grad], outputs, fuse=True
        )
    ]


def _compute_rms_gradients(
    x: tf.Tensor, scale: tf.Tensor, inverse_rms: tf.Tensor, output_grad: tf.Tensor
) -> list[tf.Tensor]:
    """Both sums are matmuls with a vector, which XLA runs faster than reductions."""
    width = get_shape_list(x)[-1]
    values, grad, gain = (tf.cast(y, tf.float32) for y in (x, output_grad, scale))
    products = tf.reshape(values * grad, [-1, width])
    projection = tf.reshape(tf.matmul(products, gain[:, None]), get_shape_list(inverse_rms)) / width
    x_grad = inverse_rms * (grad * gain - values * (tf.square(inverse_rms) * projection))
    scale_grad = tf.matmul(tf.reshape(inverse_rms, [1, -1]), products)[0]
    return [tf.cast(x_grad, x.dtype), tf.cast(scale_grad, scale.dtype)]
