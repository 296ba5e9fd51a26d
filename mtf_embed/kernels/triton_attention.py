"""Flash attention (Dao 2023) for any positions: windows, packed examples and pooled blocks.

Each block visits only the blocks that its positions can attend to, and builds a mask only for those
that it attends to in part. No kernel uses atomics.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtf_embed.kernels import triton_base
from mtf_embed.kernels.arrays import pad_axis, round_up, round_up_to_power_of_two
from mtf_embed.kernels.attention_mask import Pattern, Positions, classify_blocks, pad_positions
from mtf_embed.kernels.triton_base import LOG2_E, Tiling, locate_rows, matmul

_LENGTH_MULTIPLE = 128
# For the output, the queries' gradient, and the gradients of the keys and values.
TILINGS = Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)
WIDE_TILINGS = Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)
FLOAT32_TILINGS = (Tiling(32, 32, 4, 1),) * 3


@triton.jit
def _locate_program(
    ranges: tl.tensor, HEADS: tl.constexpr, LENGTH: tl.constexpr, OUTER: tl.constexpr
) -> tl.tuple:
    """The program's row of the batch, its head, its positions and its range of inner blocks."""
    blocks: tl.constexpr = LENGTH // OUTER
    program = tl.program_id(0)
    block, head, row = program % blocks, program // blocks % HEADS, program // blocks // HEADS
    ranges += (row * blocks + block) * 4
    bounds = tl.load(ranges), tl.load(ranges + 1), tl.load(ranges + 2), tl.load(ranges + 3)
    return row, head, block * OUTER + tl.arange(0, OUTER), bounds


@triton.jit
def _count_blocks(bounds: tl.tuple, IS_MASKED: tl.constexpr) -> tl.tensor:
    start, unmasked_start, unmasked_stop, stop = bounds
    count = unmasked_stop - unmasked_start
    if IS_MASKED:
        count = stop - start - count
    return count


@triton.jit
def _locate_block(
    bounds: tl.tuple, step: tl.tensor, IS_MASKED: tl.constexpr, INNER: tl.constexpr
) -> tl.tensor:
    """The positions of the masked or unmasked inner block number `step`."""
    start, unmasked_start, unmasked_stop, _ = bounds
    if IS_MASKED:
        block = start + step
        block += tl.where(block >= unmasked_start, unmasked_stop - unmasked_start, 0)
    else:
        block = unmasked_start + step
    return block * INNER + tl.arange(0, INNER)


@triton.jit
def _mask_logits(
    logits: tl.tensor,
    positions: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    MIN_DISTANCE: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
) -> tl.tensor:
    """`query` and `key` are offsets into `positions` that broadcast to the logits."""
    query_index, query_segment, key_index, key_segment = positions
    distance = tl.load(query_index + query) - tl.load(key_index + key)
    mask = tl.load(query_segment + query) == tl.load(key_segment + key)
    mask &= (distance >= MIN_DISTANCE) & (distance <= MAX_DISTANCE)
    return tl.where(mask, logits, -float("inf"))


@triton.jit
def flash_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_index: tl.tensor,
    query_segment: tl.tensor,
    key_index: tl.tensor,
    key_segment: tl.tensor,
    ranges: tl.tensor,
    output: tl.tensor,
    log2_sums: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    MIN_DISTANCE: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    HAS_SINK: tl.constexpr,
) -> None:
    row, head, own, bounds = _locate_program(ranges, HEADS, QUERIES, OUTER)
    positions = query_index, query_segment, key_index, key_segment
    query = row * QUERIES + own
    offsets = locate_rows(query, HEADS * WIDTH, WIDTH) + head * WIDTH
    q = tl.load(queries + offsets)
    max_logit = tl.full([OUTER], 0.0 if HAS_SINK else -1e30, tl.float32)
    sum_exp = tl.full([OUTER], 1.0 if HAS_SINK else 0.0, tl.float32)
    total = tl.zeros([OUTER, WIDTH], tl.float32)
    for is_masked in tl.static_range(2):
        for step in range(_count_blocks(bounds, is_masked)):
            key = row * KEYS + _locate_block(bounds, step, is_masked, INNER)
            key_offsets = locate_rows(key, HEADS * WIDTH, WIDTH) + head * WIDTH
            logits = matmul(q, tl.load(keys + key_offsets).T)
            if is_masked:
                logits = _mask_logits(
                    logits, positions, query[:, None], key[None, :], MIN_DISTANCE, MAX_DISTANCE
                )
            new_max = tl.maximum(max_logit, tl.max(logits, 1) * (SCALE * LOG2_E))
            weights = tl.exp2(logits * (SCALE * LOG2_E) - new_max[:, None])
            rescale, max_logit = tl.exp2(max_logit - new_max), new_max
            sum_exp = sum_exp * rescale + tl.sum(weights, 1)
            total = matmul(weights, tl.load(values + key_offsets), total * rescale[:, None])
    sum_exp = tl.where(sum_exp == 0, 1.0, sum_exp)
    tl.store(output + offsets, total / sum_exp[:, None])
    tl.store(log2_sums + (row * HEADS + head) * QUERIES + own, max_logit + tl.log2(sum_exp))


@triton.jit
def flash_attention_query_grad(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_index: tl.tensor,
    query_segment: tl.tensor,
    key_index: tl.tensor,
    key_segment: tl.tensor,
    ranges: tl.tensor,
    output_grad: tl.tensor,
    log2_sums: tl.tensor,
    output: tl.tensor,
    query_grad: tl.tensor,
    deltas: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    MIN_DISTANCE: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
) -> None:
    """Also writes `deltas`, each output's dot product with its gradient."""
    row, head, own, bounds = _locate_program(ranges, HEADS, QUERIES, OUTER)
    positions = query_index, query_segment, key_index, key_segment
    query, statistic = row * QUERIES + own, (row * HEADS + head) * QUERIES + own
    offsets = locate_rows(query, HEADS * WIDTH, WIDTH) + head * WIDTH
    q, grad = tl.load(queries + offsets), tl.load(output_grad + offsets)
    delta = tl.sum(grad.to(tl.float32) * tl.load(output + offsets).to(tl.float32), 1)
    tl.store(deltas + statistic, delta)
    log2_sum = tl.load(log2_sums + statistic)
    total = tl.zeros([OUTER, WIDTH], tl.float32)
    for is_masked in tl.static_range(2):
        for step in range(_count_blocks(bounds, is_masked)):
            key = row * KEYS + _locate_block(bounds, step, is_masked, INNER)
            key_offsets = locate_rows(key, HEADS * WIDTH, WIDTH) + head * WIDTH
            k, v = tl.load(keys + key_offsets), tl.load(values + key_offsets)
            logits = matmul(q, k.T)
            if is_masked:
                logits = _mask_logits(
                    logits, positions, query[:, None], key[None, :], MIN_DISTANCE, MAX_DISTANCE
                )
            weights = tl.exp2(logits * (SCALE * LOG2_E) - log2_sum[:, None])
            total = matmul(weights * (matmul(grad, v.T) - delta[:, None]), k, total)
    tl.store(query_grad + offsets, total * SCALE)


@triton.jit
def flash_attention_key_value_grads(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_index: tl.tensor,
    query_segment: tl.tensor,
    key_index: tl.tensor,
    key_segment: tl.tensor,
    ranges: tl.tensor,
    output_grad: tl.tensor,
    log2_sums: tl.tensor,
    deltas: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    MIN_DISTANCE: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
) -> None:
    row, head, own, bounds = _locate_program(ranges, HEADS, KEYS, OUTER)
    positions = query_index, query_segment, key_index, key_segment
    key = row * KEYS + own
    offsets = locate_rows(key, HEADS * WIDTH, WIDTH) + head * WIDTH
    k, v = tl.load(keys + offsets), tl.load(values + offsets)
    key_total = tl.zeros([OUTER, WIDTH], tl.float32)
    value_total = tl.zeros([OUTER, WIDTH], tl.float32)
    for is_masked in tl.static_range(2):
        for step in range(_count_blocks(bounds, is_masked)):
            other = _locate_block(bounds, step, is_masked, INNER)
            query, statistic = row * QUERIES + other, (row * HEADS + head) * QUERIES + other
            query_offsets = locate_rows(query, HEADS * WIDTH, WIDTH) + head * WIDTH
            q, grad = tl.load(queries + query_offsets), tl.load(output_grad + query_offsets)
            logits = matmul(k, q.T)
            if is_masked:
                logits = _mask_logits(
                    logits, positions, query[None, :], key[:, None], MIN_DISTANCE, MAX_DISTANCE
                )
            weights = tl.exp2(logits * (SCALE * LOG2_E) - tl.load(log2_sums + statistic)[None, :])
            value_total = matmul(weights, grad, value_total)
            weight_grad = matmul(v, grad.T) - tl.load(deltas + statistic)[None, :]
            key_total = matmul(weights * weight_grad, q, key_total)
    tl.store(key_grad + offsets, key_total * SCALE)
    tl.store(value_grad + offsets, value_total)


def attend(
    operands: Sequence[jax.Array],
    positions: tuple[Positions, Positions],
    pattern: Pattern,
) -> jax.Array:
    _, length, _, width = operands[0].shape
    lengths = [round_up(x.shape[1], _LENGTH_MULTIPLE) for x in operands]
    padded = [
        pad_axis(pad_axis(x, 1, size), 3, round_up_to_power_of_two(width))
        for x, size in zip(operands, lengths, strict=True)
    ]
    positions = pad_positions(*positions, *lengths[:2])
    return _attend_padded(pattern, width**-0.5, padded, positions)[:, :length, :, :width]


def _find_block_ranges(has_any: jax.Array, has_all: jax.Array) -> jax.Array:
    """Each outer block's range of inner blocks, and within it a range that needs no mask."""
    count = has_any.shape[-1]
    block = jnp.arange(count)
    stop = jnp.where(has_any, block + 1, 0).max(-1, keepdims=True)
    start = jnp.where(has_any, block, stop).min(-1, keepdims=True)
    unmasked_start = jnp.where(has_all, block, stop).min(-1, keepdims=True)
    is_past = ~has_all & (block >= unmasked_start)
    unmasked_stop = jnp.minimum(jnp.where(is_past, block, count).min(-1, keepdims=True), stop)
    return jnp.concatenate([start, unmasked_start, unmasked_stop, stop], -1)


def _launch(
    kernel: Any,
    pattern: Pattern,
    scale: float,
    operands: list[jax.Array],
    positions: tuple[Positions, Positions],
    more_inputs: list[jax.Array],
    **constants: Any,
) -> list[jax.Array]:
    queries, keys, _ = operands
    batch, length, heads, width = queries.shape
    tilings = WIDE_TILINGS if width > 64 else TILINGS
    kernels = flash_attention, flash_attention_query_grad, flash_attention_key_value_grads
    tiling = (FLOAT32_TILINGS if queries.dtype == jnp.float32 else tilings)[kernels.index(kernel)]
    outputs: list[Any]
    if kernel is flash_attention_key_value_grads:
        flags = classify_blocks(*positions, pattern, tiling.inner, tiling.outer)
        ranges, outputs = _find_block_ranges(*(x.mT for x in flags)), [(keys.shape, keys.dtype)] * 2
    else:
        ranges = _find_block_ranges(*classify_blocks(*positions, pattern, *tiling[:2]))
        outputs = [(queries.shape, queries.dtype), ((batch, heads, length), jnp.float32)]
    return triton_base.launch(
        kernel,
        (batch * heads * ranges.shape[1],),
        [*operands, *positions[0], *positions[1], ranges, *more_inputs],
        outputs,
        tiling,
        HEADS=heads,
        QUERIES=length,
        KEYS=keys.shape[1],
        WIDTH=width,
        SCALE=scale,
        MIN_DISTANCE=pattern.min_distance,
        MAX_DISTANCE=pattern.max_distance,
        **constants,
    )


def _run_forward(
    pattern: Pattern, scale: float, operands: list[jax.Array], positions: Any
) -> tuple[jax.Array, Any]:
    output, log2_sums = _launch(
        flash_attention, pattern, scale, operands, positions, [], HAS_SINK=pattern.has_sink
    )
    return output, (operands, positions, output, log2_sums)


def _run_backward(pattern: Pattern, scale: float, residuals: Any, grad: jax.Array) -> Any:
    operands, positions, output, log2_sums = residuals
    common = pattern, scale, operands, positions
    query_grad, deltas = _launch(flash_attention_query_grad, *common, [grad, log2_sums, output])
    other_grads = _launch(flash_attention_key_value_grads, *common, [grad, log2_sums, deltas])
    return [query_grad, *other_grads], None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_padded(
    pattern: Pattern, scale: float, operands: list[jax.Array], positions: Any
) -> jax.Array:
    return _run_forward(pattern, scale, operands, positions)[0]


_attend_padded.defvjp(_run_forward, _run_backward)
