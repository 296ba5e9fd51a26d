"""The GPU kernels of the grouped matmul, in which each tile of rows belongs to one group."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from mtf_embed.kernels import triton_base
from mtf_embed.kernels.triton_base import Tiling, matmul

TILING, FLOAT32_TILING = Tiling(128, 64, 4, 3), Tiling(32, 32, 4, 1)


@triton.jit
def _load_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    return tl.load(matrix + offsets, columns[None, :] < COLUMNS, 0.0)


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    output: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    column_blocks: tl.constexpr = (OUTPUTS + OUTER - 1) // OUTER
    tile = tl.program_id(0) // column_blocks
    columns = tl.program_id(0) % column_blocks * OUTER + tl.arange(0, OUTER)
    rows, group = tile * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.load(groups + tile)
    total = tl.zeros([TILE_ROWS, OUTER], tl.float32)
    for start in range(0, tl.where(group < GROUPS, INPUTS, 0), INNER):
        inputs = start + tl.arange(0, INNER)
        matrix = _load_tile(weights, group * OUTPUTS + columns % OUTPUTS, inputs, INPUTS)
        total = matmul(_load_tile(x, rows, inputs, INPUTS), matrix.T, total)
    offsets = rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    tl.store(output + offsets, total, columns[None, :] < OUTPUTS)


@triton.jit
def grouped_matmul_weight_grad(
    x: tl.tensor,
    grad: tl.tensor,
    bounds: tl.tensor,
    weight_grad: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    inputs = tl.program_id(0) * OUTER + tl.arange(0, OUTER)
    outputs, group = tl.program_id(1) * OUTER + tl.arange(0, OUTER), tl.program_id(2)
    total = tl.zeros([OUTER, OUTER], tl.float32)
    for start in range(tl.load(bounds + group), tl.load(bounds + group + 1), INNER):
        rows = start + tl.arange(0, INNER)
        own_grad = _load_tile(grad, rows, outputs, OUTPUTS)
        total = matmul(own_grad.T, _load_tile(x, rows, inputs, INPUTS), total)
    offsets = (group * OUTPUTS + outputs).to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    tl.store(
        weight_grad + offsets, total, (outputs[:, None] < OUTPUTS) & (inputs[None, :] < INPUTS)
    )


def _choose_tiling(x: jax.Array) -> Tiling:
    return FLOAT32_TILING if x.dtype == jnp.float32 else TILING


def multiply_tiles(x: jax.Array, weights: jax.Array, stops: jax.Array, tile_rows: int) -> jax.Array:
    (group_count, outputs, inputs), tiling = weights.shape, _choose_tiling(x)
    groups = (stops <= jnp.arange(len(x) // tile_rows)[:, None]).sum(1)
    return triton_base.launch(
        grouped_matmul,
        (len(groups) * -(-outputs // tiling.outer),),
        [x, weights, groups],
        [((len(x), outputs), x.dtype)],
        tiling,
        TILE_ROWS=tile_rows,
        GROUPS=group_count,
        INPUTS=inputs,
        OUTPUTS=outputs,
    )[0]


def compute_weight_grad(
    x: jax.Array, grad: jax.Array, stops: jax.Array, tile_rows: int
) -> jax.Array:
    inputs, outputs, tiling = x.shape[1], grad.shape[1], _choose_tiling(x)
    return triton_base.launch(
        grouped_matmul_weight_grad,
        (-(-inputs // tiling.outer), -(-outputs // tiling.outer), len(stops)),
        [x, grad, jnp.pad(stops, (1, 0)) * tile_rows],
        [((len(stops), outputs, inputs), x.dtype)],
        tiling._replace(inner=min(tiling.inner, tile_rows)),
        INPUTS=inputs,
        OUTPUTS=outputs,
    )[0]
