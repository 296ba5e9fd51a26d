"""Splits a batch into microbatches whose gradients add up on each device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_embed.compat import mtf, tf
from mtf_embed.errors import UsageError
from mtf_embed.ops.reshard import replace_dimension
from mtf_embed.ops.slicewise import map_slices


def serialize_num_microbatches(
    batch_dim: mtf.Dimension,
    length_dim: mtf.Dimension | int | Mapping[str, int],
    mesh_shape: Any,
    layout_rules: Any,
    tokens_per_microbatch_per_replica: int | None = None,
) -> int:
    """The fewest equal microbatches that keep within the token budget; 1 without a budget.

    A microbatch has at least one sequence per replica. `length_dim` may also be a plain length,
    or t5's dict of lengths, of which the longest counts.
    """
    budget = tokens_per_microbatch_per_replica
    if budget is None:
        return 1
    if budget < 1:
        raise UsageError(f"tokens_per_microbatch_per_replica must be positive, not {budget}.")
    if isinstance(length_dim, Mapping):
        length_dim = max(length_dim.values())
    length = length_dim if isinstance(length_dim, int) else length_dim.size
    impl = mtf.MeshImpl(mesh_shape, layout_rules)
    (per_replica,) = impl.slice_shape(mtf.Shape([batch_dim]))
    max_size = min(max(1, budget // length), per_replica)
    return per_replica // next(size for size in range(max_size, 0, -1) if per_replica % size == 0)


def sum_over_microbatches(
    function: Callable[[dict[str, mtf.Tensor]], Sequence[mtf.Tensor]],
    features: dict[str, mtf.Tensor],
    batch_dim: mtf.Dimension,
    count: int,
) -> list[mtf.Tensor]:
    """Sums each result of `function` over `count` microbatches, with one all-reduce at the end."""
    if count == 1:
        return list(function(features))
    microbatch_dim = mtf.Dimension(batch_dim.name, batch_dim.size // count)

    def slice_microbatch(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(x, [count, -1, *x.shape[1:]]), index)

    def body(index: mtf.Tensor) -> list[mtf.Tensor]:
        microbatch = {
            name: map_slices(
                slice_microbatch,
                [x, index],
                replace_dimension(x.shape.dims, batch_dim, microbatch_dim),
            )
            for name, x in features.items()
        }
        return [index + 1, *function(microbatch)]

    start = mtf.constant(next(iter(features.values())).mesh, 0, dtype=tf.int32)
    _, *sums = mtf.while_loop(
        lambda index: mtf.less(index, count),
        body,
        [start],
        has_accumulators=True,
        parallel_iterations=1,
    )
    return sums
