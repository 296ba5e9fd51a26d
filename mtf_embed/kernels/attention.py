"""Attention that stores no length x length tensor: the choice of kernel, and the portable one.

Queries, keys and values are [batch, length, heads, d_kv].
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from mtf_embed.kernels import MASK_VALUE
from mtf_embed.kernels.arrays import Backend, einsum, pad_axis, round_up
from mtf_embed.kernels.attention_mask import (
    UNBOUNDED,
    Pattern,
    Positions,
    make_attention_mask,
    pad_positions,
)

QUERY_BLOCK = 128
_SPLASH_LANES, _MAX_SPLASH_BLOCK = 128, 512
_CUDNN_LENGTH_MULTIPLE, _CUDNN_WIDTH_MULTIPLE, _MAX_FLASH_WIDTH = 64, 8, 128


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    query_index: jax.Array,
    query_segment: jax.Array,
    key_index: jax.Array,
    key_segment: jax.Array,
    bias: jax.Array | None = None,
    *,
    backend: Backend,
    is_causal: bool,
    window: int | None,
    has_sink: bool,
    is_contiguous: bool,
    has_segments: bool,
) -> jax.Array:
    """A key with a negative index is an empty slot. A query with no key has an arbitrary result.

    `bias` is [2 * n + 1, heads], for the offsets (key - query) from -n to n, and is clipped beyond.
    `is_contiguous` promises that both indices count up from 0, which makes the mask static.
    """
    max_distance = window - 1 if window else UNBOUNDED
    pattern = Pattern(0 if is_causal else -max_distance, max_distance, has_sink)
    positions = (
        Positions(query_index, query_segment),
        Positions(key_index, jnp.where(key_index < 0, -1, key_segment)),
    )
    _, length, _, width = queries.shape
    if backend == "tpu" and is_contiguous and bias is None and not has_sink:
        return attend_with_splash((queries, keys, values), positions, pattern)
    if backend == "cuda" and bias is None and width <= _MAX_FLASH_WIDTH:
        is_aligned = length % _CUDNN_LENGTH_MULTIPLE == 0 and width % _CUDNN_WIDTH_MULTIPLE == 0
        is_plain = is_contiguous and is_causal and not (window or has_segments or has_sink)
        if is_plain and is_aligned and queries.dtype == jnp.bfloat16:
            return jax.nn.dot_product_attention(
                queries, keys, values, is_causal=True, implementation="cudnn"
            )
        from mtf_embed.kernels import triton_attention

        return triton_attention.attend((queries, keys, values), positions, pattern)
    return _attend_in_blocks((queries, keys, values), positions, pattern, bias, is_contiguous)


def _attend_in_blocks(
    operands: Sequence[jax.Array],
    positions: tuple[Positions, Positions],
    pattern: Pattern,
    bias: jax.Array | None,
    is_contiguous: bool,
) -> jax.Array:
    """One block of queries at a time, whose logits are computed again for the gradient."""
    queries, keys, values = operands
    batch, length, heads, width = queries.shape
    block, key_length = min(QUERY_BLOCK, length), keys.shape[1]
    padded_length = round_up(length, block)
    queries = pad_axis(queries, 1, padded_length)
    key_positions = positions[1]
    query_positions, _ = pad_positions(*positions, padded_length, key_length)
    span = key_length
    if is_contiguous:
        span = min(span, block + pattern.max_distance - pattern.min_distance)

    def take(tree: tuple, start: jax.Array, size: int) -> tuple:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), tree)

    def attend_block(start: jax.Array) -> jax.Array:
        q, own_queries = take((queries, query_positions), start, block)
        first_key = jnp.clip(start - pattern.max_distance, 0, key_length - span)
        k, v, own_keys = take((keys, values, key_positions), first_key, span)
        logits = einsum("bqhd,bkhd->bhqk", q, k) * width**-0.5
        if bias is not None:
            limit = len(bias) // 2
            offset = own_keys.index[:, None] - own_queries.index[:, :, None]
            logits += jnp.moveaxis(
                bias.astype(jnp.float32)[jnp.clip(offset, -limit, limit) + limit], -1, 1
            )
        mask = make_attention_mask(own_queries, own_keys, pattern)
        logits = jnp.where(mask[:, None], logits, MASK_VALUE)
        sink = 0.0 if pattern.has_sink else -jnp.inf
        max_logit = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=sink))
        weights = jnp.exp(logits - max_logit)
        weights /= weights.sum(-1, keepdims=True) + jnp.exp(sink - max_logit)
        return einsum("bhqk,bkhd->bqhd", weights, v).astype(v.dtype)

    if block == length:
        return attend_block(jnp.int32(0))
    starts = jnp.arange(0, padded_length, block)
    blocks = jax.lax.map(jax.checkpoint(attend_block, prevent_cse=False), starts)
    return jnp.moveaxis(blocks, 0, 1).reshape(batch, padded_length, heads, width)[:, :length]


def attend_with_splash(
    operands: Sequence[jax.Array],
    positions: tuple[Positions, Positions],
    pattern: Pattern,
    interpret: bool = False,
) -> jax.Array:
    """The TPU kernel, for contiguous positions."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    queries, keys, values = operands
    _, length, heads, width = queries.shape
    shape = round_up(length, _SPLASH_LANES), round_up(keys.shape[1], _SPLASH_LANES)
    mask: splash.Mask
    if pattern.max_distance < UNBOUNDED:
        mask = splash.LocalMask(shape, (pattern.max_distance, -pattern.min_distance), 0)
    else:
        mask = splash.FullMask(shape) if pattern.min_distance else splash.CausalMask(shape)
    # The largest power of two that divides each length.
    query_block, key_block = (min(size & -size, _MAX_SPLASH_BLOCK) for size in shape)
    blocks = splash.BlockSizes(
        block_q=query_block,
        block_kv=key_block,
        block_q_dkv=query_block,
        block_kv_dkv=key_block,
        block_q_dq=query_block,
        block_kv_dq=key_block,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
    )
    query_positions, key_positions = pad_positions(*positions, *shape)
    segments = splash.SegmentIds(query_positions.segment, key_positions.segment)
    to_heads_first = functools.partial(jnp.swapaxes, axis1=1, axis2=2)
    scaled = (queries.astype(jnp.float32) * width**-0.5).astype(queries.dtype)
    q = to_heads_first(pad_axis(scaled, 1, shape[0]))
    k, v = (to_heads_first(pad_axis(x, 1, shape[1])) for x in (keys, values))
    return to_heads_first(jax.vmap(kernel)(q, k, v, segments))[:, :length]
