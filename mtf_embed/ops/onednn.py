"""Chooses among oneDNN's matmul kernels on a CPU, by the operands' shapes."""

import os
from typing import Any

from mtf_embed.compat import get_registered_kernels_for_op, tf
from mtf_embed.ops.single_threaded import is_single_threaded

HAS_ONEDNN = os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1" and bool(
    get_registered_kernels_for_op("_MklMatMul").kernel
)
# For up to this many float32 rows, as in decoding, `weights @ rows.T` streams the weights once,
# while `rows @ weights.T` repacks them first and takes up to three times as long.
MAX_STREAMING_ROWS = 256
# Narrower or smaller weights are repacked faster than the result is transposed back.
_MIN_STREAMED_WIDTH, _MIN_STREAMED_ELEMENTS = 256, 2**19
_LONG_TABLE, _SMALL_RESULT, _CONFLICT_STRIDE = 2**13, 2**19, 512


def should_stream_weights(width: int, element_count: int, dtype: tf.DType) -> bool:
    """Whether `weights @ rows.T` is the faster order for at most `MAX_STREAMING_ROWS` rows."""
    is_large = width >= _MIN_STREAMED_WIDTH and element_count >= _MIN_STREAMED_ELEMENTS
    return is_large and dtype == tf.float32


def dispatch_matmul(
    a: tf.Tensor,
    b: tf.Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    has_few_rows: bool = False,
) -> tf.Tensor:
    """`tf.matmul` through the faster of oneDNN's two kernels, the plain and the batched one."""
    if a.shape.rank > 2:
        return tf.matmul(a, b, transpose_a, transpose_b)
    matmul = _call_matmul if is_single_threaded() else tf.matmul
    if transpose_a:
        is_batched_faster = has_cache_set_conflict(a, b.shape.as_list()[0 if transpose_b else 1])
    else:  # By up to 1.5x, for a long table and a `b` of few rows.
        is_batched_faster = has_few_rows and (a.shape.as_list()[0] or 0) >= _LONG_TABLE
    if is_batched_faster:
        a, b = tf.expand_dims(a, 0), tf.expand_dims(b, 0)
        return tf.squeeze(matmul(a, b, transpose_a, transpose_b), 0)
    return matmul(a, b, transpose_a, transpose_b)


def has_cache_set_conflict(a: tf.Tensor, columns: int | None) -> bool:
    """Whether the plain kernel would run `a.T @ b` at about half of its speed.

    It does for a small result, as in most weights' gradients, if the operands' rows lie a multiple
    of 2 kB apart, probably because they then compete for the same cache sets.
    """
    summed, rows = a.shape.as_list()
    if rows is None or columns is None:
        # These are a cluster's tokens. Only a short table's come in such large, round blocks.
        return (summed or 0) < _LONG_TABLE
    is_aligned = rows % _CONFLICT_STRIDE == 0 or columns % _CONFLICT_STRIDE == 0
    return is_aligned and rows * columns <= _SMALL_RESULT


def _call_matmul(a: tf.Tensor, b: tf.Tensor, transpose_a: bool, transpose_b: bool) -> tf.Tensor:
    """The op that TensorFlow rewrites `tf.matmul` into, which has no Python wrapper."""
    kind, names = "_MklMatMul", ("transpose_a", "transpose_b")
    if a.shape.rank > 2:
        kind, names = "_MklBatchMatMulV2", ("adj_x", "adj_y")
    flags = {names[0]: tf.AttrValue(b=transpose_a), names[1]: tf.AttrValue(b=transpose_b)}
    return _create_op(kind, [a, b], flags)


def multiply_packed(rows: tf.Tensor, weights: tf.Tensor, transpose: bool) -> tf.Tensor:
    """At its first run it packs a copy of `weights`, which must therefore never change."""
    no_bias = tf.constant(0, rows.dtype, [weights.shape[0 if transpose else 1]])
    attributes = {
        "transpose_b": tf.AttrValue(b=transpose),
        "is_filter_const": tf.AttrValue(b=True),
        "fused_ops": tf.AttrValue(list=tf.AttrValue.ListValue(s=[b"BiasAdd"])),
        "num_args": tf.AttrValue(i=1),
    }
    return _create_op("_MklNativeFusedMatMul", [rows, weights, no_bias], attributes)


def _create_op(kind: str, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    attributes = attributes | {
        "T": tf.AttrValue(type=inputs[0].dtype.as_datatype_enum),
        "_kernel": tf.AttrValue(s=b"MklNameChangeOp"),
    }
    operation = tf.get_default_graph().create_op(kind, inputs, name="MatMul", attrs=attributes)
    return operation.outputs[0]
