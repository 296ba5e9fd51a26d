"""Which keys a query attends to, in the form that every attention kernel reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mtf_embed.kernels.arrays import pad_axis

UNBOUNDED = 2**30


class Positions(NamedTuple):
    """Int32 arrays of [batch, length]. A negative segment marks an empty slot."""

    index: jax.Array  # type: ignore[assignment]
    segment: jax.Array

    def pad(self, length: int, segment: int) -> "Positions":
        return Positions(
            pad_axis(self.index, 1, length), pad_axis(self.segment, 1, length, segment)
        )


class Pattern(NamedTuple):
    """A query attends to the keys of its segment at a distance (query - key) within the bounds."""

    min_distance: int
    max_distance: int
    has_sink: bool  # An extra logit of 0, with a value of 0.


def pad_positions(
    queries: Positions, keys: Positions, query_length: int, key_length: int
) -> tuple[Positions, Positions]:
    """The padding on one side matches nothing on the other."""
    return queries.pad(query_length, -2), keys.pad(key_length, -1)


def make_attention_mask(queries: Positions, keys: Positions, pattern: Pattern) -> jax.Array:
    """[batch, queries, keys]"""
    distance = queries.index[:, :, None] - keys.index[:, None]
    is_near = (distance >= pattern.min_distance) & (distance <= pattern.max_distance)
    return is_near & (queries.segment[:, :, None] == keys.segment[:, None])


def classify_blocks(
    queries: Positions, keys: Positions, pattern: Pattern, query_block: int, key_block: int
) -> tuple[jax.Array, jax.Array]:
    """For [batch, query blocks, key blocks]: whether any pair may attend, and whether all do."""

    def get_bounds(x: jax.Array, block: int, axis: int) -> tuple[jax.Array, jax.Array]:
        blocks = jnp.expand_dims(x.reshape(len(x), -1, block), axis)
        return blocks.min(-1), blocks.max(-1)

    query_index, query_segment = (get_bounds(x, query_block, 2) for x in queries)
    key_index, key_segment = (get_bounds(x, key_block, 1) for x in keys)
    nearest, farthest = query_index[0] - key_index[1], query_index[1] - key_index[0]
    has_any = (farthest >= pattern.min_distance) & (nearest <= pattern.max_distance)
    has_any &= (query_segment[0] <= key_segment[1]) & (key_segment[0] <= query_segment[1])
    has_all = (nearest >= pattern.min_distance) & (farthest <= pattern.max_distance)
    has_all &= (query_segment[0] == key_segment[1]) & (key_segment[0] == query_segment[1])
    return has_any, has_all
