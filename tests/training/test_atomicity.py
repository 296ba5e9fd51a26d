"""A command either succeeds or changes nothing, and writes nothing outside its directory."""

import errno
import itertools
import os
import shutil
from unittest import mock

import gin
import pytest

import mtf_embed
from mtf_embed import UsageError, files
from mtf_embed.compat import tf
from mtf_embed.data import corpus
from mtf_embed.runtime.placement import PlacementEngine
from mtf_embed.storage import checkpoints
from mtf_embed.training.trainer import Trainer
from tests import corpora
from tests.convert.test_huggingface_t5 import write_t5
from tests.harness import assert_all_close

TINY = corpora.TINY | {"decoder_layers": []}
STEPS = [
    (corpus, "count_ids"),
    (PlacementEngine, "build"),
    (PlacementEngine, "set_variables"),
    (PlacementEngine, "get_variables"),
    (Trainer, "start_step"),
    (checkpoints, "write_shards"),
    (files, "write_bytes"),
    (tf.saved_model.Builder, "save"),
    (os, "replace"),
]


def fail_each_step(command):
    """Runs `command` with its first, second, ... step failing, and yields after each failure."""
    for failing_call in itertools.count():
        counter = itertools.count()

        def guard(function, counter=counter, failing_call=failing_call):
            def call(*arguments, **options):
                if next(counter) == failing_call:
                    raise OSError(errno.ENOSPC, "Injected failure")
                return function(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in STEPS:
                patch.setattr(owner, name, guard(getattr(owner, name)))
            try:
                command()
            except (OSError, UsageError) as error:
                assert "Injected failure" in str(error)
            else:
                assert next(counter) == failing_call > 3
                return
        yield


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_failed_first_training_leaves_nothing(text_file, tmp_path):
    for _ in fail_each_step(
        lambda: mtf_embed.train(tmp_path / "model", text_file, **TINY, steps=1)
    ):
        assert not os.listdir(tmp_path)


def test_failed_resume_leaves_the_model_as_it_was(text_file, tmp_path):
    mtf_embed.train(tmp_path, text_file, **TINY, steps=1)
    before = {k: v for k, v in read_files(tmp_path).items() if "summaries" not in k.parts}
    for _ in fail_each_step(lambda: mtf_embed.train(tmp_path, steps=2, learning_rate=0.5)):
        assert {
            k: v for k, v in read_files(tmp_path).items() if "summaries" not in k.parts
        } == before
    assert mtf_embed.load(tmp_path).config.learning_rate == 0.5


def test_failed_import_leaves_nothing(tmp_path):
    write_t5(tmp_path / "source")
    for _ in fail_each_step(lambda: mtf_embed.import_t5(tmp_path / "source", tmp_path / "model")):
        assert os.listdir(tmp_path) == ["source"]


def test_failed_export_leaves_nothing(text_file, tmp_path):
    mtf_embed.train(tmp_path / "model", text_file, **TINY, steps=0)
    before = read_files(tmp_path)
    for _ in fail_each_step(lambda: mtf_embed.export(tmp_path / "model", tmp_path / "export")):
        assert read_files(tmp_path) == before
        assert os.listdir(tmp_path) == ["model"]


def test_resume_with_another_optimizer_changes_nothing(trained):
    before = read_files(trained)
    with pytest.raises(UsageError, match="does not fit the model"):
        mtf_embed.train(trained, optimizer="adam", steps=301)
    assert read_files(trained) == before


def test_links_in_a_received_directory_are_not_written_through(trained, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    target = corpora.write(outside / "index.json", ["mine"])
    (trained / ".config.gin.partial").symlink_to(target)
    (trained / "checkpoints/step-301").symlink_to(outside)
    mtf_embed.train(trained, steps=301)
    shutil.rmtree(trained / "summaries")
    (trained / "summaries").symlink_to(outside)
    with pytest.raises(UsageError, match="summaries is a link"):
        mtf_embed.train(trained, steps=302)
    assert read_files(outside) == {target: b"mine\n"}


@pytest.mark.parametrize(
    "binding", ["seed/gin.macro.value = @{}()", "seed = [@{}()]", "x = @{}()\nseed = %x"]
)
def test_loading_calls_no_configurable(binding, trained):
    function = mock.Mock(return_value=1)
    with gin.config.interactive_mode():
        gin.register("call_on_load")(lambda: function())
    with open(trained / "config.gin", "a") as file:
        file.write(binding.format("call_on_load"))
    with pytest.raises(UsageError, match="may not call"):
        mtf_embed.load(trained)
    assert not function.called


def test_best_checkpoint_is_not_paired_with_another_vocabulary(text_file, tmp_path):
    mtf_embed.train(tmp_path, text_file, text_file, **TINY, steps=1)
    expected = checkpoints.read_weights(tmp_path / "best")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UsageError, match="has no latest checkpoint"):
        mtf_embed.train(tmp_path, corpora.write(tmp_path / "other", ["other words"]), **TINY)
    assert_all_close(checkpoints.read_weights(tmp_path / "best"), expected, 0)
    assert len(mtf_embed.load(tmp_path, checkpoint="best").vocabulary) == 17
