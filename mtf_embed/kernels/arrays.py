"""Padding and matmuls that the kernels share."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

# "cuda" is a GPU that Triton supports, and "generic" any other accelerator.
Backend = Literal["cpu", "cuda", "tpu", "generic"]

ALIGNMENT = 128  # Matmuls are fastest on multiples of this size.


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def round_up_to_power_of_two(size: int, minimum: int = 16) -> int:
    return max(1 << (size - 1).bit_length(), minimum)


def pad_axis(x: jax.Array, axis: int, size: int, value: float = 0) -> jax.Array:
    """Extends `axis` of `x` to `size` with `value`."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding, constant_values=value)


def get_precision(dtype: Any) -> jax.lax.Precision:
    """Accelerators round float32 operands to fewer bits unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def einsum(equation: str, x: jax.Array, y: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """Takes both operands in the type of `y`, and gives a result of `dtype`."""
    return jnp.einsum(
        equation,
        x.astype(y.dtype),
        y,
        precision=get_precision(y.dtype),
        preferred_element_type=dtype,
    )
