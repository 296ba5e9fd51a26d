"""The loop that sampling and beam search share, and what they need of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from mtf_embed.compat import tf
from mtf_embed.decoding.constraints import Constraints
from mtf_embed.decoding.next_token import NextTokenDistribution
from mtf_embed.ops.base import get_shape_list


class IncrementalDecoder(Protocol):
    """A model that has read its prompts and extends each of them along `beams` hypotheses."""

    beams: int
    # Whether every tensor of the state has the prompts along a dynamic first axis.
    can_drop_rows: bool
    initial_state: Any

    def step(
        self, state: Any, ids: tf.Tensor, banned_ids: tf.Tensor | None = None
    ) -> tuple[NextTokenDistribution, Any]:
        """Reads `ids`, [prompts, beams]. The distribution's rows are those, flattened."""

    def reorder(self, state: Any, parents: tf.Tensor) -> Any:
        """Gives each hypothesis the state of its parent among the same prompt's."""


class DecodeRequest(NamedTuple):
    last_ids: tf.Tensor  # [prompts]: the first ids to read.
    limits: tf.Tensor  # [prompts]: the most ids to add; 0 for a row that only pads the batch.
    capacity: Any  # At least the largest limit.
    constraints: Constraints | None = None


class DecodeState(NamedTuple):
    """Tensors with one row for each prompt that is still being decoded."""

    is_done: tf.Tensor
    result: Any  # A structure of tensors.
    carry: Any


def run_decode_loop(
    decode_one_token: Callable[[tf.Tensor, DecodeState], DecodeState],
    state: DecodeState,
    can_drop_rows: bool,
) -> Any:
    """Calls `decode_one_token(step, state)` until every row is done, and returns the results."""

    def ensure_shapes(new: Any, old: Any) -> Any:
        return tf.nest.map_structure(lambda x, like: tf.ensure_shape(x, like.shape), new, old)

    def body(step: tf.Tensor, results: Any, rows: tf.Tensor, state: DecodeState) -> Any:
        live = rows, ensure_shapes(decode_one_token(step, state), state)
        results = tf.nest.map_structure(
            lambda old, new: tf.tensor_scatter_nd_update(old, rows[:, None], new),
            results,
            live[1].result,
        )

        def drop_finished_rows() -> Any:
            kept = tf.where(~live[1].is_done)[:, 0]
            return tf.nest.map_structure(lambda x: tf.gather(x, kept), live)

        if can_drop_rows:
            return (
                step + 1,
                results,
                *tf.cond(tf.reduce_any(live[1].is_done), drop_finished_rows, lambda: live),
            )
        return step + 1, results, *live

    rows = tf.range(get_shape_list(state.is_done)[0])
    _, results, _, _ = tf.while_loop(
        lambda _step, _results, _rows, state: ~tf.reduce_all(state.is_done),
        body,
        (0, state.result, rows, state),
        parallel_iterations=1,
    )
    return results


def set_column(tokens: tf.Tensor, step: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """`tokens`, [..., capacity], with `ids` at `step`."""
    return tf.where_v2(tf.equal(tf.range(get_shape_list(tokens)[-1]), step), ids[..., None], tokens)
