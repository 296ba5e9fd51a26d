import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mtf_embed
from mtf_embed.compat import mtf
from mtf_embed.data.converters import get_converter
from mtf_embed.ops import fusion
from mtf_embed.transformer import attention
from tests import reference
from tests.harness import (
    EVERY_LAYER,
    Harness,
    assert_all_close,
    make_config,
    make_random_batch,
    make_random_examples,
    pack_examples,
)

KINDS = ["att", "local_att", "compressed_att", "drd", "gated_gelu", "moe"]
POSITIONS = ["rotary", "relative", "learned"]


@st.composite
def generate_configs(draw):
    layers = st.lists(st.sampled_from(KINDS), min_size=1, max_size=3)
    encoder = draw(layers | st.just([]))
    return make_config(
        encoder_layers=encoder,
        decoder_layers=draw(layers) + ["enc_att"] * bool(encoder),
        positions=draw(st.sampled_from(POSITIONS)),
        local_attention_window_size=draw(st.integers(1, 20)),
        compression_factor=draw(st.integers(1, 5)),
        sequence_length=draw(st.integers(13, 18)),
        tie_embeddings=draw(st.booleans()),
        balancing_loss=0.0,
    )


def make_reference_inputs(fields, start_id):
    *source, target = fields
    return [0 if source else start_id, *target[:-1]], *source


def check_packed_against_reference(config, start_id=1):
    """The reference runs each example alone, so this also shows that packing changes nothing."""
    rows = [
        make_random_examples(config, x, i) for i, x in enumerate([[5, 7], [13], [1], [2, 6, 4]])
    ]
    harness = Harness(config)
    model = reference.Transformer(config, harness.weights)
    losses = [
        reference.compute_summed_loss(
            model.vectors, model.hidden(*make_reference_inputs(x, start_id)), np.array(x[-1])
        )
        for row in rows
        for x in row
    ]
    loss = sum(losses) / 38
    gradients = torch.autograd.grad(loss, list(model.weights.values()), materialize_grads=True)
    expected = dict(zip(model.weights, gradients, strict=True)) | {"loss": loss.item()}
    batch = pack_examples(config, rows)
    assert_all_close(harness.compute_gradients(batch), expected, 3e-5)
    scores = harness.score(batch)
    actual = [scores[0, :5].sum(), scores[0, 5:].sum()]
    np.testing.assert_allclose(actual, [-x.item() for x in losses[:2]], 1e-5)


def check_steps_against_reference(config, prompt_lengths, steps, dynamic_shapes=True):
    harness = Harness(config, dynamic_shapes)
    model = reference.Transformer(config, harness.weights)
    prompts = [x[0] for x in make_random_examples(config, prompt_lengths)]
    forced = [x[0] for x in make_random_examples(config, [steps] * len(prompts), seed=1)]
    actual = harness.decode_log_probs(prompts, forced)
    for prompt, ids, log_probs in zip(prompts, forced, actual, strict=True):
        inputs = ([0, *ids], [*prompt, 1]) if config.encoder_layers else ([1, *prompt, *ids],)
        expected = model.log_probs(inputs[0][:-1], *inputs[1:])[-steps:].detach()
        np.testing.assert_allclose(log_probs[:, 1:], expected[:, 1:], 1e-4, 1e-4)


@pytest.mark.parametrize("positions", POSITIONS)
def test_every_layer_equals_the_reference(positions):
    config = make_config(
        **EVERY_LAYER, positions=positions, compression_factor=4, balancing_loss=0.0
    )
    check_packed_against_reference(config)
    check_steps_against_reference(config, [0, 3, 7], 16)


def test_layer_norm_and_grid_positions_equal_the_reference():
    config = make_config(
        decoder_layers=["att", "drd"], norm="layer", positions="grid", image_shape=[2, 4, 2]
    )
    check_packed_against_reference(config, start_id=0)


def test_layers_of_one_kind_may_differ():
    layers = [
        {"layer": "local_att", "local_attention_window_size": 5, "num_heads": 2},
        "local_att",
        {"layer": "compressed_att", "compression_factor": 2, "positions": "relative"},
        {"layer": "drd", "d_ff": 5},
    ]
    check_packed_against_reference(make_config(decoder_layers=layers))
    check_steps_against_reference(make_config(decoder_layers=layers), [0, 3, 7], 8)


def test_fused_kernels_equal_the_reference(monkeypatch):
    monkeypatch.setattr(fusion, "MIN_FUSED_ELEMENTS", 1)
    check_packed_against_reference(make_config(**EVERY_LAYER, balancing_loss=0.0))


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_causal_blocks_equal_full_attention(monkeypatch, positions):
    values = EVERY_LAYER | {"positions": positions, "balancing_loss": 0.0}
    noisy = make_config(**values, dropout_rate=0.2)
    baseline = Harness(noisy).compute_gradients(make_random_batch(noisy))
    monkeypatch.setattr(attention, "MIN_QUERY_BLOCK", 5)
    check_packed_against_reference(make_config(**values))
    assert_all_close(Harness(noisy).compute_gradients(make_random_batch(noisy)), baseline)


@pytest.mark.parametrize("layout", ["batch:all", "heads:all", "length:all"])
def test_causal_blocks_support_every_layout(monkeypatch, layout):
    values = {"decoder_layers": ["att"], "positions": "relative", "dropout_rate": 0.2}
    batch = make_random_batch(make_config(**values))
    baseline = Harness(make_config(**values)).compute_gradients(batch)
    scores = Harness(make_config(**values)).score(batch)
    monkeypatch.setattr(attention, "MIN_QUERY_BLOCK", 5)
    sharded = Harness(make_config(**values, mesh_shape="all:2", layout=layout))
    assert_all_close(sharded.compute_gradients(batch), baseline)
    np.testing.assert_allclose(sharded.score(batch), scores, 1e-5, 1e-5)


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_short_rows_may_end_before_the_last_query_block(monkeypatch, positions):
    monkeypatch.setattr(attention, "MIN_QUERY_BLOCK", 4)
    config = make_config(decoder_layers=["att", "drd"], positions=positions)
    harness = Harness(config)
    model = reference.Transformer(config, harness.weights)
    for (ids,) in make_random_examples(config, [1, 4, 5, 11, 16]):
        row = get_converter(config).convert_example([ids])
        expected = model.log_probs(row["inputs"].tolist())[range(len(ids)), ids].detach()
        actual = harness.score({name: x[None] for name, x in row.items()})
        np.testing.assert_allclose(actual[0], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("dynamic_shapes", [True, False])
@pytest.mark.parametrize("positions", POSITIONS)
def test_prompts_of_any_length_fill_every_cache(positions, dynamic_shapes):
    config = make_config(decoder_layers=KINDS, positions=positions)
    check_steps_against_reference(config, [0, 2, 3, 7], 9, dynamic_shapes)


@settings(max_examples=8)
@given(generate_configs())
def test_random_stacks_equal_the_reference(config):
    check_packed_against_reference(config)
    check_steps_against_reference(config, [0, 1, 6], 7)


@settings(max_examples=8)
@given(generate_configs(), st.integers(1, 9))
def test_attention_mask_is_causal(config, changed):
    harness, batch = Harness(config), pack_examples(config, [make_random_examples(config, [10])])
    before = harness.score(batch)[0]
    batch["inputs"][0, changed] = 2 + (batch["inputs"][0, changed] - 1) % 9
    after = harness.score(batch)[0]
    np.testing.assert_allclose(after[:changed], before[:changed], atol=1e-6)
    assert after[changed] != before[changed]


def test_compression_never_leaks_a_later_token():
    config = make_config(decoder_layers=["compressed_att"], sequence_length=10, batch_size=10)
    batch = pack_examples(config, [make_random_examples(config, [10])] * 10)
    batch["inputs"][range(1, 10), range(1, 10)] = 1
    scores = Harness(config).score(batch)
    for changed in range(1, 10):
        np.testing.assert_allclose(scores[changed, :changed], scores[0, :changed], atol=1e-6)


@pytest.mark.parametrize(("window", "length"), [(4, 16), (4, 17), (8, 256), (128, 192), (128, 257)])
def test_local_attention_sees_exactly_its_window(window, length):
    config = make_config(
        decoder_layers=["local_att"], local_attention_window_size=window, sequence_length=length
    )
    harness, (fields,) = Harness(config), make_random_examples(config, [length])
    batch = pack_examples(config, [[fields], [fields]])
    batch["inputs"][1, 5] = 1
    scores = harness.score(batch)
    assert np.flatnonzero(abs(scores[0] - scores[1]) > 1e-6)[[0, -1]].tolist() == [5, 4 + window]
    (stepwise,) = harness.decode_log_probs([[]], fields)
    np.testing.assert_allclose(stepwise[range(length), fields[0]], scores[0], atol=1e-4)


def test_balancing_loss_is_the_load_times_the_mean_probability():
    config = make_config(decoder_layers=["moe"], balancing_loss=1.0)
    batch = make_random_batch(config)
    harness = Harness(config)
    balanced = harness.compute_gradients(batch)
    plain = Harness(make_config(decoder_layers=["moe"], balancing_loss=0.0)).compute_gradients(
        batch
    )
    model, name = (
        reference.Transformer(config, harness.weights),
        "decoder/layer_000/MixtureOfExperts/router",
    )
    total = 0
    for inputs, segments in zip(batch["inputs"], batch["segments"], strict=True):
        x = model._apply_norm(model.table[inputs[segments > 0].tolist()], "decoder/layer_000/norm")
        probs = (x @ model.weights[name].T).softmax(-1)
        load = torch.bincount(probs.topk(2).indices.ravel(), minlength=4).double() / (2 * len(x))
        total = total + 4 * load @ probs.sum(0) / (batch["targets"] > 0).sum()
    assert balanced["loss"] - plain["loss"] == pytest.approx(total.item(), rel=1e-4)
    (expected,) = torch.autograd.grad(total, [model.weights[name]])
    np.testing.assert_allclose(balanced[name] - plain[name], expected, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["dropout_rate", "attention_dropout_rate", "feed_forward_dropout_rate", "tail_dropout_rate"],
)
def test_each_dropout_changes_training_and_not_scoring(name):
    rates = {"attention_dropout_rate": 0.0, "feed_forward_dropout_rate": 0.0}
    harness = Harness(make_config(decoder_layers=["local_att", "drd"], **rates | {name: 0.3}))
    batch = make_random_batch(harness.config)
    scored = -harness.score(batch).sum() / (batch["targets"] > 0).sum()
    plain = Harness(make_config(decoder_layers=["local_att", "drd"])).compute_gradients(batch)[
        "loss"
    ]
    assert scored == pytest.approx(plain, rel=1e-5)
    assert abs(harness.compute_gradients(batch)["loss"] - plain) > 1e-4


def test_recomputation_gives_the_same_gradients():
    values = EVERY_LAYER | {"dropout_rate": 0.2, "positions": "relative"}
    batch = make_random_batch(make_config(**values))
    recomputed = Harness(make_config(**values, recompute_layers=True)).compute_gradients(batch)
    assert_all_close(recomputed, Harness(make_config(**values)).compute_gradients(batch))


# With two experts, rounding cannot change which ones a token takes.
@pytest.mark.parametrize("layers", [[kind] for kind in KINDS])
def test_bfloat16_is_close_to_float32(layers):
    values = {"decoder_layers": layers, "num_experts": 2, "dropout_rate": 0.1}
    batch = make_random_batch(make_config(**values))
    harness = Harness(make_config(**values, activation_dtype="bfloat16"))
    rounded = harness.compute_gradients(batch)
    exact = Harness(make_config(**values)).compute_gradients(batch)
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.01)
    for name, expected in exact.items():
        assert np.linalg.norm(rounded[name] - expected) < 0.08 * np.linalg.norm(expected), name
    assert all(gradient.dtype == np.float32 for gradient in rounded.values())
    assert all(harness.make_generator(beam_size=2)([[3], [4, 5]]))


def test_unknown_layer_lists_the_known_ones():
    with pytest.raises(
        mtf_embed.UsageError, match=r"Did you mean 'local_att'.*compressed_att, .*drd"
    ):
        Harness(make_config(decoder_layers=["locl_att"]))


class Doubler(mtf_embed.Layer):
    def call(self, context, x):
        return x * mtf.ones(x.mesh, x.shape, x.dtype) * 2


mtf_embed.register_layer("doubler", lambda config: Doubler())


def test_registered_layer_scores_and_decodes():
    harness = Harness(make_config(decoder_layers=["doubler", "att"]))
    (fields,) = make_random_examples(harness.config, [6])
    scores = harness.score(pack_examples(harness.config, [[fields]]))[0, :6]
    (stepwise,) = harness.decode_log_probs([[]], fields)
    np.testing.assert_allclose(stepwise[range(6), fields[0]], scores, atol=1e-5)
