"""Rematerialization: a function's activations are recomputed for its gradient."""

from collections.abc import Callable, Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import MeshOperation, Slices


class _Barrier(MeshOperation):
    """Its first input, once the second is known. A control edge alone would not hold under XLA."""

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        def add_dependency(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
            return x + tf.cast(tf.reshape(other, [-1])[0] > float("inf"), x.dtype)

        return [impl.slicewise(add_dependency, *inputs)]


def recompute(
    function: Callable[[mtf.Tensor], tuple[mtf.Tensor, ...]], x: mtf.Tensor
) -> list[mtf.Tensor]:
    """Like `mtf.recompute_grad`, which perturbs its input and needs every float to be used."""

    def gradient(
        all_inputs: list[mtf.Tensor],
        forward_operations: list[mtf.Operation],
        outputs: list[mtf.Tensor],
        output_grads: list[mtf.Tensor],
        **_: object,
    ) -> list[mtf.Tensor | None]:
        delayed = _Barrier([x, output_grads[0]], [(x.shape, x.dtype)], "after").outputs[0]
        operations, copies = x.graph.clone_operations(forward_operations, {x: delayed})
        sources = [copies.get(source, source) for source in all_inputs]
        return mtf.gradients([copies[y] for y in outputs], sources, output_grads, operations)

    return list(mtf.custom_gradient(function, gradient, [x]))
