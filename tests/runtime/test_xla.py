"""The `xla` engine against the `placement` engine, through the commands."""

import json
import shutil

import numpy as np
import pytest

import mtf_embed
from mtf_embed.cli.main import run
from mtf_embed.compat import mtf, tf
from mtf_embed.config.gin_loader import load_settings
from mtf_embed.inference import batch_shapes
from mtf_embed.steps.signatures import DecodeStep, ScoreStep
from mtf_embed.storage.checkpoints import read_weights
from tests import corpora
from tests.harness import EVERY_LAYER, Harness, assert_all_close, make_config, make_random_batch
from tools.tpu_lowering import lower_train_step

EVERY_LAYER_MODEL = (
    corpora.TINY
    | EVERY_LAYER
    | {
        "d_model": 16,
        "num_experts": 4,
        "local_attention_window_size": 3,
        "compression_factor": 2,
        "z_loss": 0.01,
        "length_penalty": 6.0,  # Otherwise a barely trained model's best beam is empty.
        "clusters": [
            {"token_count": 5},
            {"token_count": 5, "embedding_size": 4},
            {"token_count": 3},
        ],
    }
)
XLA = {"engine": "xla"}


def run_command(command, directory, *flags, **settings):
    return list(run([command, f"--model_dir={directory}", *flags, *corpora.to_flags(settings)]))


def run_all_commands(directory, pair_file, decoding, **settings):
    """Returns the numbers, and the decoded lines."""
    lines = corpora.make_pairs(6, seed=1)
    pairs = corpora.write(directory / "pairs.tsv", lines)
    prompts = corpora.write(directory / "prompts.txt", [x.split("\t")[0] for x in lines])

    def run_with(name, *flags, **more):
        return run_command(name, directory / "model", *flags, **settings, **more)

    (summary,) = run_with("train", f"--train_file={pair_file}", "--steps=4", **EVERY_LAYER_MODEL)
    scores = [json.loads(x)["token_log_probs"] for x in run_with("score", f"--input_file={pairs}")]
    numbers = {"loss": json.loads(summary)["loss"], "scores": np.concatenate(scores)}
    texts = run_with("generate", f"--input_file={prompts}", "--max_tokens=6", "--seed=1", decoding)
    return numbers | read_weights(directory / "model/checkpoints"), texts


@pytest.fixture(scope="module")
def expected(tmp_path_factory, pair_file):
    """The results of `placement` on one device, with each decoding option."""
    directory = tmp_path_factory.mktemp("placement")
    numbers, beams = run_all_commands(directory, pair_file, "--beam_size=2")
    flags = f"--input_file={directory / 'prompts.txt'}", "--max_tokens=6", "--seed=1"
    texts = {
        x: run_command("generate", directory / "model", *flags, x)
        for x in ("--top_k=5", "--temperature=1")
    }
    return numbers, texts | {"--beam_size=2": beams}


@pytest.mark.parametrize(
    ("mesh", "decoding"),
    [
        ({}, "--top_k=5"),
        (
            {"mesh_shape": "batch:2,model:2", "tokens_per_microbatch_per_replica": 16},
            "--beam_size=2",
        ),
        ({"mesh_shape": "batch:2,length:2,model:2", "recompute_layers": True}, "--temperature=1"),
    ],
    ids=["1 device", "4 devices", "8 devices"],
)
def test_every_layer_equals_placement(mesh, decoding, expected, pair_file, tmp_path):
    numbers, texts = run_all_commands(tmp_path, pair_file, decoding, **XLA, **mesh)
    assert_all_close(numbers, expected[0])
    assert texts == expected[1][decoding]
    assert any(texts)


@pytest.mark.parametrize(
    "model",
    [
        {"decoder_layers": ["local_att", "compressed_att"], "positions": "relative"},
        {
            "decoder_layers": ["att"],
            "positions": "learned",
            "label_smoothing": 0.1,
            "dropout_rate": 0.2,
        },
    ],
    ids=["relative positions", "attention dropout and label smoothing"],
)
def test_gradients_equal_placement(model):
    config = make_config(**model, pack_lines=True)
    sharded = make_config(**model, **XLA, pack_lines=True, mesh_shape="length:4,model:2")
    batch = make_random_batch(config)
    assert_all_close(
        Harness(sharded).compute_gradients(batch), Harness(config).compute_gradients(batch)
    )


def test_bfloat16_is_close_to_float32_in_every_gradient():
    # With two experts, rounding cannot change which ones a token takes.
    model = {"decoder_layers": ["att", "moe"], "num_experts": 2, "pack_lines": True}
    batch = make_random_batch(make_config(**model))
    exact = Harness(make_config(**model)).compute_gradients(batch)
    rounded = Harness(
        make_config(**model, **XLA, activation_dtype="bfloat16", mesh_shape="model:2")
    ).compute_gradients(batch)
    for name, value in exact.items():
        assert 0 < np.linalg.norm(rounded[name] - value) < 0.1 * np.linalg.norm(value), name


def test_bfloat16_commands_equal_placement(trained, language_model, text_file):
    settings = XLA | {"activation_dtype": "bfloat16"}
    (evaluation,) = run_command("eval", trained, f"--input_file={text_file}", **settings)
    assert json.loads(evaluation) == pytest.approx(language_model.evaluate(text_file), rel=0.01)
    greedy = run_command("generate", trained, "--prompt=the old cow", "--temperature=0", **settings)
    assert greedy == ["moos."]
    assert json.loads(*run_command("train", trained, "--steps=303", **settings))["loss"] < 1


def test_checkpoint_resumes_on_the_other_engine(trained, tmp_path):
    alone = shutil.copytree(trained, tmp_path / "alone")
    run_command("train", alone, "--steps=306")
    run_command("train", trained, "--steps=303", **XLA, mesh_shape="vocab:4,batch:2")
    run_command("train", trained, "--steps=306")
    assert_all_close(read_weights(trained / "checkpoints"), read_weights(alone / "checkpoints"))


def test_length_buckets_give_the_results_of_dynamic_shapes(
    language_model_dir, language_model, monkeypatch
):
    monkeypatch.setattr(batch_shapes, "MIN_SCORE_LENGTH", 4)
    monkeypatch.setattr(batch_shapes, "MIN_DECODE_LENGTH", 6)
    monkeypatch.setattr("mtf_embed.inference.prefix_trees._MIN_SAVING", 1)
    model = mtf_embed.load(language_model_dir, **XLA)
    texts = ["the cow", "the old cat meows. the owl"] * 3 + ["the", "a b c", "a b c d"]
    for actual, expected in zip(model.score(texts), language_model.score(texts), strict=True):
        assert actual["token_log_probs"] == pytest.approx(expected["token_log_probs"], abs=1e-5)
    options = {"max_tokens": 3, "temperature": 4.0, "top_p": 0.9, "seed": 2}
    assert model.generate_ids(texts, **options) == language_model.generate_ids(texts, **options)
    steps = model._engine._compiled_steps
    shapes = [{x.shape for x in steps if isinstance(x, kind)} for kind in (ScoreStep, DecodeStep)]
    assert shapes == [{(16, 4), (4, 16)}, {(4, 6), (1, 6), (4, 16)}]


def test_images_equal_placement(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, [4, 4, 4], np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=[0, 1, 0, 1])
    model = corpora.TINY | {
        "image_shape": [4, 4, 1],
        "num_classes": 2,
        "positions": "grid",
        "norm": "layer",
    }
    results = []
    for engine in "placement", "xla":
        mtf_embed.train(tmp_path / engine, tmp_path / "images.npz", **model, engine=engine, steps=2)
        images = mtf_embed.load(tmp_path / engine, engine=engine).draw(2, seed=0)
        results.append(read_weights(tmp_path / engine / "checkpoints") | {"images": images})
    assert_all_close(*results)


@pytest.mark.parametrize("mode", ["hybrid", "initial"])
def test_pretrained_vectors_equal_placement(mode, text_file, tmp_path):
    vectors = corpora.write(
        tmp_path / "vectors.txt", ["the 1 2", "cat -1 3", "owl 2 0", "kitten 0 4"]
    )
    model = corpora.TINY | {
        "decoder_layers": ["drd"],
        "vectors_file": vectors,
        "vectors_mode": mode,
    }
    weights, texts = [], []
    for name, options in ("placement", {}), ("xla", XLA | {"mesh_shape": "batch:2,vocab:2"}):
        mtf_embed.train(tmp_path / name, text_file, **model, **options, steps=2)
        weights.append(read_weights(tmp_path / name / "checkpoints"))
        if mode == "hybrid":
            texts.append(
                mtf_embed.load(tmp_path / name, **options).generate_ids(["the kitten"], 9, seed=0)
            )
    assert_all_close(*weights)
    assert texts[:1] == texts[1:]


class Gain(mtf_embed.Layer):
    def call(self, context, x):
        initializer = tf.random_uniform_initializer(2, 3)
        return x * mtf.get_variable(x.mesh, "gain", x.shape[-1:], initializer=initializer)


mtf_embed.register_layer("gain", lambda config: Gain())


def test_custom_layer_keeps_its_initializer(text_file, tmp_path):
    model = corpora.TINY | {"decoder_layers": ["gain"], "learning_rate": 1e-4, "steps": 1}
    for engine in "placement", "xla":
        mtf_embed.train(tmp_path / engine, text_file, **model, engine=engine)
    expected, actual = (read_weights(tmp_path / x / "checkpoints") for x in ("placement", "xla"))
    assert_all_close(actual, expected)
    gain = actual["decoder/layer_000/Gain/gain"]
    assert 1.99 < gain.min() < 2.3 and 2.7 < gain.max() < 3.01


def test_training_donates_its_variables():
    harness = Harness(make_config(decoder_layers=["drd"], **XLA))
    train_steps = harness.make_trainer(make_random_batch(harness.config))
    created = []
    make_array = harness.engine._make_array
    harness.engine._make_array = lambda *x: created.append(make_array(*x)) or created[-1]
    train_steps(1)
    assert created and all(array.is_deleted() for array in created)


def test_default_model_lowers_for_tpu_with_splash_and_real_collectives():
    clusters = [{"token_count": 4096}, {"token_count": 100_000, "embedding_size": 64}]
    text = lower_train_step(load_settings(clusters=clusters, mesh_shape="batch:4,model:2"))
    assert all(f"splash_mha_{part}" in text for part in ("fwd", "dq", "dkv"))
    assert "stablehlo.all_reduce" in text
    assert '"mtf.' not in text and "@mtf." not in text


def test_sharded_length_exchanges_a_halo_by_permute():
    model = {
        "decoder_layers": ["local_att"],
        "clusters": [{"token_count": 50}],
        "mesh_shape": "length:4",
    }
    text = lower_train_step(load_settings(**model, local_attention_window_size=8))
    assert "collective_permute" in text
    assert "all_gather" not in text
