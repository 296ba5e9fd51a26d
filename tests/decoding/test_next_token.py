"""Skipping tails gives what the full distribution gives."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed.compat import tf
from mtf_embed.config.clusters import parse_clusters
from mtf_embed.decoding import sampling
from mtf_embed.decoding.next_token import NextTokenDistribution, make_token_masks
from mtf_embed.ops.prng import hash_coordinates, keys_to_uniform
from mtf_embed.steps.signatures import match_samplers

SIZES = [4, 3, 5]
CLUSTERS = parse_clusters([{"token_count": size} for size in SIZES], sum(SIZES), 4)


def make_random_logits(rows, seed, scale):
    rng = np.random.default_rng(seed)
    return [rng.normal(0, scale, [rows, n]).astype(np.float32) for n in (6, *SIZES[1:])]


def compute_full_log_probs(logits):
    head, first, second = (scipy.special.log_softmax(x, 1) for x in logits)
    padding = np.full([len(head), 1], -np.inf)
    return np.hstack([padding, head[:, 1:4], first + head[:, 4:5], second + head[:, 5:]])


def make_distribution(logits, evaluated_tails=None, blocked_ids=(0, 0)):
    def tail_logits(index, rows):
        if evaluated_tails is not None:
            evaluated_tails.append((index, rows.index.numpy().tolist()))
        return rows.gather_rows(logits[index])

    masks = make_token_masks(CLUSTERS, 1, tf.constant(blocked_ids), masks_tails=True)
    return NextTokenDistribution(CLUSTERS, tf.constant(logits[0]), tail_logits, masks)


@given(st.integers(0, 1000), st.integers(1, 11), st.sampled_from([0.3, 3.0]))
def test_top_k_equals_full_distribution(seed, k, scale):
    logits = make_random_logits(6, seed, scale)
    expected = compute_full_log_probs(logits)
    values, ids = make_distribution(logits).get_top_k(k)
    log_probs = values - scipy.special.logsumexp(logits[0], 1, keepdims=True)
    np.testing.assert_array_equal(ids, np.argsort(-expected)[:, :k])
    np.testing.assert_allclose(log_probs, -np.sort(-expected)[:, :k], atol=1e-5)


@given(st.integers(0, 1000), st.integers(1, 6))
def test_top_k_over_beams_equals_full_distribution(seed, k):
    logits, scores = (
        make_random_logits(6, seed, 2.0),
        make_random_logits(1, seed + 1, 2.0)[0].reshape(2, 3),
    )
    expected = (compute_full_log_probs(logits) + scores.reshape(-1, 1)).reshape(2, -1)
    actual = make_distribution(logits).get_top_k(k, tf.constant(scores))[0].numpy().reshape(2, -1)
    np.testing.assert_allclose(np.sort(actual)[:, -k:], np.sort(expected)[:, -k:], atol=1e-5)


def test_tail_is_evaluated_only_above_its_bound():
    logits, evaluated_tails = make_random_logits(3, 0, 0.1), []
    logits[0][:, 2] = 5
    logits[0][1, 5] = 9
    assert make_distribution(logits, evaluated_tails).get_top_k(1)[1].numpy()[
        [0, 2], 0
    ].tolist() == [2, 2]
    assert evaluated_tails == [(2, [1])]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2.5, 0, 1), (1.3, 5, 1), (1, 0, 0.7), (0.8, 6, 0.8)],
)
def test_sampled_frequencies_follow_the_full_distribution(temperature, top_k, top_p):
    draws, logits = 40_000, make_random_logits(1, 3, 1.0)
    probs = scipy.special.softmax(compute_full_log_probs(logits)[0].astype(float) / temperature)
    order = np.argsort(-probs)
    probs[order[top_k or len(order) :]] = 0
    higher_probs = np.cumsum(probs[order]) - probs[order]
    probs[order[higher_probs >= top_p * probs.sum()]] = 0

    values = (
        tf.constant(temperature, tf.float32),
        tf.constant(top_k),
        tf.constant(top_p, tf.float32),
    )
    sampler = sampling.make_sampler(match_samplers(*values), sampling.SamplingOptions(*values))
    ids = sampler(
        make_distribution([x.repeat(draws, 0) for x in logits]),
        lambda number: keys_to_uniform(hash_coordinates(tf.range(draws), 0, number, 0)),
    )
    counts, kept = np.bincount(ids, minlength=len(probs)), probs > 0
    assert not counts[~kept].any()
    assert scipy.stats.chisquare(counts[kept], draws * probs[kept] / probs.sum()).pvalue > 0.001
