import numpy as np
import pytest
import scipy.stats

from mtf_embed.compat import tf
from mtf_embed.ops.dropout import apply_dropout_mask
from mtf_embed.ops.prng import hash_coordinates, keys_to_uniform
from tests.harness import GradientStep, Harness, make_config, make_random_batch


def test_dropout_keeps_the_mean_and_drops_at_its_rate():
    keys = hash_coordinates(tf.constant(1), tf.range(400)[:, None])
    values = apply_dropout_mask(tf.ones([400, 250]), keys, tf.range(250), rate=0.2).numpy()
    assert set(values.ravel()) == {0, 1.25}
    assert values.mean() == pytest.approx(1, abs=0.005)


def test_hash_of_neighboring_coordinates_is_uniform_and_independent():
    keys = hash_coordinates(tf.constant(0), tf.range(300)[:, None], tf.range(300))
    values = keys_to_uniform(keys).numpy()
    assert scipy.stats.kstest(values.ravel(), "uniform").pvalue > 0.001
    for a, b in (values[1:], values[:-1]), (values[:, 1:], values[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015
    assert 0.49 < np.mean(keys.numpy() % 2) < 0.51


def test_each_step_has_its_own_dropout_mask():
    config = make_config(decoder_layers=["drd"], dropout_rate=0.3)
    run_step = Harness(config)._compile(GradientStep(), make_random_batch(config))
    assert run_step(1)["loss"] == run_step(1)["loss"] != run_step(2)["loss"]
