"""Named calls to the JAX functions in `kernels/`, which the `xla` engine links in at load time."""

import json
from collections.abc import Sequence
from typing import Any

from mtf_embed.compat import emit_custom_call, mtf, tf


def has_fused_kernels(impl: mtf.MeshImpl | None) -> bool:
    return getattr(impl, "has_fused_kernels", False)


def get_axis_names(impl: mtf.MeshImpl, mesh_axes: Sequence[int]) -> list[str]:
    return [impl.shape[axis].name for axis in mesh_axes]


def call_kernel(
    kernel: str, operands: Sequence[tf.Tensor], results: Sequence[Any], **options: Any
) -> list[tf.Tensor]:
    """`results` have the shapes and types to expect. `options` are constants, in JSON's types."""
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in results]
    return list(emit_custom_call(f"mtf.{kernel}", list(operands), specs, json.dumps(options)))


def call_host(
    impl: mtf.MeshImpl | None,
    name: str,
    function: Any,
    operands: Sequence[tf.Tensor],
    result: tf.TensorSpec,
) -> tf.Tensor:
    """Calls a pure NumPy `function` during a step. `xla` takes it from the `ModelSpec`."""
    if has_fused_kernels(impl):
        options = {"name": name, "shape": result.shape.as_list(), "dtype": result.dtype.name}
        return call_kernel("host_call", operands, [result], **options)[0]
    return tf.ensure_shape(tf.numpy_function(function, operands, result.dtype), result.shape)


def call_differentiable_kernel(
    kernel: str, operands: Sequence[tf.Tensor], result: Any, **options: Any
) -> tf.Tensor:
    """Its gradient, for the float operands, is a second call that names the first."""
    call_id = tf.get_default_graph().unique_name(kernel)

    @tf.custom_gradient
    def call(*operands: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def compute_gradients(output_grad: tf.Tensor) -> list[tf.Tensor | None]:
            floats = [x for x in operands if x.dtype.is_floating]
            # The output is an operand only to order the two calls.
            grads = iter(call_kernel("gradient", [output_grad, output], floats, call_id=call_id))
            return [next(grads) if x.dtype.is_floating else None for x in operands]

        (output,) = call_kernel(kernel, operands, [result], call_id=call_id, **options)
        return output, compute_gradients

    return call(*operands)
