import pytest

import mtf_embed
from mtf_embed.storage.checkpoints import read_weights
from tests.corpora import TINY


def test_plan_counts_what_training_saves(language_model_dir, text_file):
    plan = mtf_embed.plan(language_model_dir, text_file)
    weights = read_weights(language_model_dir / "checkpoints").values()
    assert plan.parameters == sum(x.size for x in weights) == plan.weight_bytes / 4
    adafactor_bytes = 4 * sum(x.size // x.shape[-1] + x.shape[-1] for x in weights)
    assert plan.optimizer_bytes == adafactor_bytes + plan.weight_bytes  # Averaging keeps a copy.
    assert (plan.collective_bytes, sum(plan.token_fractions)) == (0, 1)


def test_gradients_are_exchanged_once_and_the_loss_exchanges_no_logits():
    values = TINY | {"clusters": [{"token_count": 100_000}], "optimizer": "adam"}
    data = mtf_embed.plan(**values, mesh_shape="batch:2", tokens_per_microbatch_per_replica=16)
    assert data.microbatches == 2
    assert 1 <= data.collective_bytes / data.weight_bytes < 1.01
    vocab = mtf_embed.plan(**values, mesh_shape="vocab:2")
    assert vocab.collective_bytes < 4 * 64 * (2 * 32 + 8)
    assert 0.5 < vocab.weight_bytes / data.weight_bytes < 0.51


def test_activation_memory_counts_what_the_backward_pass_keeps():
    def measure(layer_count, **values):
        model = {"d_model": 8, "d_ff": 4096, "dropout_rate": 0.0, "clusters": [{"token_count": 8}]}
        values = TINY | model | {"decoder_layers": ["drd"] * layer_count} | values
        return mtf_embed.plan(**values).activation_bytes

    # Each layer keeps one float32 hidden vector for each of its 4 x 16 tokens.
    hidden_bytes = 4 * 16 * 4096 * 4
    assert (measure(6) - measure(2)) / 4 == pytest.approx(hidden_bytes, rel=0.02)
    assert measure(6, tokens_per_microbatch_per_replica=32) == pytest.approx(
        measure(6) / 2, rel=0.05
    )
    assert measure(6, recompute_layers=True) - measure(2, recompute_layers=True) < hidden_bytes / 10
