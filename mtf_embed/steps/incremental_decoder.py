"""Our transformer on a mesh, as the step function that decoding asks for."""

from typing import Any, NamedTuple

from mtf_embed.compat import mtf, tf
from mtf_embed.decoding.next_token import NextTokenDistribution, make_token_masks
from mtf_embed.mesh.program import Program
from mtf_embed.ops import kv_cache
from mtf_embed.ops.base import get_shape_list, get_sharding_axes
from mtf_embed.ops.routing import RowIndices
from mtf_embed.ops.slicewise import map_slices
from mtf_embed.transformer.model import Features, Transformer


class _State(NamedTuple):
    position: tf.Tensor  # [prompts]
    caches: list[list[tf.Tensor]]  # Each tensor's slices.
    constants: list[list[tf.Tensor]]


class TransformerDecoder:
    """Reads the prompts in one pass, then one position at a time.

    The first `prompt_lengths` of each row's "inputs" are real. Without
    `has_prompts`, that is 0 for every row, and the decoder's first pass is skipped.
    """

    def __init__(
        self,
        program: Program,
        model: Transformer,
        features: Features,
        prompt_lengths: tf.Tensor,
        beams: int,
        blocked_ids: tf.Tensor,
        has_prompts: bool,
    ) -> None:
        self._program, self._model, self.beams = program, model, beams
        self._masks = make_token_masks(
            model.softmax.clusters, model.first_output_id, blocked_ids, model.may_block_tail_ids
        )
        self._batch, self._length = features["inputs"].shape
        self._beam = mtf.Dimension("beam", beams)
        _, context = model.read(
            features,
            "first_part",
            initial_position=program.shard_tensor(prompt_lengths, [self._batch]),
        )
        caches = [self._tile_beams(state) for state in context.new_states]
        constants = list(context.constant_states)
        self._has_encoder = context.encoder_sequence_id is not None
        if self._has_encoder:
            constants.append(context.encoder_sequence_id)
        self._cache_shapes = [x.shape for x in caches]
        self._constant_shapes = [x.shape for x in constants]
        is_dynamic = not prompt_lengths.shape.is_fully_defined()
        self.can_drop_rows = is_dynamic and not get_sharding_axes(program.impl, [self._batch])

        program.flush()  # The variables can't be created inside the decoding loop.
        cache_slices = [program.export_slices(x) for x in caches]
        if not has_prompts:
            rows = get_shape_list(program.export_slices(features["inputs"])[0])[0]
            cache_slices = tf.nest.map_structure(lambda x: _make_empty_cache(x, rows), cache_slices)
        cache_slices = tf.nest.map_structure(kv_cache.copy_for_inplace_update, cache_slices)
        self.initial_state = _State(
            prompt_lengths, cache_slices, [program.export_slices(x) for x in constants]
        )

    def _tile_beams(self, state: mtf.Tensor) -> mtf.Tensor:
        def repeat(x: tf.Tensor) -> tf.Tensor:
            return tf.stack([x] * self.beams, 1)

        return map_slices(repeat, [state], [self._batch, self._beam, *state.shape[1:]])

    def read(self, state: _State, ids: tf.Tensor) -> tuple[mtf.Tensor, _State]:
        """The output for `ids`, [prompts, beams], at the next position."""
        program = self._program
        constants = list(map(program.import_slices, state.constants, self._constant_shapes))
        hidden, context = self._model.step(
            program.shard_tensor(ids, [self._batch, self._beam]),
            program.shard_tensor(state.position, [self._batch]),
            self._length,
            states=list(map(program.import_slices, state.caches, self._cache_shapes)),
            constant_states=constants,
            encoder_sequence_id=constants[-1] if self._has_encoder else None,
        )
        caches = [program.export_slices(x) for x in context.new_states]
        return hidden, _State(state.position + 1, caches, state.constants)

    def step(
        self, state: _State, ids: tf.Tensor, banned_ids: tf.Tensor | None = None
    ) -> tuple[NextTokenDistribution, _State]:
        hidden, state = self.read(state, ids)
        return make_distribution(self._program, self._model, hidden, self._masks, banned_ids), state

    def gather_state(self, state: _State) -> list[tf.Tensor]:
        """The unsharded KV caches and constants, for a later call."""
        program, shapes = self._program, self._cache_shapes + self._constant_shapes
        return [
            program.gather_tensor(x)
            for x in map(program.import_slices, state.caches + state.constants, shapes)
        ]

    def shard_state(self, tensors: list[tf.Tensor]) -> _State:
        """The inverse of `gather_state`, at the prompts' last position."""
        program, shapes = self._program, self._cache_shapes + self._constant_shapes
        initial = self.initial_state
        slices = []
        for x, shape, like in zip(tensors, shapes, initial.caches + initial.constants, strict=True):
            sizes = [
                size and dim.size for size, dim in zip(like[0].shape.as_list(), shape, strict=True)
            ]
            slices.append(
                program.export_slices(program.shard_tensor(tf.ensure_shape(x, sizes), shape))
            )
        if program.impl.size > 1:  # Replicas on one host would update the same buffer.
            slices = tf.nest.map_structure(kv_cache.copy_for_inplace_update, slices)
        return initial._replace(
            caches=slices[: len(initial.caches)], constants=slices[len(initial.caches) :]
        )

    def reorder(self, state: _State, parents: tf.Tensor) -> _State:
        program = self._program
        sharded_parents = program.shard_tensor(parents, [self._batch, self._beam])
        caches = map(program.import_slices, state.caches, self._cache_shapes)
        return state._replace(
            caches=[program.export_slices(kv_cache.reorder(x, sharded_parents)) for x in caches]
        )


def make_distribution(
    program: Program,
    model: Transformer,
    hidden: mtf.Tensor,
    masks: list[tf.Tensor],
    banned_ids: tf.Tensor | None = None,
) -> NextTokenDistribution:
    """One row for each vector of `hidden`."""
    softmax, vectors = model.softmax, _flatten_rows(program.gather_tensor(hidden))
    head_logits = _flatten_rows(program.gather_tensor(softmax.compute_cluster_logits(0, hidden)))
    dims = [mtf.Dimension("rows", hidden.size // softmax.output_dim.size), softmax.output_dim]

    def compute_tail_logits(index: int, rows: RowIndices) -> tf.Tensor:
        selected = program.shard_tensor(rows.gather_rows(vectors), dims)
        return program.gather_tensor(softmax.compute_cluster_logits(index, selected))

    return NextTokenDistribution(
        softmax.clusters, head_logits, compute_tail_logits, masks, banned_ids
    )


def _flatten_rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def _make_empty_cache(x: tf.Tensor, rows: Any) -> tf.Tensor:
    """Zeros are an empty cache. Not reading `x` lets TensorFlow skip the pass that makes it."""
    shape = [rows, *(size or 1 for size in x.shape.as_list()[1:])]
    return tf.placeholder_with_default(tf.zeros(shape, x.dtype), x.shape)
