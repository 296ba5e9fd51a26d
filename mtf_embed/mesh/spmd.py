"""Lowers one device's program for any mesh. Collectives and variables become named calls."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.mesh.program import Program
from mtf_embed.ops.base import Dims, Slices
from mtf_embed.ops.kernel_calls import call_kernel, get_axis_names

# The base class supplies `slicewise` and the one-slice `LaidOutTensor`.
_Simd = mtf.simd_mesh_impl.SimdMeshImpl


class SpmdMeshImpl(_Simd):  # type: ignore[misc, valid-type]
    has_fused_kernels = True

    def __init__(self, shape: Any, layout: Any) -> None:
        super().__init__(shape, layout)
        self.updates: dict[str, tf.Tensor] = {}  # Each assigned variable's new slice.

    class LaidOutVariable:
        def __init__(self, variable: mtf.Variable, impl: "SpmdMeshImpl") -> None:
            self._variable, self._impl = variable, impl
            spec = tf.TensorSpec(impl.slice_shape(variable.shape), variable.slice_dtype)
            value = call_kernel("variable", [], [spec], name=variable.name)
            self.laid_out_tensor = impl.LaidOutTensor(value)

        def assign_to_slices(self, assign: Any, values: Sequence[tf.Tensor]) -> tf.Operation:
            self._impl.updates[self._variable.name] = tf.cast(values[0], self._variable.slice_dtype)
            return tf.no_op()

    def _get_index(self, mesh_axes: Sequence[int]) -> tf.Tensor:
        names = get_axis_names(self, mesh_axes)
        return call_kernel("axis_index", [], [tf.TensorSpec([], tf.int32)], axes=names)[0]

    @property
    def pnum_tensor(self) -> tf.Tensor:
        return self._get_index(range(self.ndims))

    def laid_out_pcoord(self, mesh_axis: int) -> Slices:
        return self.LaidOutTensor([self._get_index([mesh_axis])])

    def _call_collective(
        self,
        kernel: str,
        x: Slices,
        resize: Callable[[int, int], int] | None = None,
        **options: Any,
    ) -> Slices:
        """`resize` maps an axis and its size to the result's size."""
        operand = x.to_laid_out_tensor().one_slice
        shape = operand.shape.as_list()
        shape = [resize(*pair) for pair in enumerate(shape)] if resize else shape
        spec = tf.TensorSpec(shape, operand.dtype)
        return self.LaidOutTensor(call_kernel(kernel, [operand], [spec], **options))

    def allreduce(self, x: Slices, mesh_axes: Sequence[int], reduction_fn_string: str) -> Slices:
        if not mesh_axes:
            return x
        names = get_axis_names(self, mesh_axes)
        return self._call_collective("all_reduce", x, axes=names, reduction=reduction_fn_string)

    def allconcat(self, x: Slices, mesh_axis: int, concat_axis: int) -> Slices:
        name, count = self.shape[mesh_axis]

        def resize(axis: int, size: int) -> int:
            return size * count if axis == concat_axis else size

        return self._call_collective("all_gather", x, resize, axis=name, concat_axis=concat_axis)

    def alltoall(self, x: Slices, mesh_axis: int, split_axis: int, concat_axis: int) -> Slices:
        name, count = self.shape[mesh_axis]

        def resize(axis: int, size: int) -> int:
            return size * count ** (axis == concat_axis) // count ** (axis == split_axis)

        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        return self._call_collective("all_to_all", x, resize, axis=name, **axes)

    def receive(self, x: Slices, mesh_axis: int, source_pcoord: Sequence[int | None]) -> Slices:
        sources = list(source_pcoord)
        name = self.shape[mesh_axis].name
        inverse = [sources.index(i) if i in sources else None for i in range(len(sources))]

        def permute(x: tf.Tensor, sources: list[int | None]) -> tf.Tensor:
            return call_kernel("permute", [x], [x], axis=name, sources=sources)[0]

        @tf.custom_gradient
        def receive_slice(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return permute(x, sources), lambda grad: permute(grad, inverse)

        return self.slicewise(receive_slice, x)


class SpmdProgram(Program):
    """A feature arrives as this device's slice."""

    def import_feature(self, x: tf.Tensor, dims: Dims) -> mtf.Tensor:
        return self.import_slices([x], dims)

    def get_batch_shape(self, feature: tf.Tensor) -> list[int | None]:
        dims = map(mtf.Dimension, ["batch", "length"], feature.shape.as_list())
        axes = [(dim.size, self.impl.tensor_dimension_to_mesh_axis(dim)) for dim in dims]
        return [size * (1 if axis is None else self.impl.shape[axis].size) for size, axis in axes]
