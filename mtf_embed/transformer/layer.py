"""The base class of layers, and the weights that they all use."""

from mtf_embed.compat import mtf
from mtf_embed.ops.base import Dims
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.variables import create_normal_weight
from mtf_embed.transformer.context import Context


class Layer:
    """Maps [token dimensions..., d_model] to the same shape."""

    name: str | None = None
    # True promises that `call` never relies on the size of a batch or length dimension.
    # A model of such layers infers on inputs as they are; any other pads them to full size.
    supports_open_shapes = False

    def set_name(self, name: str) -> None:
        self.name = name

    def call(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        raise NotImplementedError


def create_matrix(context: Context, name: str, outputs: Dims, inputs: Dims) -> mtf.Tensor:
    """Weights stored as [outputs..., inputs...], the order that decoding reads fastest."""
    stddev = mtf.Shape(list(inputs)).size ** -0.5
    return create_normal_weight(
        context.mesh, name, [*outputs, *inputs], context.variable_dtype, stddev
    )


def apply_dense(
    context: Context, name: str, x: mtf.Tensor, outputs: Dims, inputs: Dims
) -> mtf.Tensor:
    """Replaces the dimensions `inputs` of `x` by `outputs`, which come last."""
    kept = [dim for dim in x.shape if dim not in inputs]
    return einsum(x, create_matrix(context, name, outputs, inputs), [*kept, *outputs])
