"""Softmax cross-entropy against a table, with its gradients, without a tokens x table tensor.

The label's own term is kept apart from those of the other rows, in float32, so that nothing cancels
in bfloat16 when the label is nearly certain.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mtf_embed.kernels import MASK_VALUE
from mtf_embed.kernels.arrays import ALIGNMENT, Backend, einsum, pad_axis, round_up
from mtf_embed.kernels.collectives import all_reduce

# The most logits held at once.
MAX_BLOCK_ELEMENTS = {"cpu": 2**24, "cuda": 3 * 2**28, "tpu": 2**27, "generic": 2**27}
# A tail pays for whole blocks.
MAX_SPARSE_BLOCK_TOKENS = {"cpu": 128, "cuda": 2048, "tpu": 1024, "generic": 1024}

_MAX_FLASH_ROW_BYTES = 512


class PartialSoftmax(NamedTuple):
    """Each token's softmax over this device's rows other than its label, before normalization."""

    max_logit: jax.Array
    sum_exp: jax.Array  # Of exp(logit - max_logit).
    # Maps a factor for each token to the gradients of sum(factor * sum_exp), at a fixed max_logit,
    # for the hidden states and for the table.
    compute_gradients: Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def compute_cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    row_count: jax.Array,
    *,
    backend: Backend,
    scale: float,
    row_axes: list[str],
    token_axes: list[str],
    is_sparse: bool,
    has_gradients: bool,
) -> list[jax.Array]:
    """Each token's loss and, with `has_gradients`, the gradients of their sum.

    Args:
      hidden: [tokens, width].
      table: this device's rows, of which the first `row_count` are not padding.
      labels: counted from this device's first row.
      weights: [3, tokens]. A loss is w0 * (log Z - label's logit) + w1 * log Z + w2 * (log Z)^2.
      row_axes, token_axes: the mesh axes that shard the table and the tokens.
      is_sparse: most tokens have zero weights, so the others are gathered first.
    """
    (token_count, width), table_rows = hidden.shape, len(table)
    row_count = jnp.minimum(row_count, table_rows)
    table = pad_axis(table, 0, round_up(table_rows, ALIGNMENT))
    hidden = (hidden.astype(jnp.float32) * scale).astype(hidden.dtype)
    is_flash = backend == "cuda" and is_sparse and width * table.itemsize <= _MAX_FLASH_ROW_BYTES

    max_tokens = max(MAX_BLOCK_ELEMENTS[backend] // len(table), ALIGNMENT)
    if is_sparse:
        max_tokens = token_count if is_flash else min(max_tokens, MAX_SPARSE_BLOCK_TOKENS[backend])
    block_count = -(-token_count // max_tokens)
    block = min(round_up(-(-token_count // block_count), ALIGNMENT), token_count)
    capacity, active_count = block_count * block, jnp.int32(token_count)
    tokens = [hidden, labels, weights.T]
    if is_sparse:
        is_active = (weights != 0).any(0)
        slots = jnp.where(is_active, jnp.cumsum(is_active) - 1, capacity)
        order = jnp.full(capacity, token_count).at[slots].set(jnp.arange(token_count), mode="drop")
        tokens, active_count = [_gather_rows(x, order) for x in tokens], is_active.sum()
    else:
        tokens = [pad_axis(x, 0, capacity) for x in tokens]

    def process_block(hidden: jax.Array, labels: jax.Array, weights: jax.Array) -> list[jax.Array]:
        labels = jnp.where((labels >= 0) & (labels < row_count), labels, len(table))
        if is_flash:
            from mtf_embed.kernels.triton_cross_entropy import compute_flash_softmax

            others = PartialSoftmax(
                *compute_flash_softmax(
                    hidden, table, labels, row_count, active_count, has_gradients
                )
            )
        else:
            others = _compute_stored_softmax(
                hidden, table, labels, row_count, backend, has_gradients
            )
        return _add_label_terms(others, hidden, table, labels, weights, row_axes, has_gradients)

    def accumulate(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        start = index * block
        results = process_block(*(jax.lax.dynamic_slice_in_dim(x, start, block) for x in tokens))
        per_token = [
            jax.lax.dynamic_update_slice_in_dim(total, result, start, 0)
            for total, result in zip(totals[:2], results, strict=False)
        ]
        return per_token + [total + results[2] for total in totals[2:]]

    if block_count == 1:
        results = process_block(*tokens)
    else:
        stop: jax.Array | int = block_count
        if is_sparse:
            # Devices that share a collective must loop together.
            axes = token_axes if row_axes else []
            stop = -(-all_reduce(active_count, axes=axes, reduction="MAX") // block)
        zeros = [jnp.zeros(capacity), jnp.zeros_like(tokens[0]), jnp.zeros(table.shape)]
        results = jax.lax.fori_loop(0, stop, accumulate, zeros if has_gradients else zeros[:1])
    losses, *grads = [_gather_rows(x, slots) if is_sparse else x[:token_count] for x in results[:2]]
    return [losses, grads[0] * scale, results[2][:table_rows]] if has_gradients else [losses]


def _gather_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """An index past the end gives zeros."""
    return x.at[index].get(mode="fill", fill_value=0)


def _compute_stored_softmax(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    row_count: jax.Array,
    backend: Backend,
    has_gradients: bool,
) -> PartialSoftmax:
    """Three library matmuls around one pass over the block's logits."""
    logits = einsum("tw,rw->tr", hidden, table, table.dtype)
    if backend == "cuda":
        from mtf_embed.kernels.triton_cross_entropy import exponentiate

        max_logit, sum_exp, exponentials = exponentiate(logits, labels, row_count, has_gradients)
    else:
        row = jnp.arange(len(table))
        is_other = (row < row_count) & (row != labels[:, None])
        masked = jnp.where(is_other, logits.astype(jnp.float32), -jnp.inf)
        max_logit = masked.max(1, initial=MASK_VALUE)
        exponentials = jnp.exp(masked - max_logit[:, None])
        sum_exp, exponentials = exponentials.sum(1), exponentials.astype(table.dtype)

    def compute_gradients(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        expected_rows = einsum("tr,rw->tw", exponentials, table)
        table_grad = einsum("tw,tr->rw", factor[:, None] * hidden, exponentials)
        return factor[:, None] * expected_rows, table_grad

    return PartialSoftmax(max_logit, sum_exp, compute_gradients)


def _add_label_terms(
    others: PartialSoftmax,
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    row_axes: list[str],
    has_gradients: bool,
) -> list[jax.Array]:
    """The losses and gradients. A label that another device holds is past the table's end."""
    label_weight, smoothing_weight, z_weight = weights.T
    label_rows, has_label = _gather_rows(table, labels).astype(jnp.float32), labels < len(table)
    label_logit = (label_rows * hidden).sum(1)
    max_logit = jnp.maximum(others.max_logit, jnp.where(has_label, label_logit, MASK_VALUE))
    max_logit = all_reduce(max_logit, axes=row_axes, reduction="MAX")
    rescale = jnp.exp(others.max_logit - max_logit)
    label_exp = jnp.where(has_label, jnp.exp(label_logit - max_logit), 0)
    sums = jnp.stack([others.sum_exp * rescale + label_exp, label_logit])
    sum_exp, label_logit = all_reduce(sums, axes=row_axes, reduction="SUM")
    sum_exp = jnp.maximum(sum_exp, 1)  # It is less only for padding, whose weights are zero.
    log_z = max_logit + jnp.log(sum_exp)
    losses = label_weight * (max_logit - label_logit + jnp.log(sum_exp))
    losses += (smoothing_weight + z_weight * log_z) * log_z
    if not has_gradients:
        return [losses]
    factor = (label_weight + smoothing_weight + 2 * z_weight * log_z) / sum_exp
    label_grad = (factor * label_exp - label_weight)[:, None]
    hidden_grad, table_grad = others.compute_gradients(factor * rescale)
    # Tokens without a gradient would all contend for one row.
    targets = jnp.where(label_grad[:, 0] != 0, labels, len(table))
    table_grad = table_grad.at[targets].add(label_grad * hidden, mode="drop")
    return [losses, (hidden_grad + label_grad * label_rows).astype(hidden.dtype), table_grad]
