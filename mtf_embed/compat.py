"""Imports TensorFlow and Mesh TensorFlow, with every patch that either needs."""

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any

from mtf_embed.special_tokens import END_ID


@contextlib.contextmanager
def _mute_native_stderr() -> Iterator[None]:
    """TensorFlow's libraries print while they load, before any log level applies."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


# TensorFlow leaves oneDNN off on many x86 CPUs, where it is up to 3x as fast for our shapes.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

with _mute_native_stderr():
    import tensorflow as tf2
    import tensorflow.compat.v1 as tf
    from tensorflow.compiler.tf2xla.python.xla import custom_call_v2 as emit_custom_call
    from tensorflow.core.protobuf.config_pb2 import CallableOptions
    from tensorflow.python.framework import ops as _tf_ops
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

HAS_ESTIMATOR = hasattr(tf, "estimator")

_tf_ops.register_tensor_conversion_function = tf.register_tensor_conversion_function
if not HAS_ESTIMATOR:
    tf.estimator = types.SimpleNamespace(
        ModeKeys=types.SimpleNamespace(TRAIN="train", EVAL="eval", PREDICT="infer"),
        SessionRunHook=tf.train.SessionRunHook,
        CheckpointSaverListener=tf.train.CheckpointSaverListener,
    )

import mesh_tensorflow as mtf  # noqa: E402

__all__ = [
    "CallableOptions",
    "emit_custom_call",
    "get_registered_kernels_for_op",
    "mtf",
    "tf",
    "tf2",
]


class UnevenDimension(mtf.Dimension):
    """A dimension that may be sharded over a mesh axis that does not divide it.

    The last shards are padded with zeros. Unsharded tensors, and so checkpoints, are not.
    """

    __slots__ = ()


def _get_padded_shape(impl: mtf.MeshImpl, shape: mtf.Shape) -> mtf.Shape:
    dims = []
    for dim in shape:
        axis = impl.tensor_dimension_to_mesh_axis(dim)
        if axis is not None and isinstance(dim, UnevenDimension):
            dim = mtf.Dimension(dim.name, dim.size + -dim.size % impl.shape[axis].size)
        dims.append(dim)
    return mtf.Shape(dims)


def _pad_for_sharding(impl: mtf.MeshImpl, full_tensor: tf.Tensor, shape: mtf.Shape) -> tf.Tensor:
    extra = [
        (0, new.size - old.size)
        for old, new in zip(shape, _get_padded_shape(impl, shape), strict=True)
    ]
    return tf.pad(full_tensor, extra) if any(after for _, after in extra) else full_tensor


def _support_uneven_dimensions() -> None:
    base, simd = mtf.MeshImpl, mtf.simd_mesh_impl.SimdMeshImpl
    slice_shape, slice_begin = base.slice_shape, base.slice_begin
    make_slices, combine_slices = base.make_slices, base.combine_slices
    copy_to_cores = simd.LaidOutVariable._gen_copy_master_to_slices_op

    def combine_and_trim(impl: Any, slices: Any, shape: Any, device: Any = None) -> tf.Tensor:
        full_tensor = combine_slices(impl, slices, shape, device)
        if _get_padded_shape(impl, shape) == shape:
            return full_tensor
        return tf.slice(full_tensor, [0] * shape.ndims, shape.to_integer_list)

    base.slice_shape = lambda impl, shape: slice_shape(impl, _get_padded_shape(impl, shape))
    base.slice_begin = lambda impl, shape, pnum: slice_begin(
        impl, _get_padded_shape(impl, shape), pnum
    )
    base.make_slices = lambda impl, full_tensor, shape: make_slices(
        impl, _pad_for_sharding(impl, full_tensor, shape), shape
    )
    base.combine_slices = combine_and_trim
    simd.LaidOutVariable._gen_copy_master_to_slices_op = (
        lambda variable, full_tensor, shape, *rest: copy_to_cores(
            variable, _pad_for_sharding(variable._mesh_impl, full_tensor, shape), shape, *rest
        )
    )


def _read_variables_once() -> None:
    """Upstream hands each consumer the variable itself, so some read it after its update."""
    lower = mtf.Variable.lower

    def lower_and_read(variable: mtf.Variable, lowering: mtf.Lowering) -> None:
        lower(variable, lowering)
        slices = lowering.tensors[variable.value]
        lowering.tensors[variable.value] = lowering.mesh_impl(variable).slicewise(
            tf.convert_to_tensor, slices
        )

    mtf.Variable.lower = lower_and_read


def patch_estimator_text_output() -> None:
    """Off a TPU, upstream's graphs return bytes, which it prints as b'...' and fails to score."""
    from mesh_tensorflow.transformer import utils

    write_lines, add_texts = utils.write_lines_to_file, utils._maybe_add_pretokenized_features

    def write_text(lines: Any, filename: str) -> None:
        write_lines([x.decode() if isinstance(x, bytes) else x for x in lines], filename)

    def add_texts_to_bytes(examples: Any, vocabulary: Any) -> Any:
        for example in examples:
            if isinstance(example.get("targets"), bytes):
                text = example["targets_pretokenized"] = example["targets"].decode()
                example["targets"] = [*utils.targets_vocabulary(vocabulary).encode(text), END_ID]
        return add_texts(examples, vocabulary)

    utils.write_lines_to_file = write_text
    utils._maybe_add_pretokenized_features = add_texts_to_bytes


_support_uneven_dimensions()
_read_variables_once()
