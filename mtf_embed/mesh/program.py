"""A Mesh TensorFlow graph that is lowered as it grows, so that TensorFlow code can drive it."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import BoundMesh, Dims, get_sharding_axes
from mtf_embed.ops.reshard import get_replicated_dim, reshard_dimension

TensorDict = dict[str, tf.Tensor]


class Program(mtf.Lowering):
    """Lowers pending operations into the current TensorFlow context whenever a value is asked for.

    A `tf.while_loop` body can thus hold mesh operations, once the variables exist outside it.
    Slices may have a dynamic size (None): the dimension's size is then only an upper bound.
    """

    find_stops: Any = None  # The host's function for stop strings.

    def __init__(self, impl: mtf.MeshImpl) -> None:
        graph = mtf.Graph()
        self.mesh, self.impl = BoundMesh(graph, impl), impl
        super().__init__(graph, {self.mesh: impl}, autostack=False)
        self._lowered = 0

    def shard_tensor(self, value: tf.Tensor, dims: Dims) -> mtf.Tensor:
        """Shards a TensorFlow tensor over the mesh."""
        copies = self.impl.slicewise(tf.identity, value)
        x = self.import_slices(copies.tensor_list, [self._get_unsharded(dim) for dim in dims])
        for old, new in zip(x.shape, dims, strict=True):
            x = x if old == new else reshard_dimension(x, old, new)
        return x

    def import_feature(self, x: tf.Tensor, dims: Dims) -> mtf.Tensor:
        """A step's input of [batch, length] whose spec `is_sharded`."""
        return self.shard_tensor(x, dims)

    def get_batch_shape(self, feature: tf.Tensor) -> list[int | None]:
        """The shape of such an input over all devices."""
        return feature.shape.as_list()

    def build_loop(self, build: Callable[[], TensorDict]) -> TensorDict:
        """Builds a loop of many small operations."""
        return build()

    def gather_tensor(self, x: mtf.Tensor) -> tf.Tensor:
        """The unsharded value of `x`, by all-gather."""
        for dim in x.shape:
            x = (
                x
                if self._get_unsharded(dim) == dim
                else reshard_dimension(x, dim, get_replicated_dim(dim))
            )
        return self.export_slices(x)[0]

    def export_slices(self, x: mtf.Tensor) -> list[tf.Tensor]:
        """Each device's part of `x`, fit to be a loop variable."""
        self.flush()
        return self.tensors[x].to_laid_out_tensor().tensor_list

    def import_slices(self, slices: Sequence[tf.Tensor], dims: Dims) -> mtf.Tensor:
        """The inverse of `export_slices`."""
        laid_out = self.impl.LaidOutTensor(list(slices))
        return mtf.import_laid_out_tensor(self.mesh, laid_out, mtf.Shape(list(dims)))

    def flush(self) -> None:
        for operation in self.graph.operations[self._lowered :]:
            with tf.name_scope(operation.name):
                operation.lower(self)
        self._lowered = len(self.graph.operations)

    def verify_slice_shapes(self, tensor: mtf.Tensor, laid_out_tensor: object) -> None:
        actual = laid_out_tensor.slice_shape  # type: ignore[attr-defined]
        expected = self.impl.slice_shape(tensor.shape)
        if not tf.TensorShape(actual).is_compatible_with(expected):
            raise ValueError(f"{tensor} has slices of shape {actual}, not {expected}.")

    def _get_unsharded(self, dim: mtf.Dimension) -> mtf.Dimension:
        return get_replicated_dim(dim) if get_sharding_axes(self.impl, [dim]) else dim
