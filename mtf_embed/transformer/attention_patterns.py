"""What a position can attend to: all positions, a window, pooled blocks or the encoder.

Keys and values come in as [batch..., heads, length, d_kv], without the length in a decoding step,
and leave as [batch..., heads, memory_length, d_kv]. Each memory owns its cache.
"""

import dataclasses
from collections.abc import Callable, Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.ops import kv_cache
from mtf_embed.ops.pooling import Blocks, assign_blocks
from mtf_embed.ops.reshard import replace_dimension, reshard_dimension
from mtf_embed.ops.slicewise import broadcast_to_rows, make_indices, map_elementwise, map_slices
from mtf_embed.ops.windows import join_blocks, make_frames
from mtf_embed.transformer.context import Context, get_or_build
from mtf_embed.transformer.masks import TokenPositions, get_segment_ids

TensorList = Sequence[mtf.Tensor]
Project = Callable[[], TensorList]
MEMORY_LENGTH = "memory_length"


@dataclasses.dataclass(frozen=True)
class Memory:
    """Every position of the sequence itself. The other memories override what differs."""

    is_encoder = False
    has_attention_sink = False
    has_key_per_position = True

    @property
    def window(self) -> int | None:
        return None

    def get_unframed(self) -> "Memory":
        """The same memory for a kernel that skips masked blocks by itself."""
        return self

    def get_keys_and_values(self, context: Context, project: Project) -> TensorList:
        """The keys and values to attend to. `project` makes the new ones."""
        new = project()
        if context.mode == "incremental":
            caches = context.get_states(len(new))
            stored = [self.update_cache(context, *pair) for pair in zip(caches, new, strict=True)]
            context.record_new_states(stored)
            return stored
        if context.mode == "first_part":
            context.record_new_states([self.prefill(context, value) for value in new])
        return [self.arrange(context, value) for value in new]

    def get_key_positions(
        self, context: Context, queries: TokenPositions, keys: mtf.Tensor
    ) -> TokenPositions:
        """The positions of the keys from `get_keys_and_values`."""
        if context.mode == "incremental":
            index = self.get_cached_positions(context, make_indices(keys, keys.shape[-2]))
            return TokenPositions(index, None, index)
        return self.arrange_positions(context, queries._replace(priority=context.write_priority))

    def arrange(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        """The memory of a whole sequence."""
        return reshard_dimension(
            x, context.length_dim, mtf.Dimension(MEMORY_LENGTH, context.length_dim.size)
        )

    def arrange_positions(self, context: Context, positions: TokenPositions) -> TokenPositions:
        return positions.map(lambda x: self.arrange(context, x))

    def prefill(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        """The cache after the prompts."""
        return self.arrange(context, x)

    def update_cache(self, context: Context, cached: mtf.Tensor, x: mtf.Tensor) -> mtf.Tensor:
        return self._get_writer(context, cached, x).write(cached, x)

    def get_slot(self, position: tf.Tensor, *, slots: int) -> tf.Tensor:
        """Where in a cache of `slots` a position is stored."""
        return position

    def _get_writer(
        self, context: Context, cached: mtf.Tensor, x: mtf.Tensor
    ) -> kv_cache.KVCacheWriter:
        def make() -> kv_cache.KVCacheWriter:
            slot = map_elementwise(self.get_slot, context.position, slots=cached.shape[-2].size)
            return kv_cache.KVCacheWriter(slot, x)

        return get_or_build(context, ("writer", self, *cached.shape), make)

    def get_cached_positions(self, context: Context, slot: mtf.Tensor) -> mtf.Tensor:
        """The position that each slot of the cache stands for."""
        return slot

    def group(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        """Lays out a tensor of the queries to match the memory."""
        return x

    def ungroup(self, context: Context, x: mtf.Tensor, queries: TokenPositions) -> mtf.Tensor:
        return x


@dataclasses.dataclass(frozen=True)
class EncoderMemory(Memory):
    """The encoder's output, projected once for each input and shared by its beams."""

    is_encoder = True

    def get_keys_and_values(self, context: Context, project: Project) -> TensorList:
        if context.mode == "incremental":
            return context.get_constant_state(), context.get_constant_state()
        keys_and_values = project()
        if context.mode == "first_part":
            for constant in keys_and_values:
                context.record_constant_state(constant)
        return keys_and_values

    def get_key_positions(
        self, context: Context, queries: TokenPositions, keys: mtf.Tensor
    ) -> TokenPositions:
        index, segment = (
            make_indices(keys, keys.shape[-2]),
            get_segment_ids(context.encoder_sequence_id),
        )
        if segment is not None and queries.segment is None:
            return TokenPositions(
                map_elementwise(lambda s, i: tf.where_v2(s > 0, i, -1), segment, index)
            )
        return TokenPositions(index, segment)


@dataclasses.dataclass(frozen=True)
class WindowMemory(Memory):
    """The positions less than `size` away. Queries go in blocks; the cache is a ring."""

    size: int

    @property
    def window(self) -> int:
        return self.size

    def get_unframed(self) -> Memory:
        return _UnframedWindowMemory(self.size)

    def _get_block_dim(self, context: Context) -> mtf.Dimension:
        return mtf.Dimension("within_block", min(self.size, context.length_dim.size))

    def arrange(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        step = self._get_block_dim(context).size
        frame = mtf.Dimension(
            MEMORY_LENGTH, step * (2 if context.model.fully_autoregressive else 3)
        )
        return make_frames(x, context.length_dim, frame, step, before=step)

    def arrange_positions(self, context: Context, positions: TokenPositions) -> TokenPositions:
        # Frames are padded with zeros, which must come out as empty slots.
        framed = super().arrange_positions(context, positions._replace(index=positions.index + 1))
        return framed._replace(index=framed.index + -1)

    def group(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        if context.mode == "incremental":
            return x
        return make_frames(
            x, context.length_dim, self._get_block_dim(context), self._get_block_dim(context).size
        )

    def ungroup(self, context: Context, x: mtf.Tensor, queries: TokenPositions) -> mtf.Tensor:
        if context.mode == "incremental":
            return x
        return join_blocks(x, self._get_block_dim(context), queries.index)

    def prefill(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        ring = mtf.Dimension(MEMORY_LENGTH, self._get_block_dim(context).size)

        def fill_ring(x: tf.Tensor, prompt_length: tf.Tensor) -> tf.Tensor:
            positions = _get_latest_position(
                tf.range(ring.size), prompt_length[..., :1] - 1, size=ring.size
            )
            positions = tf.maximum(positions, 0)
            return tf.gather(x, positions, axis=x.shape.rank - 2, batch_dims=x.shape.rank - 2)

        prompt_length = broadcast_to_rows(context.initial_position, x)
        dims = replace_dimension(x.shape.dims, context.length_dim, ring)
        return map_slices(fill_ring, [x, prompt_length], dims, unsharded_dims=[context.length_dim])

    def get_slot(self, position: tf.Tensor, *, slots: int) -> tf.Tensor:
        return position % slots

    def get_cached_positions(self, context: Context, slot: mtf.Tensor) -> mtf.Tensor:
        dims = [*context.position.shape, *slot.shape]
        return map_elementwise(
            _get_latest_position, slot, context.position, dims=dims, size=slot.size
        )


class _UnframedWindowMemory(WindowMemory):
    arrange, arrange_positions = Memory.arrange, Memory.arrange_positions
    group, ungroup = Memory.group, Memory.ungroup


def _get_latest_position(slot: tf.Tensor, position: tf.Tensor, *, size: int) -> tf.Tensor:
    return position - (position - slot) % size


@dataclasses.dataclass(frozen=True)
class CompressedMemory(Memory):
    """The means of completed blocks of `factor` positions, each at its last position."""

    factor: int
    has_attention_sink = True
    has_key_per_position = False

    def _get_blocks(self, context: Context, index: mtf.Tensor) -> Blocks:
        def assign() -> Blocks:
            segment = get_segment_ids(context.sequence_id)
            return assign_blocks(
                index * 0 if segment is None else segment, self.factor, MEMORY_LENGTH
            )

        return get_or_build(context, self, assign)

    def arrange(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        return self._get_blocks(context, make_indices(x, context.length_dim)).sum_blocks(
            x * (1 / self.factor)
        )

    def arrange_positions(self, context: Context, positions: TokenPositions) -> TokenPositions:
        blocks = self._get_blocks(context, positions.index)
        return positions.map(blocks.gather_at_ends)._replace(index=blocks.end)

    def prefill(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        # The prompt's last block stays partly summed, for the coming steps to complete.
        index = make_indices(x, context.length_dim)
        slot = map_elementwise(
            lambda prompt_length, index: tf.where_v2(
                index < prompt_length, index // self.factor, -1
            ),
            context.initial_position,
            index,
        )
        return (
            self._get_blocks(context, index)._replace(slot=slot).sum_blocks(x * (1 / self.factor))
        )

    def update_cache(self, context: Context, cached: mtf.Tensor, x: mtf.Tensor) -> mtf.Tensor:
        return self._get_writer(context, cached, x).write(cached, x * (1 / self.factor), add=True)

    def get_slot(self, position: tf.Tensor, *, slots: int) -> tf.Tensor:
        return position // self.factor

    def get_cached_positions(self, context: Context, slot: mtf.Tensor) -> mtf.Tensor:
        return slot * self.factor + (self.factor - 1)
