"""Multiplies each group of consecutive rows by its own matrix, at the cost of those rows alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from mtf_embed.kernels.arrays import Backend, einsum, get_precision


def multiply_groups(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, *, backend: Backend, tile_rows: int
) -> jax.Array:
    """Maps [rows, inputs] by [groups, outputs, inputs]. Rows past the last group give zeros.

    The number of rows and every group's size are multiples of `tile_rows`.
    """
    if backend == "tpu":
        return multiply_ragged(x, weights, group_sizes)
    # Elsewhere XLA expands ragged_dot to a matmul of every row with every matrix.
    return _multiply_tiles(backend, tile_rows, x, weights, jnp.cumsum(group_sizes) // tile_rows)


def multiply_ragged(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    is_used = (jnp.arange(len(x)) < group_sizes.sum())[:, None]
    x, precision = jnp.where(is_used, x, 0), get_precision(x.dtype)
    return jnp.where(is_used, jax.lax.ragged_dot(x, weights.mT, group_sizes, precision), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _multiply_tiles(
    backend: Backend, tile_rows: int, x: jax.Array, weights: jax.Array, stops: jax.Array
) -> jax.Array:
    """`stops` has the tile at which each group ends."""
    if backend == "cuda":
        from mtf_embed.kernels import triton_grouped_matmul

        return triton_grouped_matmul.multiply_tiles(x, weights, stops, tile_rows)
    tiles = x.reshape(-1, tile_rows, x.shape[1])

    def multiply_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
        product = einsum("ri,oi->ro", tiles[tile], weights[(stops <= tile).sum()])
        return output.at[tile].set(product.astype(x.dtype))

    zeros = jnp.zeros([*tiles.shape[:2], weights.shape[1]], x.dtype)
    return jax.lax.fori_loop(0, stops[-1], multiply_tile, zeros).reshape(len(x), -1)


def _compute_weight_grad(
    backend: Backend, tile_rows: int, x: jax.Array, grad: jax.Array, stops: jax.Array
) -> jax.Array:
    if backend == "cuda":
        from mtf_embed.kernels import triton_grouped_matmul

        return triton_grouped_matmul.compute_weight_grad(x, grad, stops, tile_rows)
    tiles, grad_tiles = (y.reshape(-1, tile_rows, y.shape[1]) for y in (x, grad))

    def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        product = einsum("ro,ri->oi", grad_tiles[tile], tiles[tile])
        return total.at[(stops <= tile).sum()].add(product)

    zeros = jnp.zeros([len(stops), grad.shape[1], x.shape[1]])
    return jax.lax.fori_loop(0, stops[-1], add_tile, zeros).astype(x.dtype)


def _run_forward(backend: Backend, tile_rows: int, *operands: jax.Array) -> tuple[jax.Array, Any]:
    return _multiply_tiles(backend, tile_rows, *operands), operands


def _run_backward(backend: Backend, tile_rows: int, operands: Any, grad: jax.Array) -> Any:
    x, weights, stops = operands
    x_grad = _multiply_tiles(backend, tile_rows, grad, weights.mT, stops)
    return x_grad, _compute_weight_grad(backend, tile_rows, x, grad, stops), None


_multiply_tiles.defvjp(_run_forward, _run_backward)
