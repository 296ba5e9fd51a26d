"""A sequence cut into blocks, each with the neighboring positions that a window reaches."""

from collections.abc import Mapping, Sequence

from mtf_embed.compat import UnevenDimension, mtf, tf, tf2
from mtf_embed.ops.base import (
    MeshOperation,
    Slices,
    get_shape_list,
    get_sharding_axes,
    pad_axis,
    slice_axis,
)
from mtf_embed.ops.reshard import replace_dimension
from mtf_embed.ops.slicewise import map_slices


class _Frames(MeshOperation):
    def __init__(
        self, x: mtf.Tensor, dim: mtf.Dimension, frame: mtf.Dimension, step: int, before: int
    ) -> None:
        blocks = UnevenDimension(dim.name, -(-dim.size // step))
        super().__init__(
            [x], [(replace_dimension(x.shape.dims, dim, blocks, frame), x.dtype)], "frames"
        )
        self._dim, self._axis = dim, x.shape.dims.index(dim)
        self._step, self._before, self._after = step, before, frame.size - step - before

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        self._sources = impl.slicewise(tf.identity, inputs[0])
        with tf2.GradientTape(watch_accessed_variables=False) as self._tape:
            if self.is_differentiated:
                self._tape.watch(self._sources.tensor_list)
            self._frames = impl.slicewise(
                self._split_frames, self._exchange_halo(impl, self._sources)
            )
        return [self._frames]

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices) -> Sequence[Slices]:
        output_grad = gradients[0].to_laid_out_tensor().tensor_list
        results = self._tape.gradient(
            self._frames.tensor_list, self._sources.tensor_list, output_grad
        )
        return [impl.LaidOutTensor(results)]

    def _exchange_halo(self, impl: mtf.MeshImpl, x: Slices) -> Slices:
        """Extends each slice with the edges of its neighbors, and with zeros past the ends."""
        axis = self._axis
        for mesh_axis in get_sharding_axes(impl, [self._dim]):
            length = x.slice_shape[axis]

            def shift_edge(hops: int, start: int, stop: int, mesh_axis: int = mesh_axis) -> Slices:
                sent = impl.slicewise(slice_axis, x, axis, max(start, 0), stop)
                return impl.shift_by_n_processors(sent, mesh_axis, hops, wrap=False)

            left = enumerate(range(self._before, 0, -length), start=1)
            right = enumerate(range(self._after, 0, -length), start=1)
            parts = [
                *reversed([shift_edge(hops, length - missing, length) for hops, missing in left]),
                x,
                *[shift_edge(-hops, 0, min(missing, length)) for hops, missing in right],
            ]
            return impl.slicewise(lambda *parts: tf.concat(parts, axis), *parts)
        return impl.slicewise(pad_axis, x, axis, self._before, self._after)

    def _split_frames(self, x: tf.Tensor) -> tf.Tensor:
        axis, step = self._axis, self._step
        shape = get_shape_list(x)
        count = -(-shape[axis] // step)
        x = pad_axis(x, axis, 0, count * step - shape[axis])
        blocks = tf.reshape(x, [*shape[:axis], count, step, *shape[axis + 1 :]])
        overlap_count = (self._before + self._after) // step
        shifted = [
            slice_axis(blocks, axis, i, count - overlap_count + i) for i in range(overlap_count + 1)
        ]
        return tf.concat(shifted, axis + 1)


def make_frames(
    x: mtf.Tensor, dim: mtf.Dimension, frame: mtf.Dimension, step: int, before: int = 0
) -> mtf.Tensor:
    """Replaces `dim` by (block, `frame`): frame i starts at position `i * step - before`.

    `before` and the frame's size are multiples of `step`. Where `dim` is sharded, each device cuts
    its own part and receives only the positions that its first and last frames overlap.
    """
    return _Frames(x, dim, frame, step, before).outputs[0]


def join_blocks(x: mtf.Tensor, within: mtf.Dimension, index: mtf.Tensor) -> mtf.Tensor:
    """Undoes `make_frames` without overlap. `index` runs along the original dimension."""
    axis = x.shape.dims.index(within) - 1
    dims = [*x.shape.dims[:axis], *index.shape, *x.shape.dims[axis + 2 :]]

    def join(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        shape = get_shape_list(x)
        joined = tf.reshape(x, [*shape[:axis], shape[axis] * within.size, *shape[axis + 2 :]])
        return slice_axis(joined, axis, 0, get_shape_list(index)[0])

    return map_slices(join, [x, index], dims)


def slice_spans(x: mtf.Tensor, spans: Mapping[str, tuple[int, int]]) -> mtf.Tensor:
    """The part of `x` from a start up to a stop, along each of its dimensions that is named.

    A dynamic length may end sooner, and leave the part short or empty.
    """
    bounds = {axis: spans[dim.name] for axis, dim in enumerate(x.shape) if dim.name in spans}
    dims = x.shape.dims
    for axis, (start, stop) in bounds.items():
        dims[axis] = mtf.Dimension(dims[axis].name, stop - start)

    def slice_axes(x: tf.Tensor) -> tf.Tensor:
        shape = get_shape_list(x)
        for axis, span in bounds.items():
            if not isinstance(shape[axis], int):
                span = tf.unstack(tf.minimum(span, shape[axis]))
            x = slice_axis(x, axis, *span)
        return x

    return map_slices(slice_axes, [x], dims, unsharded_dims=[dims[axis] for axis in bounds])
