"""Attention as one fused kernel. The reference is a `einsum`, a `softmax` and a `einsum`."""

from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.kernel_calls import call_differentiable_kernel
from mtf_embed.ops.slicewise import map_slices, transpose


def attend_fused(
    operands: Sequence[mtf.Tensor],
    heads_dim: mtf.Dimension,
    query_positions: Sequence[mtf.Tensor],
    key_positions: Sequence[mtf.Tensor],
    bias: Sequence[mtf.Tensor],
    **options: Any,
) -> mtf.Tensor:
    """Queries, keys and values end with [length, d_kv]. Positions are an index and a segment.

    See `kernels.attention.attend` for those, for the optional `bias` and for the `options`.
    """
    queries, keys, _ = operands
    *outer_dims, _, width_dim = queries.shape - heads_dim
    inputs = [transpose(x, [*outer_dims, x.shape[-2], heads_dim, width_dim]) for x in operands]
    for positions, vectors in (query_positions, queries), (key_positions, keys):
        inputs += [mtf.broadcast(x, mtf.Shape([*outer_dims, vectors.shape[-2]])) for x in positions]

    def attend(*slices: tf.Tensor) -> tf.Tensor:
        count = len(inputs)
        flat = [tf.reshape(x, [-1, *x.shape.as_list()[len(outer_dims) :]]) for x in slices[:count]]
        output = call_differentiable_kernel(
            "attention", [*flat, *slices[count:]], flat[0], **options
        )
        return tf.reshape(output, slices[0].shape)

    attended = map_slices(
        attend, [*inputs, *bias], inputs[0].shape, unsharded_dims=[keys.shape[-2], width_dim]
    )
    return transpose(attended, queries.shape.dims)
