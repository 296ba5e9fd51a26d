"""Communication between devices, along the named axes of the mesh."""

import jax
import jax.numpy as jnp

_REDUCTIONS = {"SUM": jax.lax.psum, "MAX": jax.lax.pmax, "MIN": jax.lax.pmin}
# A longer sum of bfloat16 values would lose its small terms.
_MAX_BFLOAT16_GROUP_SIZE = 8


def get_axis_index(*, axes: list[str]) -> jax.Array:
    return jax.lax.axis_index(tuple(axes)) if axes else jnp.int32(0)


def all_reduce(x: jax.Array, *, axes: list[str], reduction: str) -> jax.Array:
    if not axes:
        return x
    needs_float32 = x.dtype == jnp.bfloat16 and (
        jax.lax.axis_size(tuple(axes)) > _MAX_BFLOAT16_GROUP_SIZE
    )
    operand = x.astype(jnp.float32) if needs_float32 else x
    return _REDUCTIONS[reduction](operand, tuple(axes)).astype(x.dtype)


def all_gather(x: jax.Array, *, axis: str, concat_axis: int) -> jax.Array:
    return jax.lax.all_gather(x, axis, axis=concat_axis, tiled=True)


def all_to_all(x: jax.Array, *, axis: str, split_axis: int, concat_axis: int) -> jax.Array:
    return jax.lax.all_to_all(x, axis, split_axis, concat_axis, tiled=True)


def permute(x: jax.Array, *, axis: str, sources: list[int | None]) -> jax.Array:
    """Device i receives from device `sources[i]`, or zeros for None."""
    pairs = [(source, target) for target, source in enumerate(sources) if source is not None]
    return jax.lax.ppermute(x, axis, pairs) if pairs else jnp.zeros_like(x)
