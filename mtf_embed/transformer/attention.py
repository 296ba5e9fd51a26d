"""Multi-head attention. The four kinds differ only in their memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from mtf_embed.compat import mtf, tf
from mtf_embed.errors import make_unknown_name_error
from mtf_embed.ops.attention import attend_fused
from mtf_embed.ops.base import get_mesh_impl, get_sharding_axes
from mtf_embed.ops.dropout import apply_dropout, is_dropout_active, make_token_keys
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.kernel_calls import has_fused_kernels
from mtf_embed.ops.slicewise import make_indices, map_slices, map_slices_to_outputs
from mtf_embed.ops.softmax import softmax
from mtf_embed.ops.windows import slice_spans
from mtf_embed.transformer.attention_patterns import MEMORY_LENGTH, Memory
from mtf_embed.transformer.context import Context, get_or_build
from mtf_embed.transformer.layer import Layer, apply_dense, create_matrix
from mtf_embed.transformer.masks import (
    TokenPositions,
    get_query_positions,
    get_subtree_ends,
    make_attention_mask,
)
from mtf_embed.transformer.positions import apply_rotary_embedding, get_bias_by_offset, look_up_bias

_POSITIONS = ("rotary", "relative", "learned", "grid")
# Smaller or more blocks of queries cost as much in copies and compilation as they save.
MIN_QUERY_BLOCK, _MAX_QUERY_BLOCKS = 128, 8

# Slices one block out of any tensor of the queries or of the memory.
_SliceBlock = Callable[[mtf.Tensor], mtf.Tensor]


@dataclasses.dataclass(eq=False)
class Attention(Layer):
    """Attention to `memory`. The model itself adds "learned" and "grid" positions."""

    memory: Memory = dataclasses.field(default_factory=Memory)
    num_heads: int = 8
    d_kv: int = 64
    positions: str = "rotary"
    relative_buckets: int = 32
    relative_max_distance: int = 128
    dropout_rate: float = 0.0
    span: int | None = None  # Masks the positions this far away or farther.

    supports_open_shapes = True

    def __post_init__(self) -> None:
        if self.positions not in _POSITIONS:
            raise make_unknown_name_error("positions", self.positions, _POSITIONS)
        self._heads = mtf.Dimension("heads", self.num_heads)
        self._d_kv = mtf.Dimension("d_kv", self.d_kv)
        self._bias_arguments = self._heads, self.relative_buckets, self.relative_max_distance
        # Offsets between two different sequences mean nothing.
        self._positions = None if self.memory.is_encoder else self.positions
        limits = [self.memory.window, None if self.memory.is_encoder else self.span]
        self._window = min(filter(None, limits), default=None)

    def call(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        impl = get_mesh_impl(context.mesh)
        is_replicated = impl is not None and not get_sharding_axes(impl, [context.length_dim])
        has_dropout = is_dropout_active(context, self.dropout_rate)
        is_fused = has_fused_kernels(impl) and context.mode != "incremental" and not has_dropout
        is_tree = get_subtree_ends(context) is not None
        is_fused &= not is_tree
        is_unframed = is_tree or (is_fused and is_replicated)
        memory = self.memory.get_unframed() if is_unframed else self.memory
        queries, *keys_and_values = self._project(context, "q" if memory.is_encoder else "qkv", x)
        keys, values = memory.get_keys_and_values(
            context, lambda: keys_and_values or self._project(context, "kv", context.encoder_output)
        )
        token_positions = get_or_build(
            context, "query_positions", lambda: get_query_positions(context, x)
        )
        positions = get_or_build(
            context,
            ("positions", memory),
            lambda: (
                token_positions.map(functools.partial(memory.group, context)),
                memory.get_key_positions(context, token_positions, keys),
            ),
        )
        operands = memory.group(context, queries), keys, values
        if is_fused:
            attended = self._attend_fused(context, operands, positions, is_replicated)
        else:
            dropout_coordinates = []
            if has_dropout:
                keys_of_queries = memory.group(context, make_token_keys(context, x.shape[:-1]))
                dropout_coordinates = [
                    keys_of_queries,
                    make_indices(queries, self._heads),
                    positions[1].index,
                ]
            attended = self._attend(
                context, operands, positions, dropout_coordinates, is_replicated and not is_tree
            )
        attended = memory.ungroup(context, attended, token_positions)
        return apply_dense(context, "o", attended, x.shape[-1:], [self._heads, self._d_kv])

    def _attend(
        self,
        context: Context,
        operands: Sequence[mtf.Tensor],
        positions: tuple[TokenPositions, TokenPositions],
        dropout_coordinates: list[mtf.Tensor],
        is_replicated: bool,
    ) -> mtf.Tensor:
        """The reference, which stores the logits."""
        memory = self.memory

        def make_mask() -> list[mtf.Tensor]:
            biases = [
                look_up_bias(x, *(y.index for y in positions)) for x in self._get_bias(context)
            ]
            return [make_attention_mask(*positions, self._window), *biases]

        mask = get_or_build(
            context,
            ("mask", memory, self._window, self._positions, *self._bias_arguments),
            make_mask,
        )

        def attend(slice_block: _SliceBlock = lambda x: x) -> mtf.Tensor:
            queries, keys, values = map(slice_block, operands)
            logits = einsum(queries, keys, [*queries.shape[:-1], keys.shape[-2]])
            weights = softmax(
                logits,
                *map(slice_block, mask),
                scale=self.d_kv**-0.5,
                has_sink=memory.has_attention_sink,
            )
            if dropout_coordinates:
                weights = apply_dropout(
                    weights, self.dropout_rate, *map(slice_block, dropout_coordinates)
                )
            return einsum(weights, values, queries.shape)

        count = min(context.length_dim.size // MIN_QUERY_BLOCK, _MAX_QUERY_BLOCKS)
        is_full_pass = is_replicated and context.mode in ("train", "eval")
        if count > 1 and is_full_pass and memory == Memory() and context.model.fully_autoregressive:
            return _attend_causal_blocks(attend, context.length_dim, count)
        return attend()

    def _attend_fused(
        self,
        context: Context,
        operands: Sequence[mtf.Tensor],
        positions: tuple[TokenPositions, TokenPositions],
        is_replicated: bool,
    ) -> mtf.Tensor:
        is_causal = all(side.priority is not None for side in positions)
        # Under a causal mask, no real token sees the padding after it.
        has_segments = all(side.segment is not None for side in positions) and (
            context.is_packed or not is_causal
        )
        query_positions, key_positions = (
            (side.index, side.segment if has_segments else side.index * 0) for side in positions
        )
        return attend_fused(
            operands,
            self._heads,
            query_positions,
            key_positions,
            self._get_bias(context),
            is_causal=is_causal,
            window=self._window,
            has_sink=self.memory.has_attention_sink,
            is_contiguous=is_replicated and self.memory.has_key_per_position,
            has_segments=has_segments,
        )

    def _get_bias(self, context: Context) -> list[mtf.Tensor]:
        """With relative positions, their table; else nothing."""
        return (
            [get_bias_by_offset(context, *self._bias_arguments)]
            if self._positions == "relative"
            else []
        )

    def _project(self, context: Context, names: str, x: mtf.Tensor) -> list[mtf.Tensor]:
        """From [batch..., length, d_model] to [batch..., heads, length, d_kv], length or not."""
        length = [dim for dim in x.shape if dim.name in (context.length_dim.name, MEMORY_LENGTH)]
        dims = [*(x.shape - length)[:-1], self._heads, *length, self._d_kv]
        weights = [
            create_matrix(context, name, [self._heads, self._d_kv], x.shape[-1:]) for name in names
        ]
        if context.train and len(names) > 1:
            # One wide matmul has faster gradients. Inference would only pay for the copy.
            part = mtf.Dimension("projection", len(names))
            joined = map_slices(lambda *parts: tf.stack(parts), weights, [part, *weights[0].shape])
            joined = einsum(x, joined, [part, *dims])
            results = map_slices_to_outputs(tf.unstack, [joined], [(dims, x.dtype)] * len(names))
        else:
            results = [einsum(x, weight, dims) for weight in weights]
        is_rotary = self._positions == "rotary"
        return [
            apply_rotary_embedding(context, y) if is_rotary and name != "v" else y
            for name, y in zip(names, results, strict=True)
        ]


def _attend_causal_blocks(
    attend: Callable[[_SliceBlock], mtf.Tensor], length: mtf.Dimension, count: int
) -> mtf.Tensor:
    """Attends with `count` blocks of queries, each without the keys that the causal mask hides."""
    stops = [length.size * index // count for index in range(count + 1)]
    blocks = [
        attend(
            functools.partial(slice_spans, spans={length.name: span, MEMORY_LENGTH: (0, span[1])})
        )
        for span in itertools.pairwise(stops)
    ]
    *outer, _, width = blocks[0].shape
    return map_slices(lambda *parts: tf.concat(parts, -2), blocks, [*outer, length, width])
