"""Plain TensorFlow functions as mesh operations, with gradients that are right on any layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import (
    Dims,
    MeshOperation,
    Slices,
    get_shape_list,
    get_shard_offset,
    require_unsharded,
)
from mtf_embed.ops.fusion import Kernel, compute_vjp

# Maps an operation's inputs, its output and the output's gradient to the inputs' gradients.
Gradient = Callable[[Sequence[mtf.Tensor], mtf.Tensor, mtf.Tensor], list[mtf.Tensor | None]]


class _MapSlices(MeshOperation):
    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[mtf.Tensor],
        outputs: Sequence[tuple[Dims, tf.DType]],
        unsharded_dims: Dims,
        gradient: Gradient | None,
    ) -> None:
        super().__init__(inputs, outputs, kernel.name)
        self._kernel, self._unsharded_dims, self._gradient = kernel, unsharded_dims, gradient

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        if self._gradient is None:
            return super().gradient(grad_ys)
        return self._gradient(self.inputs, self.outputs[0], grad_ys[0])

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        require_unsharded(impl, self._unsharded_dims, self._kernel.name)
        if self.is_differentiated:
            self._pullbacks, *values = impl.slicewise(compute_vjp, self._kernel, *inputs)
        else:
            values = impl.slicewise(self._kernel, *inputs)
        return [
            self.defer_allreduce(impl, *pair) for pair in zip(values, self.outputs, strict=True)
        ]

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices | None) -> Sequence[Slices]:
        values = impl.slicewise(
            lambda pullback, *output_grad: pullback(*output_grad), self._pullbacks, *gradients
        )
        sources = self.differentiable_inputs
        return [self.defer_allreduce(impl, *pair) for pair in zip(values, sources, strict=True)]


def map_slices_to_outputs(
    function: Callable[..., Any],
    inputs: Sequence[mtf.Tensor],
    outputs: Sequence[tuple[Dims, tf.DType]],
    *,
    unsharded_dims: Dims = (),
    fuse: bool = False,
    gradient: Gradient | None = None,
    **options: Any,
) -> list[mtf.Tensor]:
    """Runs `function(*slices, **options)` on every device.

    An output that lacks a sharded dimension of the inputs is summed over it, and so is the gradient
    of an input that lacks one. `unsharded_dims` must be replicated. `fuse` suits chains
    of element-wise work and reductions: see `Kernel`. A `gradient` replaces TensorFlow's.
    """
    kernel = Kernel(function, tuple(options.items()), fuse)
    return _MapSlices(kernel, inputs, outputs, unsharded_dims, gradient).outputs


def map_slices(
    function: Callable[..., tf.Tensor],
    inputs: Sequence[mtf.Tensor],
    dims: Dims,
    dtype: tf.DType | None = None,
    **keywords: Any,
) -> mtf.Tensor:
    """`map_slices_to_outputs` for one output, by default of the first input's type."""
    return map_slices_to_outputs(function, inputs, [(dims, dtype or inputs[0].dtype)], **keywords)[
        0
    ]


def map_elementwise(
    function: Callable[..., tf.Tensor],
    *inputs: mtf.Tensor,
    dims: Dims | None = None,
    **keywords: Any,
) -> mtf.Tensor:
    """`map_slices`, with the inputs' axes lined up by dimension so that they broadcast to `dims`.

    `dims` defaults to all the inputs' dimensions, in order of appearance.
    """
    if dims is None:
        dims = list(dict.fromkeys(dim for x in inputs for dim in x.shape))
    return map_slices(
        _align_axes(function, _get_axes(dims, inputs), len(dims)), inputs, dims, **keywords
    )


def broadcast_to_rows(x: mtf.Tensor, vectors: mtf.Tensor) -> mtf.Tensor:
    """`x` broadcast to all but the last dimension of `vectors`."""
    dims = vectors.shape.dims
    broadcast = _align_axes(_broadcast_to_rows, _get_axes(dims, [x, vectors]), len(dims))
    return map_slices(broadcast, [x, vectors], dims[:-1])


def _broadcast_to_rows(x: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(x[..., 0] if x.shape.rank else x, get_shape_list(vectors)[:-1])


def _get_axes(dims: Dims, tensors: Sequence[mtf.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(dims.index(dim) for dim in x.shape) for x in tensors)


@functools.lru_cache(maxsize=1024)  # The same function object lets kernels share compilations.
def _align_axes(
    function: Callable[..., tf.Tensor], targets: tuple[tuple[int, ...], ...], rank: int
) -> Callable[..., tf.Tensor]:
    def align(x: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
        x = permute(x, sorted(range(len(axes)), key=axes.__getitem__))
        missing = [axis for axis in range(min(axes, default=rank), rank) if axis not in axes]
        for axis in reversed(missing):
            x = tf.expand_dims(x, axis - rank)
        return x

    @functools.wraps(function)
    def call_aligned(*inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        return function(*map(align, inputs, targets), **options)

    return call_aligned


def permute(x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return x if list(order) == sorted(order) else tf.transpose(x, order)


def transpose(x: mtf.Tensor, dims: Dims) -> mtf.Tensor:
    return map_slices(permute, [x], dims, order=tuple(x.shape.dims.index(dim) for dim in dims))


class _Indices(MeshOperation):
    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        (dim,) = self.outputs[0].shape
        axis = self.inputs[0].shape.dims.index(dim)

        def make_range(x: tf.Tensor, offset: Any) -> tf.Tensor:
            return offset + tf.range(get_shape_list(x)[axis])

        return [impl.slicewise(make_range, inputs[0], get_shard_offset(impl, dim))]


def make_indices(x: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """0, 1, 2, ... along `dim`, for as long as `x` really is there."""
    return _Indices([x], [([dim], tf.int32)], "indices").outputs[0]
