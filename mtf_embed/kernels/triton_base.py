"""What the Triton kernels share."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    """A program holds `outer` rows, and loops over the other operand `inner` rows at a time."""

    outer: int
    inner: int
    num_warps: int
    num_stages: int


@functools.cache
def _import_jax_triton() -> Any:
    """It drops its NVIDIA backend without a constant that Triton 3.6 lacks and we don't use."""
    vars(importlib.import_module("triton.backends.nvidia.driver")).setdefault("TMA_TF32", None)
    return importlib.import_module("jax_triton")


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    inputs: list[jax.Array],
    outputs: list[tuple[tuple[int, ...], Any]],
    tiling: Tiling,
    **constants: Any,
) -> list[jax.Array]:
    """Calls `kernel(*inputs, *outputs, OUTER, INNER, **constants)`. Outputs start uninitialized."""
    return _import_jax_triton().triton_call(
        *inputs,
        kernel=kernel,
        name=kernel.__name__,
        grid=grid,
        out_type=[jax.ShapeDtypeStruct(*output) for output in outputs],
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        backend_options={"enable_fp_fusion": True},
        OUTER=tiling.outer,
        INNER=tiling.inner,
        **constants,
    )


@triton.jit
def matmul(x: tl.tensor, y: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + x @ y` in float32, with `x` cast to the type of `y` and no TensorFloat-32."""
    return tl.dot(x.to(y.dtype), y, total, input_precision="ieee")


@triton.jit
def locate_rows(rows: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The offsets of the first `WIDTH` elements of each of `rows`."""
    return rows.to(tl.int64)[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :]
