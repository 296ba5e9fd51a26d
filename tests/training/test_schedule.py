"""When a run stops, when its dropout starts, and what fine-tuning starts from."""

import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.cli.main import run
from mtf_embed.storage.checkpoints import list_steps, read_weights
from tests import corpora
from tests.harness import assert_all_close

MODEL = corpora.TINY | {"decoder_layers": ["drd"]}


@pytest.fixture(scope="module")
def twelve_rows(tmp_path_factory):
    """With the end token, 12 rows of 16 tokens: 3 batches."""
    return corpora.write(tmp_path_factory.mktemp("rows") / "a.txt", [corpora.make_letters(191)])


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory, twelve_rows):
    """A directory whose run has stopped early, its validation file, and the run's summary."""
    directory = tmp_path_factory.mktemp("overfitted")
    valid = corpora.write(directory / "valid.txt", [corpora.make_letters(200, seed=1)])
    values = MODEL | {"validate_every": 10, "early_stopping_validations": 2, "dropout_rate": 0.0}
    return (
        directory / "model",
        valid,
        mtf_embed.train(directory / "model", twelve_rows, valid, **values),
    )


def test_epochs_are_a_total_that_survives_a_new_batch_size(twelve_rows, tmp_path):
    assert mtf_embed.train(tmp_path, twelve_rows, **MODEL, epochs=2)["steps"] == 6
    list(run(["train", f"--model_dir={tmp_path}", "--epochs=3", "--gin_param=batch_size=6"]))
    assert list_steps(tmp_path / "checkpoints")[0] == 8
    assert mtf_embed.train(tmp_path, epochs=100, steps=9)["steps"] == 9


def test_epochs_are_exact_after_a_damaged_checkpoint(twelve_rows, tmp_path):
    mtf_embed.train(tmp_path, twelve_rows, **MODEL, epochs=1, save_every=2)
    (tmp_path / "checkpoints/step-3/index.json").write_text("{}")
    assert mtf_embed.train(tmp_path, epochs=2)["steps"] == 6


def test_dropout_starts_when_the_data_repeats(twelve_rows, tmp_path):
    values = MODEL | {"dropout_start_epoch": 1.0}

    def train(name, rate, steps):
        mtf_embed.train(tmp_path / name, twelve_rows, **values, dropout_rate=rate, steps=steps)
        return read_weights(tmp_path / name / "checkpoints")

    assert_all_close(train("with", 0.5, 3), train("without", 0.0, 3), 0)
    with pytest.raises(AssertionError):
        assert_all_close(train("with", 0.5, 4), train("without", 0.0, 4))


def test_start_of_dropout_keeps_the_weights_on_a_mesh_under_both_engines(twelve_rows, tmp_path):
    def train(name, **values):
        values = MODEL | {"dropout_start_epoch": 1.0} | values
        mtf_embed.train(tmp_path / name, twelve_rows, **values, steps=5)
        return read_weights(tmp_path / name / "checkpoints")

    expected = train("one")
    for engine in "placement", "xla":
        assert_all_close(train(engine, engine=engine, mesh_shape="model:2"), expected)


def test_early_stopping_ends_two_validations_after_the_best_and_stays_stopped(overfitted):
    directory, valid, summary = overfitted
    assert summary["steps"] == list_steps(directory / "best")[0] + 20
    assert mtf_embed.train(directory, valid_file=valid)["steps"] == summary["steps"]
    best = mtf_embed.load(directory, checkpoint="best").evaluate(valid)
    assert best["loss"] < summary["validation"]["loss"]


def test_early_stopping_needs_validation_data(twelve_rows, tmp_path):
    with pytest.raises(UsageError, match="early_stopping_validations needs a valid_file"):
        mtf_embed.train(tmp_path, twelve_rows, **MODEL, early_stopping_validations=1)


def test_fine_tuning_starts_from_the_best_weights_with_its_own_schedule(
    overfitted, twelve_rows, tmp_path
):
    parent = overfitted[0]
    options = {"init_from": parent, "init_checkpoint": "best", "learning_rate": 1e-9}
    mtf_embed.train(tmp_path / "best", twelve_rows, **options, steps=1)
    assert_all_close(read_weights(tmp_path / "best/checkpoints"), read_weights(parent / "best"))
    mtf_embed.train(tmp_path / "default", twelve_rows, init_from=parent, steps=0)
    config = mtf_embed.load(tmp_path / "default").config
    assert (config.learning_rate, config.early_stopping_validations) == (0.0025, None)


def test_init_checkpoint_needs_init_from(twelve_rows, tmp_path):
    with pytest.raises(UsageError, match="there is no init_from"):
        mtf_embed.train(tmp_path, twelve_rows, init_checkpoint="best")
