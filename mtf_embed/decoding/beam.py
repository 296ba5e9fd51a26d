"""Beam search with the length penalty of Wu et al. (2016)."""

from typing import Any, NamedTuple

from mtf_embed.compat import tf
from mtf_embed.decoding.loop import (
    DecodeRequest,
    DecodeState,
    IncrementalDecoder,
    run_decode_loop,
    set_column,
)
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.base import get_shape_list
from mtf_embed.special_tokens import END_ID


class Hypotheses(NamedTuple):
    """Best first. Where a prompt has fewer than `beams`, the others have `MASK_VALUE`."""

    ids: tf.Tensor  # [prompts, beams, capacity]
    log_probs: tf.Tensor  # [prompts, beams]


class _BeamState(NamedTuple):
    model_state: Any
    last_ids: tf.Tensor  # [prompts, beams]
    alive: Hypotheses
    prompts: tf.Tensor  # Their indices in the request.
    finished_scores: tf.Tensor  # Of the hypotheses in `DecodeState.result`.
    finished_count: tf.Tensor


def _gather_beams(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, index, axis=1, batch_dims=1)


def beam_search(
    decoder: IncrementalDecoder,
    request: DecodeRequest,
    length_penalty: float,
    hypothesis_count: Any,
) -> Hypotheses:
    """Ranks hypotheses by log-probability / ((5 + length) / 6)^penalty.

    A hypothesis finishes with the end token or a stop string, or at the limit, if it is among the
    step's best `beams`. A prompt is done when no alive hypothesis can still enter the best
    `hypothesis_count`, or when `beams` have finished and none would enter if it finished now.
    """
    beams, (count,), constraints = (
        decoder.beams,
        get_shape_list(request.limits),
        request.constraints,
    )
    width = 2 * beams  # Each beam has one end token, so at least half of these stay alive.

    def compute_penalty(length: tf.Tensor) -> tf.Tensor:
        return ((5 + tf.cast(length, tf.float32)) / 6) ** length_penalty

    def decode_one_token(step: tf.Tensor, state: DecodeState) -> DecodeState:
        search: _BeamState = state.carry
        limits = tf.gather(request.limits, search.prompts)
        banned_ids = constraints and constraints.get_banned_ids(
            search.prompts, search.alive.ids, step
        )
        distribution, model_state = decoder.step(search.model_state, search.last_ids, banned_ids)
        by_beam = distribution.get_top_k(width, search.alive.log_probs)
        log_probs, ids = (tf.reshape(x, [-1, beams * width]) for x in by_beam)
        log_probs, order = tf.math.top_k(log_probs, width)
        ids, parents = _gather_beams(ids, order), order // width
        tokens = set_column(_gather_beams(search.alive.ids, parents), step, ids)

        is_last = step + 1 >= limits
        ends = tf.equal(ids, END_ID) | is_last[:, None]
        if constraints:
            ends |= constraints.find_stops(search.prompts, tokens, step)
        finishes = (ends & (log_probs > MASK_VALUE / 2) & ~state.is_done[:, None])[:, :beams]
        scores = tf.where_v2(finishes, log_probs[:, :beams] / compute_penalty(step + 1), MASK_VALUE)
        scores, best = tf.math.top_k(tf.concat([search.finished_scores, scores], 1), beams)
        pairs = zip(state.result, (tokens, log_probs), strict=True)
        finished = Hypotheses(*(_gather_beams(tf.concat(pair, 1), best) for pair in pairs))
        finished_count = search.finished_count + tf.reduce_sum(tf.cast(finishes, tf.int32), 1)

        log_probs, alive = tf.math.top_k(tf.where_v2(ends, MASK_VALUE, log_probs), beams)
        best_case_length = tf.where_v2(finished_count >= beams, step + 1, limits)
        threshold = tf.gather(scores, hypothesis_count - 1, axis=1)
        is_converged = log_probs[:, 0] / compute_penalty(best_case_length) <= threshold
        search = _BeamState(
            decoder.reorder(model_state, _gather_beams(parents, alive)),
            _gather_beams(ids, alive),
            Hypotheses(_gather_beams(tokens, alive), log_probs),
            search.prompts,
            scores,
            finished_count,
        )
        return DecodeState(state.is_done | is_last | is_converged, finished, search)

    empty = Hypotheses(
        tf.zeros([count, beams, request.capacity], tf.int32), tf.fill([count, beams], MASK_VALUE)
    )
    search = _BeamState(
        decoder.initial_state,
        tf.tile(request.last_ids[:, None], [1, beams]),
        empty._replace(log_probs=tf.tile([[0.0] + [MASK_VALUE] * (beams - 1)], [count, 1])),
        tf.range(count),
        empty.log_probs,
        tf.zeros([count], tf.int32),
    )
    state = DecodeState(request.limits <= 0, empty, search)
    return run_decode_loop(decode_one_token, state, decoder.can_drop_rows)
