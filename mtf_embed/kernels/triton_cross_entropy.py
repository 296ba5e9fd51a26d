"""The GPU kernels of the cross-entropy. Each leaves out a token's label and the table's padding.

A tail's softmax has the form of flash attention, with the table as both keys and values. Its
kernels read the number of tokens on the device, and stop there.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtf_embed.kernels import triton_base
from mtf_embed.kernels.arrays import ALIGNMENT, pad_axis, round_up, round_up_to_power_of_two
from mtf_embed.kernels.triton_base import LOG2_E, Tiling, locate_rows, matmul

# By the bytes of a table's row: for the pass over tokens, and for the pass over the table.
TILINGS = {
    128: (Tiling(128, 128, 8, 3), Tiling(128, 64, 4, 3)),
    256: (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3)),
    512: (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2)),
}
FLOAT32_TILINGS = Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)
# A tail has few tokens, so its table is split until there are this many programs.
PROGRAM_COUNT = 528
MAX_ROW_CHUNK = 4096


@triton.jit
def _compute_logits(
    hidden: tl.tensor, vectors: tl.tensor, rows: tl.tensor, label: tl.tensor, row_count: tl.tensor
) -> tl.tensor:
    is_other = (rows[None, :] != label[:, None]) & (rows[None, :] < row_count)
    return tl.where(is_other, matmul(hidden, vectors.T), -float("inf"))


@triton.jit
def _count_splits(counts: tl.tensor, OUTER: tl.constexpr, PROGRAMS: tl.constexpr) -> tl.tuple:
    """The blocks of tokens, and the programs that share each."""
    blocks = tl.cdiv(tl.load(counts + 1), OUTER)
    return blocks, PROGRAMS // tl.maximum(blocks, 8)


@triton.jit
def flash_softmax(
    hidden: tl.tensor,
    table: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    expected_rows: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    HAS_GRADIENTS: tl.constexpr,
) -> None:
    """One block of tokens against one split of the table."""
    program, row_count = tl.program_id(0), tl.load(counts)
    blocks, splits = _count_splits(counts, OUTER, PROGRAMS)
    if program < blocks * splits:
        tokens = program // splits * OUTER + tl.arange(0, OUTER)
        own, label = tl.load(hidden + locate_rows(tokens, WIDTH, WIDTH)), tl.load(labels + tokens)
        span = tl.cdiv(row_count, splits * INNER) * INNER
        first = program % splits * span
        max_logit, sum_exp = tl.full([OUTER], -1e30, tl.float32), tl.zeros([OUTER], tl.float32)
        total = tl.zeros([OUTER, WIDTH], tl.float32)
        for start in range(first, tl.minimum(first + span, row_count), INNER):
            rows = start + tl.arange(0, INNER)
            vectors = tl.load(table + locate_rows(rows, WIDTH, WIDTH))
            logits = _compute_logits(own, vectors, rows, label, row_count)
            new_max = tl.maximum(max_logit, tl.max(logits, 1))
            exponentials = tl.exp2(logits * LOG2_E - (new_max * LOG2_E)[:, None])
            rescale, max_logit = tl.exp(max_logit - new_max), new_max
            sum_exp = sum_exp * rescale + tl.sum(exponentials, 1)
            if HAS_GRADIENTS:
                total = matmul(exponentials, vectors, total * rescale[:, None])
        slots = program * OUTER + tl.arange(0, OUTER)
        tl.store(max_logits + slots, max_logit)
        tl.store(sum_exps + slots, sum_exp)
        if HAS_GRADIENTS:
            tl.store(expected_rows + locate_rows(slots, WIDTH, WIDTH), total)


@triton.jit
def merge_softmax_splits(
    split_max_logits: tl.tensor,
    split_sum_exps: tl.tensor,
    split_expected_rows: tl.tensor,
    counts: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    expected_rows: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    HAS_GRADIENTS: tl.constexpr,
) -> None:
    """For `INNER` tokens of a block of `OUTER`. The blocks past the last token get zeros."""
    first = tl.program_id(0) * INNER
    block, tokens = first // OUTER, first + tl.arange(0, INNER)
    blocks, splits = _count_splits(counts, OUTER, PROGRAMS)
    max_logit = tl.zeros([INNER], tl.float32) + tl.where(block < blocks, -1e30, 0.0)
    sum_exp, total = tl.zeros([INNER], tl.float32), tl.zeros([INNER, WIDTH], tl.float32)
    for split in range(tl.where(block < blocks, splits, 0)):
        slots = (block * splits + split) * OUTER + tokens % OUTER
        split_max = tl.load(split_max_logits + slots)
        new_max = tl.maximum(max_logit, split_max)
        old, new, max_logit = tl.exp(max_logit - new_max), tl.exp(split_max - new_max), new_max
        sum_exp = old * sum_exp + new * tl.load(split_sum_exps + slots)
        if HAS_GRADIENTS:
            part = tl.load(split_expected_rows + locate_rows(slots, WIDTH, WIDTH))
            total = old[:, None] * total + new[:, None] * part
    tl.store(max_logits + tokens, max_logit)
    tl.store(sum_exps + tokens, sum_exp)
    if HAS_GRADIENTS:
        tl.store(expected_rows + locate_rows(tokens, WIDTH, WIDTH), total)


@triton.jit
def flash_softmax_table_grad(
    hidden: tl.tensor,
    table: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    max_logits: tl.tensor,
    weighted_hidden: tl.tensor,
    table_grad: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One block of the table against every token."""
    rows = tl.program_id(0) * OUTER + tl.arange(0, OUTER)
    vectors = tl.load(table + locate_rows(rows, WIDTH, WIDTH))
    total = tl.zeros([OUTER, WIDTH], tl.float32)
    for start in range(0, tl.load(counts + 1), INNER):
        tokens = start + tl.arange(0, INNER)
        offsets = locate_rows(tokens, WIDTH, WIDTH)
        logits = matmul(vectors, tl.load(hidden + offsets).T)
        exponentials = tl.exp2(logits * LOG2_E - (tl.load(max_logits + tokens) * LOG2_E)[None, :])
        is_other = rows[:, None] != tl.load(labels + tokens)[None, :]
        total = matmul(
            tl.where(is_other, exponentials, 0.0), tl.load(weighted_hidden + offsets), total
        )
    total = tl.where(rows[:, None] < tl.load(counts), total, 0.0)
    tl.store(table_grad + locate_rows(rows, WIDTH, WIDTH), total)


@triton.jit
def exponentiate_rows(
    logits: tl.tensor,
    labels: tl.tensor,
    counts: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    exponentials: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_GRADIENTS: tl.constexpr,
) -> None:
    """Two passes over one token's logits, the second of which reads them from the cache."""
    token = tl.program_id(0)
    first, label, row_count = token.to(tl.int64) * ROWS, tl.load(labels + token), tl.load(counts)
    maxima = tl.full([INNER], -1e30, tl.float32)
    for start in range(0, ROWS, INNER):
        rows = start + tl.arange(0, INNER)
        chunk = tl.load(logits + first + rows, rows < ROWS).to(tl.float32)
        maxima = tl.maximum(maxima, tl.where(rows < row_count, chunk, -1e30))
    max_logit, sums = tl.max(maxima), tl.zeros([INNER], tl.float32)
    for start in range(0, ROWS, INNER):
        rows = start + tl.arange(0, INNER)
        chunk = tl.load(logits + first + rows, rows < ROWS).to(tl.float32)
        chunk = tl.where((rows < row_count) & (rows != label), tl.exp(chunk - max_logit), 0.0)
        sums += chunk
        if HAS_GRADIENTS:
            tl.store(exponentials + first + rows, chunk, rows < ROWS)
    tl.store(max_logits + token, max_logit)
    tl.store(sum_exps + token, tl.sum(sums))


def exponentiate(
    logits: jax.Array, labels: jax.Array, row_count: jax.Array, has_gradients: bool
) -> list[jax.Array]:
    """Each token's largest logit and sum of exponentials and, for gradients, the exponentials."""
    token_count, rows = logits.shape
    statistic = (token_count,), jnp.float32
    return triton_base.launch(
        exponentiate_rows,
        (token_count,),
        [logits, labels, row_count[None]],
        [statistic, statistic, (logits.shape if has_gradients else (1,), logits.dtype)],
        Tiling(1, min(round_up_to_power_of_two(rows), MAX_ROW_CHUNK), 8, 1),
        ROWS=rows,
        HAS_GRADIENTS=has_gradients,
    )


def compute_flash_softmax(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    row_count: jax.Array,
    token_count: jax.Array,
    has_gradients: bool,
) -> tuple[jax.Array, jax.Array, Callable[[jax.Array], tuple[jax.Array, jax.Array]]]:
    """A `PartialSoftmax` of the first `token_count` tokens, with no logit stored."""
    size, width = hidden.shape
    capacity, padded_width = round_up(size, ALIGNMENT), round_up_to_power_of_two(width)
    hidden = pad_axis(pad_axis(hidden, 0, capacity), 1, padded_width)
    counts = jnp.stack([row_count, token_count])
    inputs = [hidden, pad_axis(table, 1, padded_width), pad_axis(labels, 0, capacity), counts]
    by_token, by_row = FLOAT32_TILINGS
    if table.dtype != jnp.float32:
        by_token, by_row = TILINGS[max(padded_width * table.itemsize, min(TILINGS))]
    programs = max(PROGRAM_COUNT, capacity // by_token.outer)
    constants = {"WIDTH": padded_width, "PROGRAMS": programs, "HAS_GRADIENTS": has_gradients}

    def describe_outputs(count: int) -> list:
        shapes = (count,), (count,), (count if has_gradients else 1, padded_width)
        return [(shape, jnp.float32) for shape in shapes]

    outputs = describe_outputs(programs * by_token.outer)
    splits = triton_base.launch(flash_softmax, (programs,), inputs, outputs, by_token, **constants)
    merging = Tiling(by_token.outer, 16, 4, 1)
    max_logit, sum_exp, expected_rows = triton_base.launch(
        merge_softmax_splits,
        (capacity // merging.inner,),
        [*splits, counts],
        describe_outputs(capacity),
        merging,
        **constants,
    )

    def compute_gradients(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        weighted = (pad_axis(factor, 0, capacity)[:, None] * hidden).astype(hidden.dtype)
        (table_grad,) = triton_base.launch(
            flash_softmax_table_grad,
            (len(table) // by_row.outer,),
            [*inputs, max_logit, weighted],
            [((len(table), padded_width), jnp.float32)],
            by_row,
            WIDTH=padded_width,
        )
        return factor[:, None] * expected_rows[:size, :width], table_grad[:, :width]

    return max_logit[:size], sum_exp[:size], compute_gradients
