"""What one device of a mesh would hold and send, found from its graph without running it."""

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.base import Slices

_Placement = mtf.placement_mesh_impl.PlacementMeshImpl
# These give their first input's memory a new name.
_VIEWS = {"ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"}


def count_bytes(x: tf.Tensor, dynamic_size: int = 1) -> int:
    if x.shape.rank is None or not x.dtype.is_numpy_compatible:
        return 0
    shape = x.shape.as_list()
    return x.dtype.size * math.prod(dynamic_size if size is None else size for size in shape)


class SingleDeviceMeshImpl(_Placement):  # type: ignore[misc, valid-type]
    """Lowers only the first device's program, and counts the bytes that its collectives take.

    A size that is only known at run time counts as `dynamic_size`.
    """

    def __init__(self, shape: Any, layout: Any, dynamic_size: int) -> None:
        super().__init__(shape, layout, [""])
        self.collective_bytes, self._dynamic_size = 0, dynamic_size

    class LaidOutVariable:
        def __init__(self, variable: mtf.Variable, impl: mtf.MeshImpl) -> None:
            value = tf.placeholder(variable.slice_dtype, impl.slice_shape(variable.shape))
            self.laid_out_tensor = impl.LaidOutTensor([value])

        def assign_to_slices(self, assign: Any, values: Sequence[tf.Tensor]) -> tf.Operation:
            return tf.group(values)

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> Slices:
        return self.LaidOutTensor(self.make_slices(tf_x, x.shape)[:1])

    def laid_out_pnum(self) -> Slices:
        return self.LaidOutTensor([tf.constant(0)])

    def laid_out_pcoord(self, mesh_axis: int) -> Slices:
        return self.laid_out_pnum()

    def _record_collective(self, x: Slices) -> Slices:
        x = x.to_laid_out_tensor()
        self.collective_bytes += count_bytes(x.tensor_list[0], self._dynamic_size)
        return x

    def allreduce(self, x: Slices, mesh_axes: Sequence[int], reduction_fn_string: str) -> Slices:
        return self._record_collective(x) if mesh_axes else x

    def allconcat(self, x: Slices, mesh_axis: int, concat_axis: int) -> Slices:
        parts = self.shape[mesh_axis].size
        return self._record_collective(
            self.slicewise(lambda x: tf.concat([x] * parts, concat_axis), x)
        )

    def alltoall(self, x: Slices, mesh_axis: int, split_axis: int, concat_axis: int) -> Slices:
        def exchange(x: tf.Tensor) -> tf.Tensor:
            return tf.concat(tf.split(x, self.shape[mesh_axis].size, split_axis), concat_axis)

        return self._record_collective(self.slicewise(exchange, x))

    def receive(self, x: Slices, mesh_axis: int, source_pcoord: Any) -> Slices:
        return self._record_collective(x)


def estimate_peak_bytes(
    results: Iterable[tf.Tensor],
    excluded: Collection[tf.Tensor],
    dynamic_size: int,
    loop_bytes: int,
) -> int:
    """The most memory in use while `results` are computed in the order that they were built.

    Inputs and the tensors in `excluded` don't count. A loop holds `loop_bytes` while it runs.
    """
    needed: dict[tf.Operation, None] = {}
    pending = [x.op for x in results]
    graph = pending[0].graph
    while pending:
        if (operation := pending.pop()) not in needed:
            needed[operation] = None
            pending += [x.op for x in operation.inputs]
    operations = [operation for operation in graph.get_operations() if operation in needed]

    def get_buffer_name(x: tf.Tensor) -> str:
        return get_buffer_name(x.op.inputs[0]) if x.op.type in _VIEWS else x.name

    use_counts = collections.Counter(
        get_buffer_name(x) for operation in operations for x in operation.inputs
    )
    excluded_buffers, live, peak_bytes = set(map(get_buffer_name, excluded)), {}, 0
    for operation in operations:
        if operation.inputs and operation.type not in _VIEWS:
            for x in operation.outputs:
                if use_counts[x.name] and x.name not in excluded_buffers:
                    live[x.name] = count_bytes(x, dynamic_size)
        peak_bytes = max(
            peak_bytes, sum(live.values()) + loop_bytes * operation.type.endswith("While")
        )
        for name in map(get_buffer_name, operation.inputs):
            use_counts[name] -= 1
            if not use_counts[name]:
                live.pop(name, None)
    return peak_bytes
