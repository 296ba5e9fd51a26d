"""Greedy decoding, and sampling with a temperature, top-k and top-p."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtf_embed.compat import tf
from mtf_embed.decoding.loop import (
    DecodeRequest,
    DecodeState,
    IncrementalDecoder,
    run_decode_loop,
    set_column,
)
from mtf_embed.decoding.next_token import NextTokenDistribution
from mtf_embed.decoding.selection import sample_categorical
from mtf_embed.ops.base import get_shape_list
from mtf_embed.ops.prng import hash_coordinates, keys_to_uniform
from mtf_embed.special_tokens import END_ID, PAD_ID

_MIN_TOP_P = 1e-30

# Maps a draw's number to one value in (0, 1) for each row.
Uniform = Callable[[Any], tf.Tensor]
Sampler = Callable[[NextTokenDistribution, Uniform], tf.Tensor]


class SamplingOptions(NamedTuple):
    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    max_top_k: int | None = None  # With it, shapes are static whatever the value of `top_k`.


def sample_greedy(
    options: SamplingOptions, distribution: NextTokenDistribution, uniform: Uniform
) -> tf.Tensor:
    return distribution.get_top_k(1)[1][:, 0]


def sample_top_k(
    options: SamplingOptions, distribution: NextTokenDistribution, uniform: Uniform
) -> tf.Tensor:
    """Keeps the `top_k` likeliest tokens, then the likeliest of those that reach `top_p`."""
    logits, ids = distribution.get_top_k(options.top_k, capacity=options.max_top_k)
    chosen = _sample_nucleus(logits / options.temperature, options.top_p, uniform)
    return tf.gather(ids, chosen, batch_dims=1)


def sample_top_p(
    options: SamplingOptions, distribution: NextTokenDistribution, uniform: Uniform
) -> tf.Tensor:
    logits = distribution.compute_log_probs() / options.temperature
    return _sample_nucleus(logits, options.top_p, uniform)


def sample_untruncated(
    options: SamplingOptions, distribution: NextTokenDistribution, uniform: Uniform
) -> tf.Tensor:
    return distribution.sample(options.temperature, uniform)


_SAMPLERS = {
    "greedy": sample_greedy,
    "top_k": sample_top_k,
    "nucleus": sample_top_p,
    "sample": sample_untruncated,
}


def make_sampler(matches: Mapping[str, Any], options: SamplingOptions) -> Sampler:
    """Dispatches to the first sampler whose condition in `matches` holds at run time."""

    def dispatch(distribution: NextTokenDistribution, uniform: Uniform) -> tf.Tensor:
        branches = [
            functools.partial(_SAMPLERS[x], options, distribution, uniform) for x in matches
        ]
        if len(branches) == 1:
            return branches[0]()
        return tf.switch_case(tf.cast(tf.where([*matches.values()])[0, 0], tf.int32), branches)

    return dispatch


def _sample_nucleus(logits: tf.Tensor, top_p: tf.Tensor, uniform: Uniform) -> tf.Tensor:
    """Nucleus (top-p) sampling by rejection, which needs no sort.

    A rejected token excludes all that are no likelier, so each attempt halves the excess.
    """
    # A smaller top_p is 0 in float32, and would keep no token.
    probs, top_p = (
        tf.nn.softmax(logits),
        tf.where_v2(top_p < 1, tf.maximum(top_p, _MIN_TOP_P), math.inf),
    )

    def resample(
        attempt: tf.Tensor, chosen: tf.Tensor, is_accepted: tf.Tensor, weights: Any
    ) -> Any:
        chosen = tf.where_v2(is_accepted, chosen, sample_categorical(weights, uniform(attempt)))
        higher_probs = tf.where_v2(
            probs > tf.gather(probs, chosen, batch_dims=1)[:, None], probs, 0.0
        )
        is_accepted = ~(tf.reduce_sum(higher_probs, 1) >= top_p)
        return attempt + 1, tf.ensure_shape(chosen, rows.shape), is_accepted, higher_probs

    rows = tf.zeros(get_shape_list(probs)[:1], tf.int32)
    start = (0, rows, tf.cast(rows, tf.bool), probs)
    return tf.while_loop(
        lambda _r, _c, is_accepted, _w: ~tf.reduce_all(is_accepted), resample, start
    )[1]


def sample(
    decoder: IncrementalDecoder,
    request: DecodeRequest,
    sampler: Sampler,
    seeds: tf.Tensor,
    first_steps: tf.Tensor,
) -> tf.Tensor:
    """Returns [prompts, capacity] ids, then padding.

    A row's random numbers depend only on its int32 seed and on the step, from its `first_steps`.
    """
    constraints = request.constraints

    def decode_one_token(step: tf.Tensor, state: DecodeState) -> DecodeState:
        model_state, last_ids, prompts = state.carry
        limits, seed, first_step = tf.unstack(tf.gather(scalars, prompts), axis=1)

        def uniform(number: Any) -> tf.Tensor:
            return keys_to_uniform(hash_coordinates(seed, first_step + step, number, 0))

        banned_ids = constraints and constraints.get_banned_ids(
            prompts, state.result[:, None], step
        )
        distribution, model_state = decoder.step(model_state, last_ids[:, None], banned_ids)
        ids = tf.where_v2(state.is_done, PAD_ID, sampler(distribution, uniform))
        tokens = set_column(state.result, step, ids)
        is_done = state.is_done | tf.equal(ids, END_ID) | (step + 1 >= limits)
        if constraints:
            is_done |= constraints.find_stops(prompts, tokens[:, None], step)[:, 0]
        return DecodeState(is_done, tokens, (model_state, ids, prompts))

    (count,), scalars = (
        get_shape_list(request.limits),
        tf.stack([request.limits, seeds, first_steps], 1),
    )
    carry = decoder.initial_state, request.last_ids, tf.range(count)
    state = DecodeState(request.limits <= 0, tf.zeros([count, request.capacity], tf.int32), carry)
    return run_decode_loop(decode_one_token, state, decoder.can_drop_rows)
