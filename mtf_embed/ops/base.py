"""The base class of mesh operations, and what their lowerings share."""

from collections.abc import Iterable, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf, tf2
from mtf_embed.errors import UsageError

# One value per device: a `LaidOutTensor`, or a `LazyAllreduceSum` that turns into one on use.
Slices = Any
Dims = Sequence[mtf.Dimension]

VECTOR_WIDTH = 16  # Kernels are fastest on multiples of this many elements.


class BoundMesh(mtf.Mesh):
    """A mesh whose implementation is known while its graph is built."""

    def __init__(self, graph: mtf.Graph, impl: mtf.MeshImpl) -> None:
        super().__init__(graph, "mesh")
        self.impl = impl


def get_mesh_impl(mesh: mtf.Mesh) -> mtf.MeshImpl | None:
    """None in upstream's graphs and in users' own."""
    return mesh.impl if isinstance(mesh, BoundMesh) else None


class MeshOperation(mtf.Operation):
    """An operation whose value and gradient are both written on the devices' slices.

    `backward` runs after `forward` on the same object, so `forward` may leave it anything.
    """

    def __init__(
        self, inputs: Sequence[mtf.Tensor], outputs: Sequence[tuple[Dims, tf.DType]], name: str
    ) -> None:
        super().__init__(list(inputs), name=name)
        self._outputs = [
            mtf.Tensor(self, mtf.Shape(list(dims)), dtype, index=index)
            for index, (dims, dtype) in enumerate(outputs)
        ]
        self.is_differentiated = False

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        """Returns the slices of each output."""
        raise NotImplementedError

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices | None) -> Sequence[Slices]:
        """Maps the outputs' gradients to those of the `differentiable_inputs`."""
        raise NotImplementedError(f"{self.name} has no gradient.")

    @property
    def differentiable_inputs(self) -> list[mtf.Tensor]:
        return [x for x in self.inputs if x.dtype.is_floating]

    def lower(self, lowering: mtf.Lowering) -> None:
        impl = lowering.mesh_impl(self)
        values = self.forward(impl, *(lowering.tensors[x] for x in self.inputs))
        for output, value in zip(self.outputs, values, strict=True):
            lowering.set_tensor_lowering(output, value)

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        self.is_differentiated = True
        gradients = iter(_Gradient(self, grad_ys).outputs)
        return [next(gradients) if x in self.differentiable_inputs else None for x in self.inputs]

    def defer_allreduce(self, impl: mtf.MeshImpl, slices: Slices, result: mtf.Tensor) -> Slices:
        """Marks `slices` as partial sums over the sharded dimensions that `result` lacks.

        The all-reduce waits for the first use, so that sums of gradients share one.
        """
        dims = [dim for x in self.inputs + self.outputs for dim in x.shape]
        result_axes = get_sharding_axes(impl, result.shape)
        axes = [axis for axis in get_sharding_axes(impl, dims) if axis not in result_axes]
        return mtf.LazyAllreduceSum(impl, slices, axes) if axes else slices


class _Gradient(MeshOperation):
    def __init__(self, primal: MeshOperation, grad_ys: Sequence[mtf.Tensor | None]) -> None:
        self._primal = primal
        self._has_gradient = [gradient is not None for gradient in grad_ys]
        present_grads = [gradient for gradient in grad_ys if gradient is not None]
        outputs = [(x.shape, x.dtype) for x in primal.differentiable_inputs]
        super().__init__(present_grads, outputs, "gradient")

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        present_grads = iter(inputs)
        return self._primal.backward(
            impl, *(next(present_grads) if g else None for g in self._has_gradient)
        )


def get_sharding_axes(impl: mtf.MeshImpl, dims: Iterable[mtf.Dimension]) -> list[int]:
    """The mesh axes that shard `dims`, which one operation uses together."""
    dim_by_axis: dict[int, str] = {}
    for dim in dims:
        axis = impl.tensor_dimension_to_mesh_axis(dim)
        if axis is None or impl.shape[axis].size == 1:
            continue
        if dim_by_axis.setdefault(axis, dim.name) != dim.name:
            raise UsageError(
                f"Dimensions {dim_by_axis[axis]!r} and {dim.name!r} are used together, so they "
                f"can't both be sharded over mesh axis {impl.shape[axis].name!r}."
            )
    return sorted(dim_by_axis)


def require_unsharded(impl: mtf.MeshImpl, dims: Dims, operation: str) -> None:
    for dim in dims:
        for axis in get_sharding_axes(impl, [dim]):
            raise UsageError(
                f"{operation} needs dimension {dim.name!r} (size {dim.size}) replicated, but the "
                f"layout shards it over mesh axis {impl.shape[axis].name!r}."
            )


def get_shard_offset(impl: mtf.MeshImpl, dim: mtf.Dimension) -> Slices | int:
    """Where each device's part of `dim` starts."""
    for axis in get_sharding_axes(impl, [dim]):
        (size,) = impl.slice_shape(mtf.Shape([dim]))
        return impl.slicewise(tf.multiply, impl.laid_out_pcoord(axis), size)
    return 0


def is_in_xla_context() -> bool:
    """Whether the code being traced is compiled by XLA, and so needs static shapes."""
    if tf.executing_eagerly():
        return False
    return tf2.__internal__.get_enclosing_xla_context() is not None


def get_shape_list(x: tf.Tensor) -> list[Any]:
    """The shape of `x`: ints where known, tensors elsewhere.

    In inference the batch and the length are dynamic, so their `Dimension` is only a bound.
    Unlike indexing `x.shape`, this gives the same after `tf.disable_v2_behavior()`.
    """
    static = x.shape.as_list()
    if None not in static:
        return static
    dynamic = tf.unstack(tf.shape(x))
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


def pad_axis(x: tf.Tensor, axis: int, before: Any, after: Any) -> tf.Tensor:
    if isinstance(before, int) and isinstance(after, int) and not before + after:
        return x
    padded = tf.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.shape.rank)])
    padded.set_shape([None if i == axis else size for i, size in enumerate(x.shape)])
    return padded


def slice_axis(x: tf.Tensor, axis: int, start: Any, stop: Any) -> tf.Tensor:
    """`tf.slice`, whose gradient is far faster than that of Python's slicing."""
    if isinstance(start, int) and isinstance(stop, int) and (start, stop) == (0, x.shape[axis]):
        return x
    others = [-1] * (x.shape.rank - axis - 1)
    begin = [start if i == axis else 0 for i in range(x.shape.rank)]
    part = tf.slice(x, begin, [-1] * axis + [stop - start, *others])
    part.set_shape([None if i == axis else size for i, size in enumerate(x.shape)])
    return part
