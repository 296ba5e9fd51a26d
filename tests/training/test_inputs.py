"""No input to training is dropped or reinterpreted."""

import os
import pathlib

import gin
import numpy as np
import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.cli.main import run
from mtf_embed.storage.checkpoints import list_steps, read_weights
from mtf_embed.training.dataset import RunRequest
from tests import corpora
from tests.harness import assert_all_close

TINY = corpora.TINY | {"decoder_layers": ["drd"]}


@gin.configurable
def get_test_gain(gain=1.0):
    return gain


class GainLayer(mtf_embed.Layer):
    seen = []

    def __init__(self, config):
        self.token_count = config.token_count

    def call(self, context, x):
        self.seen.append((self.token_count, get_test_gain()))
        return x * get_test_gain()


mtf_embed.register_layer("test_gain", GainLayer)


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_custom_layer_sees_its_bindings_and_the_resolved_config(engine, text_file, tmp_path):
    GainLayer.seen.clear()
    values = TINY | {"decoder_layers": ["test_gain"], "engine": engine, "steps": 1}
    mtf_embed.train(tmp_path, text_file, gin_param="get_test_gain.gain = 3.0", **values)
    mtf_embed.load(tmp_path, engine=engine).score(["the"])
    assert len(GainLayer.seen) >= 3
    assert set(GainLayer.seen) == {(17, 3.0)}


def test_every_train_file_flag_is_read(tmp_path):
    flags = [f"--train_file={corpora.write(tmp_path / x, [x])}" for x in ("first", "second")]
    run(
        ["train", f"--model_dir={tmp_path / 'model'}", *flags, "--steps=0", *corpora.to_flags(TINY)]
    )
    assert (tmp_path / "model/vocabulary.txt").read_text().split()[3:] == ["first", "second"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train_file="], "path is empty"),
        (["--valid_file="], "path is empty"),
        (["--init_from="], "path is empty"),
        (["--gin_param=vocabulary_file=''"], "vocabulary_file is ''"),
        (["--steps=1", "--steps=2"], "--steps is given 2 times"),
        (["--input_format=xlsx", f"--train_file={__file__}"], "Unknown input_format 'xlsx'"),
        (
            ["--gin_param=decay='linear'", "--gin_param=decay_steps=10", "--steps=300"],
            "decay_steps to 280",
        ),
    ],
)
def test_unusable_flag_is_refused_and_leaves_nothing(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run(["train", f"--model_dir={tmp_path / 'model'}", *flags])
    assert not os.listdir(tmp_path)


def test_none_overrides_a_default(text_file, tmp_path):
    mtf_embed.train(tmp_path, text_file, **TINY, max_gradient_norm=None, clusters=None, steps=0)
    mtf_embed.train(tmp_path, text_file, clusters=None)
    assert mtf_embed.load(tmp_path).config.max_gradient_norm is None


def test_init_from_another_model_is_refused_by_name(
    trained, language_model_dir, text_file, tmp_path
):
    new = tmp_path / "new"
    with pytest.raises(UsageError, match="There is no file"):
        mtf_embed.train(new, tmp_path / "missing", init_from=language_model_dir)
    mtf_embed.train(trained, steps=301)
    mtf_embed.train(new, text_file, init_from=trained, steps=0)
    assert_all_close(*(read_weights(x / "checkpoints") for x in (new, trained)), 0)
    with pytest.raises(UsageError, match=f"not started from init_from {language_model_dir}"):
        mtf_embed.train(new, text_file, init_from=language_model_dir)


def count_training_tokens(directory, path, **values):
    rows = RunRequest(directory, path, **values).load_data().rows
    return sum(len(rows[index]["targets"]) for index in range(len(rows)))


def test_token_cache_is_keyed_by_the_length_that_skips_examples(tmp_path):
    path = corpora.write(tmp_path / "a.txt", ["a", *["a a a a a"] * 20])
    values = {"pack_lines": True, "skip_long_examples": True, "sequence_length": 4}
    mtf_embed.train(tmp_path, path, **TINY | values, steps=0)
    assert count_training_tokens(tmp_path, None) == 2
    assert count_training_tokens(tmp_path, path, sequence_length=8) == 122
    with pytest.raises(UsageError, match="give a train_file"):
        count_training_tokens(tmp_path, None, sequence_length=9)


@pytest.mark.parametrize(
    "damage", [lambda x: x[:40], lambda x: x[:41], lambda x: bytes(len(x)), lambda x: b""]
)
def test_damaged_token_cache_is_rebuilt(damage, trained, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = RunRequest(trained, text_file).load_data().counts
    (path,) = pathlib.Path(tmp_path, "mtf_embed/tokens").iterdir()
    assert path.parent.stat().st_mode & 0o077 == 0
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(RunRequest(trained, text_file).load_data().counts, expected)


def test_model_directory_holds_no_corpus(language_model_dir):
    names = {
        "checkpoints",
        "summaries",
        "config.gin",
        "operative_config.gin",
        "mtf_embed.json",
        "vocabulary.txt",
    }
    assert set(os.listdir(language_model_dir)) - {".mtf_embed.lock"} == names


def test_byte_order_mark_inside_a_line_trains_and_loads(tmp_path):
    path = corpora.write(tmp_path / "a.txt", ["a \ufeff b \ufeffc a\ufeff"] * 2)
    mtf_embed.train(tmp_path, path, **TINY, steps=0)
    vocabulary = mtf_embed.load(tmp_path).vocabulary
    assert vocabulary.decode(vocabulary.encode("b \ufeffc")) == "b \ufeffc"


def test_best_weights_are_compared_on_new_validation_data(text_file, tmp_path):
    backwards = [" ".join(line.split()[::-1]) for line in corpora.make_sentences(9)]
    valid, values = corpora.write(tmp_path / "valid", backwards), TINY | {"validate_every": 10}
    mtf_embed.train(tmp_path, text_file, valid, **values, steps=60)
    (best_step,) = list_steps(tmp_path / "best")
    assert best_step < 60
    mtf_embed.train(tmp_path, text_file, corpora.write(valid, [*backwards, "the cat"]))
    assert list_steps(tmp_path / "best") == [best_step]
    mtf_embed.train(tmp_path, text_file, text_file)
    assert list_steps(tmp_path / "best") == [60]
