"""Distributions as input."""

import numpy as np
import pytest
import scipy.special

import mtf_embed
from mtf_embed.compat import mtf
from mtf_embed.steps.weights import get_batch_dims
from mtf_embed.transformer.soft import HardSample
from tests.harness import (
    EVERY_LAYER,
    VOCAB,
    Harness,
    assert_all_close,
    make_config,
    make_random_batch,
)
from tools import chained_models

SIDES = ["inputs", "encoder_inputs"]


def one_hot(batch):
    return batch | {name: np.eye(VOCAB, dtype=np.float32)[batch[name]] for name in SIDES}


def compile_model(batch, wrap=lambda features, name: features[name], **values):
    """Maps a batch to its log-probabilities, its loss and some gradients."""
    harness = Harness(make_config(**EVERY_LAYER | values, balancing_loss=0.0))

    def build(layers, dtype, program, inputs):
        model = mtf_embed.Transformer(layers, program.mesh, dtype)
        dims = [*get_batch_dims(harness.config), model.vocab_dim]
        placed = {name: program.shard_tensor(x, dims[: x.shape.rank]) for name, x in inputs.items()}
        features = placed | {name: wrap(placed, name) for name in SIDES}
        loss = model.loss(features, program.shard_tensor(np.float32(1), []))
        sources = {name: placed[name] for name in SIDES if placed[name].dtype.is_floating}
        sources["table"] = program.graph.trainable_variables[0].value
        outputs = dict(zip(sources, mtf.gradients([loss], list(sources.values())), strict=True))
        outputs["log_probs"] = model.softmax.log_probs(model.read(features, "eval")[0])
        return {name: program.gather_tensor(x) for name, x in (outputs | {"loss": loss}).items()}

    return harness.compile(build, batch)


@pytest.fixture(scope="module")
def batch():
    return make_random_batch(make_config(**EVERY_LAYER))


@pytest.fixture(scope="module")
def soft_model(batch):
    return compile_model(one_hot(batch))


def test_one_hot_input_gives_the_ids_results_in_every_layer(batch, soft_model):
    expected, actual = compile_model(batch)(batch), soft_model(one_hot(batch))
    assert_all_close({name: actual[name] for name in expected}, expected, 1e-4)


@pytest.mark.parametrize("side", SIDES)
def test_gradient_to_the_distributions_equals_finite_differences(side, batch, soft_model):
    rng, batch = np.random.default_rng(0), one_hot(batch)
    probs = scipy.special.softmax(rng.normal(0, 2, batch[side].shape), -1)
    gradient = soft_model(batch | {side: probs})[side]
    direction = np.sign(gradient) * rng.uniform(0, 2e-4, probs.shape)
    up, down = (soft_model(batch | {side: probs + x})["loss"] for x in (direction, -direction))
    assert (up - down) / 2 == pytest.approx(np.sum(gradient * direction), rel=0.01)


def test_hard_sample_equals_one_hot_input_with_sharded_vocabulary(batch, soft_model):
    # Its value must come from the ids alone, so the distributions here are all wrong.
    hard = {name: np.ones([4, 16, VOCAB], np.float32) for name in SIDES}
    hard = batch | hard | {f"{name}_ids": batch[name] for name in SIDES}
    model = compile_model(
        hard, lambda x, name: HardSample(x[f"{name}_ids"], x[name]), mesh_shape="vocab:2"
    )
    assert_all_close(model(hard), soft_model(one_hot(batch)), 1e-4)


def test_gumbel_samples_follow_the_logits_and_lengths_give_segments():
    logits = np.tile(np.log([0.1, 0.6, 0.3], dtype=np.float32), [20_000, 1])

    def build(layers, dtype, program, inputs):
        dims = mtf.Dimension("batch", len(logits)), mtf.Dimension("vocab", 3)
        sample = mtf_embed.gumbel_softmax(
            program.shard_tensor(logits, dims), program.shard_tensor(7, []), 0.5
        )
        segments = mtf_embed.segments_from_lengths(sample.ids, mtf.Dimension("length", 3))
        return dict(enumerate(map(program.gather_tensor, [*sample, segments])))

    ids, probs, segments = Harness(make_config()).compile(build, {})({}).values()
    np.testing.assert_allclose(np.bincount(ids) / len(ids), [0.1, 0.6, 0.3], atol=0.01)
    np.testing.assert_array_equal(probs.argmax(1), ids)
    np.testing.assert_array_equal(segments, np.arange(3) < ids[:, None])


def test_two_chained_models_learn_from_the_second_ones_loss():
    losses, moves = chained_models.train(300)
    assert np.mean(losses[-20:]) < np.log(15) - 1
    assert min(moves.values()) > 0.01
