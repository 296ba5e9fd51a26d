"""The attention mask, derived from the positions of the queries and keys."""

from collections.abc import Callable
from typing import NamedTuple

from mtf_embed.compat import mtf, tf
from mtf_embed.ops.slicewise import make_indices, map_elementwise
from mtf_embed.transformer.context import Context


class TokenPositions(NamedTuple):
    """The positions of queries or keys. A tensor has only the dimensions that it varies along."""

    index: mtf.Tensor  # type: ignore[assignment]  # In the row; negative for an empty slot.
    segment: mtf.Tensor | None = None  # Which packed example; None if there is only one.
    priority: mtf.Tensor | None = None  # None if order does not matter.
    priority_limit: mtf.Tensor | None = None  # Queries of this priority or more can't see the key.

    def map(self, function: Callable[[mtf.Tensor], mtf.Tensor]) -> "TokenPositions":
        return TokenPositions(*(None if x is None else function(x) for x in self))  # type: ignore[arg-type]


def get_segment_ids(sequence_id: object) -> mtf.Tensor | None:
    """Upstream also uses the int 1 for "one example in each row"."""
    return sequence_id if isinstance(sequence_id, mtf.Tensor) else None


def get_subtree_ends(context: Context) -> mtf.Tensor | None:
    """Upstream's contexts have none."""
    return getattr(context, "subtree_ends", None)


def get_query_positions(context: Context, x: mtf.Tensor) -> TokenPositions:
    if context.mode == "incremental":
        return TokenPositions(context.position, None, context.position)
    # Distances in a prefix tree are differences in depth.
    subtree_ends = get_subtree_ends(context)
    index = make_indices(x, context.length_dim) if subtree_ends is None else context.position
    segment = get_segment_ids(context.sequence_id)
    return TokenPositions(index, segment, context.read_priority, subtree_ends)


def make_attention_mask(
    queries: TokenPositions, keys: TokenPositions, window: int | None = None
) -> mtf.Tensor:
    """True where a query may attend to a key."""

    def is_valid(index: tf.Tensor) -> tf.Tensor:
        return index >= 0

    def is_in_window(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        return tf.abs(query - key) < window

    rules: list[tuple[Callable[..., tf.Tensor], list[mtf.Tensor | None]]] = [
        (is_in_window, [queries.index, keys.index if window else None]),
        (tf.greater_equal, [queries.priority, keys.priority]),
        (tf.less, [queries.priority, keys.priority_limit]),
        (tf.equal, [queries.segment, keys.segment]),
    ]
    # The logits' order. With the batch innermost, a long mask takes ten times as long.
    by_rank = sorted(filter(None, queries), key=lambda x: -x.shape.ndims)
    order = [dim for x in [*by_rank, *filter(None, keys)] for dim in x.shape]
    order.sort(key=lambda dim: dim == keys.index.shape[-1])

    def combine(function: Callable[..., tf.Tensor], *operands: mtf.Tensor) -> mtf.Tensor:
        dims = sorted({dim for x in operands for dim in x.shape}, key=order.index)
        return map_elementwise(function, *operands, dims=dims, dtype=tf.bool)

    mask = combine(is_valid, keys.index)
    for rule, operands in rules:
        if None not in operands:
            mask = combine(tf.logical_and, combine(rule, *operands), mask)
    return mask
