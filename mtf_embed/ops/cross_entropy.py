"""Softmax cross-entropy against a table, in blocks of tokens, together with its gradient.

A block's logits are [table rows, tokens]. They are exponentiated once and never normalized:
the normalizer and the label's term are applied to the small operands of the gradient's matmuls.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.base import (
    MeshOperation,
    Slices,
    get_shape_list,
    get_shard_offset,
    get_sharding_axes,
    is_in_xla_context,
    require_unsharded,
)
from mtf_embed.ops.fusion import jit_compile, may_compile
from mtf_embed.ops.kernel_calls import call_kernel, get_axis_names, has_fused_kernels
from mtf_embed.ops.onednn import dispatch_matmul
from mtf_embed.ops.routing import (
    RowIndices,
    RowSelection,
    add_rows_in_place,
    for_each_block,
    make_accumulator,
    round_block_size,
)

# Logits held at once. Larger blocks are no faster; smaller ones re-add the table's gradient more.
BLOCK_BYTES = 80 * 2**20
# With fewer, the passes over a table of millions of rows would cost more than its matmuls.
MIN_BLOCK_TOKENS = 64
# Under static shapes a tail pays for whole blocks, so they hold few tokens.
STATIC_BLOCK_TOKENS = 256
_MIN_COMPILED_ELEMENTS = 2**20


def get_block_token_count(table_rows: int, tokens: int, dtype: tf.DType) -> int:
    """The most tokens whose logits are held at once."""
    limit = round_block_size(max(BLOCK_BYTES // (table_rows * dtype.size), MIN_BLOCK_TOKENS))
    return min(limit, tokens, STATIC_BLOCK_TOKENS if is_in_xla_context() else limit)


def _exponentiate(
    logits: tf.Tensor, valid_row_count: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each token's largest logit, and exp(logits - that) in float32."""
    if valid_row_count is not None:
        is_valid = tf.range(logits.shape[0])[:, None] < valid_row_count
        logits = tf.where_v2(is_valid, logits, tf.cast(MASK_VALUE, logits.dtype))
    max_logit = tf.cast(tf.reduce_max(logits, 0), tf.float32)
    return max_logit, tf.exp(tf.cast(logits, tf.float32) - max_logit)


def _sum_exponentials(
    logits: tf.Tensor, valid_row_count: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each maximum and sum. With nothing to store, XLA takes about half of the time."""
    max_logit, exponentials = _exponentiate(logits, valid_row_count)
    return max_logit, tf.reduce_sum(exponentials, 0)


def _sum_non_label_exponentials(
    logits: tf.Tensor, valid_row_count: tf.Tensor | None, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`_sum_exponentials` without the labels, and the exponentials for the gradient."""
    max_logit, exponentials = _exponentiate(logits, valid_row_count)
    is_label = tf.equal(tf.range(logits.shape[0])[:, None], labels)
    # The sum reads the stored tensor, or XLA would store a float32 copy for it.
    others = tf.cast(tf.where_v2(is_label, 0.0, exponentials), logits.dtype)
    return max_logit, tf.reduce_sum(tf.cast(others, tf.float32), 0), others


@dataclasses.dataclass
class _Shard:
    """One device's tokens, flattened, and its rows of the table."""

    hidden: tf.Tensor
    table: tf.Tensor
    labels: tf.Tensor  # Counted from this device's first row.
    weights: list[tf.Tensor]
    valid_row_count: tf.Tensor | None
    scale: float
    compile: bool
    is_differentiated: bool


class _Block:
    """One device's work on one block of tokens, around the exchange of the normalizer."""

    _residuals: list[tf.Tensor]  # What the gradient needs.

    def __init__(self, shard: _Shard, rows: RowIndices) -> None:
        self._shard, self._rows = shard, rows
        self._hidden = rows.gather_rows(shard.hidden) * shard.scale
        labels = rows.gather_rows(shard.labels)
        self._has_label = (labels >= 0) & (labels < shard.table.shape[0])
        self._labels = tf.where_v2(self._has_label, labels, 0)
        logits = tf.matmul(shard.table, self._hidden, transpose_b=True)
        kernel, extras = (
            (_sum_non_label_exponentials, [labels])
            if shard.is_differentiated
            else (_sum_exponentials, [])
        )
        kernel = jit_compile(kernel) if shard.compile else kernel
        self.max_logit, self._sum, *self._residuals = kernel(logits, shard.valid_row_count, *extras)
        at_labels = tf.stack([self._labels, tf.range(get_shape_list(labels)[0])], 1)
        self._label_logit = tf.cast(tf.gather_nd(logits, at_labels), tf.float32)

    def compute_partial_sums(self, max_logit: tf.Tensor) -> tf.Tensor:
        """This shard's sum of exponentials and label logit, relative to `max_logit`."""
        label = tf.where_v2(self._has_label, self._label_logit - max_logit, 0.0)
        self._rescale = tf.exp(self.max_logit - max_logit)
        sum_exp = self._sum * self._rescale
        if self._shard.is_differentiated:
            self._label_exp = tf.where_v2(self._has_label, tf.exp(label), 0.0)
            sum_exp += self._label_exp
        return tf.stack([sum_exp, label])

    def accumulate(
        self, totals: list[tf.Tensor], max_logit: tf.Tensor, sums: tf.Tensor
    ) -> list[Any]:
        """Adds the block to the per-token losses and, in training, the two gradients."""
        shard, rows = self._shard, self._rows
        label_weight, smoothing_weight, z_weight = map(rows.gather_rows, shard.weights)
        sum_exp, label_logit = tf.unstack(sums)
        logsumexp = max_logit + tf.log(sum_exp)
        loss = label_weight * (tf.log(sum_exp) - label_logit)
        loss += (smoothing_weight + z_weight * logsumexp) * logsumexp
        losses = rows.accumulate(totals[0], loss)
        if not shard.is_differentiated:
            return [losses]

        (exponentials,) = self._residuals
        grad_per_exp = (label_weight + smoothing_weight + 2 * z_weight * logsumexp) / sum_exp
        others = (grad_per_exp * self._rescale)[:, None]
        label = tf.where_v2(self._has_label, grad_per_exp * self._label_exp - label_weight, 0.0)
        dtype = self._hidden.dtype
        hidden = tf.cast(self._hidden, tf.float32)

        expected_rows = dispatch_matmul(exponentials, shard.table, transpose_a=True)
        label_rows = tf.gather(shard.table, self._labels)
        hidden_grad = others * tf.cast(expected_rows, tf.float32)
        hidden_grad += label[:, None] * tf.cast(label_rows, tf.float32)
        table_grad = tf.matmul(exponentials, tf.cast(others * hidden, dtype))
        table_grad = totals[2] + tf.cast(table_grad, tf.float32)
        return [
            losses,
            rows.accumulate(totals[1], tf.cast(hidden_grad * shard.scale, dtype)),
            add_rows_in_place(table_grad, self._labels, label[:, None] * hidden),
        ]


class _CrossEntropy(MeshOperation):
    def __init__(self, inputs: Sequence[mtf.Tensor], scale: float, is_sparse: bool) -> None:
        super().__init__(inputs, [([], tf.float32), (inputs[2].shape, tf.float32)], "cross_entropy")
        self._scale, self._is_sparse = scale, is_sparse

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        with tf.control_dependencies(
            [x for dependencies in inputs[6:] for x in dependencies.tensor_list]
        ):
            return self._sum_blocks(impl, *inputs[:6])

    def _sum_blocks(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        row_dim, width_dim = self.inputs[1].shape
        token_shape = self.outputs[1].shape
        require_unsharded(impl, [width_dim], "The softmax")
        get_sharding_axes(impl, [*token_shape, row_dim])
        row_axes = get_sharding_axes(impl, [row_dim])
        table_rows, _ = impl.slice_shape(self.inputs[1].shape)
        max_tokens = get_block_token_count(
            table_rows, impl.slice_size(token_shape), self.inputs[0].dtype
        )

        def flatten(offset: Any, hidden: Any, table: Any, labels: Any, *weights: Any) -> _Shard:
            return _Shard(
                tf.reshape(hidden, [-1, width_dim.size]),
                tf.cast(table, hidden.dtype),
                tf.reshape(labels, [-1]) - offset,
                [tf.reshape(weight, [-1]) for weight in weights],
                row_dim.size - offset if row_axes else None,
                self._scale,
                compile=table_rows * max_tokens >= _MIN_COMPILED_ELEMENTS and may_compile(),
                is_differentiated=self.is_differentiated,
            )

        def add_block(rows: Slices, totals: Slices) -> Slices:
            blocks = impl.slicewise(_Block, shards, rows)
            max_logit = impl.allreduce(
                impl.slicewise(lambda b: b.max_logit, blocks), row_axes, "MAX"
            )
            sums = impl.slicewise(_Block.compute_partial_sums, blocks, max_logit)
            sums = impl.allreduce(sums, row_axes, "SUM")
            return impl.slicewise(_Block.accumulate, blocks, totals, max_logit, sums)

        shards = impl.slicewise(flatten, get_shard_offset(impl, row_dim), *inputs)
        if has_fused_kernels(impl):
            axes = [
                get_axis_names(impl, x) for x in (row_axes, get_sharding_axes(impl, token_shape))
            ]
            self._totals = impl.slicewise(self._call_kernel, shards, *axes)
        else:
            selections = impl.slicewise(_select_weighted_tokens, shards)
            zeros = impl.slicewise(self._make_accumulators, shards)
            self._totals = for_each_block(impl, selections, max_tokens, add_block, zeros)

        def sum_losses(totals: list[tf.Tensor], labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            losses = totals[0][: math.prod(get_shape_list(labels))]
            return tf.reduce_sum(losses), tf.reshape(losses, get_shape_list(labels))

        total, losses = impl.slicewise(sum_losses, self._totals, inputs[2])
        return [mtf.LazyAllreduceSum(impl, total, get_sharding_axes(impl, token_shape)), losses]

    def _call_kernel(
        self, shard: _Shard, row_axes: list[str], token_axes: list[str]
    ) -> list[tf.Tensor]:
        """The same totals as the loop over blocks, which is their reference."""
        row_count = (
            tf.constant(get_shape_list(shard.table)[0])
            if shard.valid_row_count is None
            else shard.valid_row_count
        )
        operands = [shard.hidden, shard.table, shard.labels, tf.stack(shard.weights), row_count]
        results = [shard.weights[0], shard.hidden, tf.TensorSpec(shard.table.shape, tf.float32)]
        return call_kernel(
            "cross_entropy",
            operands,
            results if self.is_differentiated else results[:1],
            scale=self._scale,
            row_axes=row_axes,
            token_axes=token_axes,
            is_sparse=self._is_sparse,
            has_gradients=self.is_differentiated,
        )

    def _make_accumulators(self, shard: _Shard) -> list[tf.Tensor]:
        zeros = [make_accumulator(shard.labels, tf.float32)]
        if self.is_differentiated:
            zeros.append(make_accumulator(shard.hidden, shard.hidden.dtype))
            zeros.append(make_accumulator(shard.table, tf.float32, spare_rows=0))
        return zeros

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        if grad_ys[1] is not None:
            raise NotImplementedError("Differentiate the summed cross-entropy, not each token's.")
        return super().gradient(grad_ys)

    @property
    def differentiable_inputs(self) -> list[mtf.Tensor]:
        return self.inputs[:2]

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices | None) -> Sequence[Slices]:
        def scale_gradient(index: int, x: mtf.Tensor) -> Slices:
            def scale(totals: list[tf.Tensor], factor: tf.Tensor) -> tf.Tensor:
                *rows, width = impl.slice_shape(x.shape)
                gradient = tf.cast(totals[index][: math.prod(rows)], x.dtype)
                return tf.reshape(gradient * tf.cast(factor, x.dtype), [*rows, width])

            return self.defer_allreduce(impl, impl.slicewise(scale, self._totals, gradients[0]), x)

        return [
            scale_gradient(index, x) for index, x in enumerate(self.differentiable_inputs, start=1)
        ]


def _select_weighted_tokens(shard: _Shard) -> RowSelection:
    return RowSelection(tf.reduce_any(tf.not_equal(shard.weights, 0.0), 0))


def cross_entropy(
    hidden: mtf.Tensor,
    table: mtf.Tensor,
    labels: mtf.Tensor,
    *,
    scale: float,
    label_weight: mtf.Tensor,
    smoothing_weight: mtf.Tensor,
    z_weight: mtf.Tensor,
    is_sparse: bool,
    dependencies: Sequence[mtf.Tensor] = (),
) -> list[mtf.Tensor]:
    """Returns the summed loss, which is differentiable, and each token's.

    With logits = `scale * table @ hidden` and log Z their log-sum-exp, a token's loss is
    `label_weight * (log Z - logits[label]) + smoothing_weight * log Z + z_weight * (log Z)^2`.
    Tokens whose weights are all zero cost nothing, and `is_sparse` says that most are such.
    `hidden` has the dimensions of `labels` and then the table's width. It waits for the per-token
    losses in `dependencies`, so that only one table's logits are in memory at a time.
    """
    inputs = [hidden, table, labels, label_weight, smoothing_weight, z_weight, *dependencies]
    return _CrossEntropy(inputs, scale, is_sparse).outputs
