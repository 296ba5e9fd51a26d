"""Going through chunks picks what a pass over the whole row picks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed.compat import tf, tf2
from mtf_embed.decoding.selection import sample_categorical, top_k

widths = st.sampled_from([40, 1023, 1024, 2001, 20_002])


@given(st.integers(0, 1000), widths, st.integers(1, 40), st.booleans())
def test_top_k_is_that_of_a_sort(seed, width, k, is_sorted):
    x = np.random.default_rng(seed).permutation(3 * width).reshape(3, width) - 4.0 * width
    x = (
        np.sort(x) if is_sorted else x
    )  # Sorted, the best all stand beside the last chunk's padding.
    values, indices = top_k(tf.constant(x, tf.float32), k)
    np.testing.assert_array_equal(indices, np.argsort(-x)[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-x)[:, :k])


@given(st.integers(0, 1000), widths, st.sampled_from([1.0, 0.01]))
def test_categorical_sample_inverts_the_cdf(seed, width, density):
    rng = np.random.default_rng(seed)
    # Whole numbers have exact sums, so the draws must be exactly the same.
    weights = rng.integers(1, 100, width) * (rng.random(width) < density)
    weights[rng.integers(width)] = 7
    uniform = np.float32([2**-24, 1 - 2**-24, *rng.random(20)])
    expected = np.searchsorted(np.cumsum(weights), uniform.astype(float) * weights.sum())
    rows = tf.constant(np.tile(weights, [len(uniform), 1]), tf.float32)
    np.testing.assert_array_equal(sample_categorical(rows, tf.constant(uniform)), expected)


def test_xla_selects_the_same_indices():
    rng = np.random.default_rng(0)
    weights, uniform = np.float32(rng.permutation(3 * 1500).reshape(3, -1)), [0.1, 0.5, 0.9]
    compiled = tf2.function(
        lambda x, u: (top_k(x, 4)[1], sample_categorical(x, u)), jit_compile=True
    )
    best, drawn = compiled(weights, tf.constant(uniform))
    running = np.cumsum(weights, 1)
    np.testing.assert_array_equal(best, np.argsort(-weights)[:, :4])
    np.testing.assert_array_equal(drawn, np.sum(running / running[:, -1:] < np.c_[uniform], 1))
