"""Every mesh and every microbatch split gives one device's numbers."""

import functools
import json

import numpy as np
import pytest

from tests.harness import (
    EVERY_LAYER,
    Harness,
    assert_all_close,
    make_config,
    make_random_batch,
    make_random_examples,
    pack_examples,
)

MODEL = EVERY_LAYER | {"dropout_rate": 0.1, "label_smoothing": 0.1, "z_loss": 0.01}
DECODER = {"decoder_layers": ["att", "local_att", "compressed_att", "drd", "moe"]}
PROMPTS = [[3, 9], [4], [10, 5, 6, 2], [], [7]]


def compute_results(decodes, **values):
    harness = Harness(make_config(**values))
    batch = make_random_batch(harness.config)
    numbers = harness.train(batch, 3) | {"scores": harness.score(batch)}
    return numbers, [harness.make_generator(**dict(strategy))(PROMPTS, 6) for strategy in decodes]


def check_against_one_device(model, decodes=(), **mesh):
    numbers, tokens = compute_results(decodes, **model, **mesh)
    expected_numbers, expected_tokens = compute_on_one_device(json.dumps(model), decodes)
    assert_all_close(numbers, expected_numbers)
    assert tokens == expected_tokens


@functools.cache
def compute_on_one_device(model, decodes):
    return compute_results(decodes, **json.loads(model))


@pytest.mark.parametrize(
    "mesh",
    [
        {"mesh_shape": "batch:2", "tokens_per_microbatch_per_replica": 16},
        {"mesh_shape": "model:2", "tokens_per_microbatch_per_replica": 16},
        {"mesh_shape": "length:2"},
    ],
    ids=str,
)
def test_sharded_encoder_decoder_equals_one_device(mesh):
    check_against_one_device(MODEL | {"positions": "relative"}, ((("beam_size", 2),),), **mesh)


@pytest.mark.parametrize("mesh_shape", ["model:4", "length:4", "batch:2,length:2,model:2"])
def test_sharded_language_model_equals_one_device(mesh_shape):
    check_against_one_device(
        DECODER | {"local_attention_window_size": 6}, ((),), mesh_shape=mesh_shape
    )


@pytest.mark.parametrize("mesh_shape", ["vocab:2", "vocab:4", "heads:2,d_ff:2", "batch:4,vocab:2"])
def test_each_dimension_on_an_axis_of_its_own(mesh_shape):
    model = {"decoder_layers": ["att", "drd"], "optimizer": "adam", "positions": "learned"}
    check_against_one_device(model, ((("temperature", 0),),), mesh_shape=mesh_shape)


def test_stack_without_caches():
    check_against_one_device(
        {"decoder_layers": ["moe"], "optimizer": "adam"}, ((),), mesh_shape="vocab:4"
    )


@pytest.mark.parametrize("length", [1, 2, 8, 16])
def test_microbatches_give_the_same_gradients(length):
    model = {"decoder_layers": ["local_att"], "sequence_length": length, "dropout_rate": 0.1}
    config = make_config(**model)
    batch = pack_examples(
        config, [make_random_examples(config, [max(length - i, 1)], i) for i in range(4)]
    )
    baseline, *microbatched = (
        Harness(
            make_config(**model, tokens_per_microbatch_per_replica=length * size)
        ).compute_gradients(batch)
        for size in (4, 2, 1)
    )
    for gradients in microbatched:
        assert_all_close(gradients, baseline)


def test_replica_with_head_ids_only():
    model = {"decoder_layers": ["drd"], "batch_size": 2}
    batch = pack_examples(make_config(**model), [[[[2, 1, 2]]], [[[9, 4, 10, 5]]]])
    gradients = Harness(make_config(**model, mesh_shape="batch:2")).compute_gradients(batch)
    assert_all_close(gradients, Harness(make_config(**model)).compute_gradients(batch))
    assert np.any(gradients["embedding_2"])
