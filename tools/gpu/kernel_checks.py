"""Compares each fused kernel's values and gradients with float64 PyTorch, on any backend."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from mtf_embed.kernels.attention import attend
from mtf_embed.kernels.cross_entropy import compute_cross_entropy
from mtf_embed.kernels.grouped_matmul import multiply_groups

TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}  # Of the error's norm, relative to the result's.


class Case(NamedTuple):
    run_kernel: Callable[..., list[jax.Array]]  # Maps `operands` and a backend to the results.
    operands: list[np.ndarray]
    compute_expected: Callable[..., list[torch.Tensor]]


def _sample(seed: int, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape) for shape in shapes]


def _make_differentiable_case(
    kernel: Callable[..., jax.Array],
    reference: Callable[..., torch.Tensor],
    operands: list[np.ndarray],
    output_grad: np.ndarray,
) -> Case:
    def run_kernel(grad: jax.Array, *operands: jax.Array, backend: str) -> list[jax.Array]:
        output, pullback = jax.vjp(functools.partial(kernel, backend=backend), *operands)
        return [jnp.where(grad != 0, output, 0), *pullback(grad)]

    def compute_expected(grad: torch.Tensor, *operands: torch.Tensor) -> list[torch.Tensor]:
        output = reference(*operands)
        return [output * (grad != 0), *torch.autograd.grad(output, operands, grad)]

    return Case(run_kernel, [output_grad, *operands], compute_expected)


def make_attention_case(
    length: int = 200,
    key_length: int | None = None,
    width: int = 24,
    is_causal: bool = True,
    window: int | None = None,
    factor: int = 1,
    has_segments: bool = False,
    has_bias: bool = False,
) -> Case:
    """With a `factor`, each key stands for that many positions, and the last keys are empty."""
    key_length, batch, heads = key_length or length // factor + (factor > 1) * 3, 2, 2
    query_index, key_index = (np.indices([batch, n], np.int32)[1] for n in (length, key_length))
    key_index = key_index * factor + factor - 1
    if factor > 1:
        key_index[key_index >= length] = -1
    cuts = np.array([[0.1, 0.8], [0.5, 0.55]]) if has_segments else np.ones([batch, 2])
    query_segment, key_segment = (
        (index[..., None] >= cuts[:, None] * size).sum(-1, np.int32)
        for index, size in [(query_index, length), (key_index, key_index.max() + 1)]
    )
    distance = query_index[:, :, None] - key_index[:, None]
    mask = (query_segment[:, :, None] == key_segment[:, None]) & (key_index[:, None] >= 0)
    mask &= ((distance >= 0) | (not is_causal)) & (abs(distance) < (window or np.inf))
    shapes = [(batch, n, heads, width) for n in (length, length, key_length, key_length)]
    output_grad, *operands = _sample(0, *shapes, *[(19, heads)] * has_bias)

    def kernel(*operands: jax.Array, backend: Any) -> jax.Array:
        positions = map(jnp.asarray, (query_index, query_segment, key_index, key_segment))
        return attend(
            *operands[:3],
            *positions,
            *operands[3:],
            backend=backend,
            is_causal=is_causal,
            window=window,
            has_sink=factor > 1,
            is_contiguous=factor == 1,
            has_segments=has_segments,
        )

    def reference(q: Any, k: Any, v: Any, bias: Any = None) -> torch.Tensor:
        logits = torch.einsum("bqhd,bkhd->bqkh", q, k) / width**0.5
        if has_bias:
            logits = logits + bias[np.clip(-distance, -9, 9) + 9]
        logits = logits.masked_fill(torch.tensor(~mask[..., None]), -torch.inf)
        sink = torch.full_like(logits[:, :, :1], 0 if factor > 1 else -torch.inf)
        weights = torch.cat([sink, logits], 2).softmax(2)[:, :, 1:]
        return torch.einsum("bqkh,bkhd->bqhd", weights, v)

    return _make_differentiable_case(kernel, reference, operands, output_grad)


def make_cross_entropy_case(
    token_count: int = 300, rows: int = 333, width: int = 24, active_fraction: float = 1.0
) -> Case:
    """The last 5 rows are padding, and the first token's label is nearly certain."""
    generator, scale = np.random.default_rng(1), 2.0 ** -round(np.log2(width) / 2)
    hidden, table = _sample(0, (token_count, width), (rows, width))
    labels = generator.integers(0, rows - 5, token_count, np.int32)
    hidden[0] = 4 * table[labels[0]]
    weights = generator.uniform(0, [[1], [0.1], [0.01]], [3, token_count]).astype(np.float32)
    weights *= generator.uniform(size=token_count) < active_fraction

    def run_kernel(hidden: jax.Array, table: jax.Array, backend: Any) -> list[jax.Array]:
        kernel = functools.partial(
            compute_cross_entropy,
            *map(jnp.asarray, (hidden, table, labels, weights, rows - 5)),
            backend=backend,
            scale=scale,
            row_axes=[],
            token_axes=[],
            is_sparse=active_fraction < 1,
        )
        return kernel(has_gradients=False) + kernel(has_gradients=True)

    def compute_expected(hidden: torch.Tensor, table: torch.Tensor) -> list[torch.Tensor]:
        logits, factors = hidden @ table[:-5].T * scale, torch.tensor(weights)
        log_z = logits.logsumexp(1)
        terms = torch.stack([log_z - logits[range(token_count), labels], log_z, log_z**2])
        losses = (factors * terms).sum(0)
        return [losses, losses, *torch.autograd.grad(losses.sum(), [hidden, table])]

    return Case(run_kernel, [hidden, table], compute_expected)


def make_grouped_matmul_case(tile_rows: int = 16, inputs: int = 40, outputs: int = 72) -> Case:
    """One group is empty, and the last two tiles are unused."""
    sizes = np.array([2, 0, 1, 3], np.int32) * tile_rows
    rows = 8 * tile_rows
    output_grad, *operands = _sample(0, (rows, outputs), (rows, inputs), (4, outputs, inputs))

    def kernel(x: jax.Array, weights: jax.Array, backend: Any) -> jax.Array:
        return multiply_groups(x, weights, jnp.asarray(sizes), backend=backend, tile_rows=tile_rows)

    def reference(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        groups = zip(x.split([*sizes, 2 * tile_rows]), [*weights, 0 * weights[0]], strict=True)
        return torch.cat([group @ matrix.T for group, matrix in groups])

    return _make_differentiable_case(kernel, reference, operands, output_grad)


CASES: dict[str, Callable[[], Case]] = {
    "causal attention": functools.partial(make_attention_case, 256, width=64),
    "windowed attention": functools.partial(make_attention_case, 300, window=130),
    "packed attention": functools.partial(make_attention_case, width=128, has_segments=True),
    "compressed attention": functools.partial(make_attention_case, factor=3, has_segments=True),
    "encoder attention": functools.partial(
        make_attention_case, 70, 150, is_causal=False, has_segments=True
    ),
    "two-sided window": functools.partial(make_attention_case, is_causal=False, window=9),
    "relative attention": functools.partial(make_attention_case, has_bias=True),
    "head cross-entropy": functools.partial(make_cross_entropy_case, 40, 5000),
    "narrow tail cross-entropy": functools.partial(make_cross_entropy_case, active_fraction=0.6),
    "wide tail cross-entropy": functools.partial(make_cross_entropy_case, 90, 99, 256, 0.3),
    "empty tail cross-entropy": functools.partial(make_cross_entropy_case, active_fraction=0),
    "grouped matmul, small tiles": make_grouped_matmul_case,
    "grouped matmul, large tiles": functools.partial(make_grouped_matmul_case, 128, 160, 130),
}


def measure_error(case: Case, backend: str, dtype: str) -> float:
    """The largest relative error of any result."""
    operands = [jnp.asarray(x, dtype) for x in case.operands]
    actual = jax.jit(functools.partial(case.run_kernel, backend=backend))(*operands)
    rounded = [torch.tensor(np.float64(x), requires_grad=True) for x in operands]
    expected = [x.detach().numpy() for x in case.compute_expected(*rounded)]
    pairs = zip(map(np.float64, actual), expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs]))
