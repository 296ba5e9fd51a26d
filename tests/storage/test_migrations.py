"""format_1/ was written by version 0.1.0, with the scores in its scores.json."""

import itertools
import json
import os
import pathlib
import shutil
from unittest import mock

import pytest

import mtf_embed
from mtf_embed import files
from mtf_embed.config.gin_loader import load_settings
from mtf_embed.storage import checkpoints
from mtf_embed.storage.model_directory import ModelDirectory
from tests.harness import assert_all_close

FORMAT_1 = pathlib.Path(__file__).parent / "format_1"
SCORES = json.loads((FORMAT_1 / "scores.json").read_text())

LOSS_AT_21 = 1.654626  # When version 0.3.0 resumes it.


class Killed(BaseException):
    pass


def copy_with_best(path):
    shutil.copytree(FORMAT_1, path)
    shutil.copytree(FORMAT_1 / "checkpoints", path / "best")
    return path


def read_everything(directory):
    def read(checkpoint):
        return checkpoints.read_arrays(checkpoint, checkpoint.shapes) | checkpoint.metadata

    return checkpoints.read_step(directory, 20, read)


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_format_1_loads_and_is_left_unchanged(engine, tmp_path):
    directory = copy_with_best(tmp_path / "model")
    before = read_files(directory)
    model = mtf_embed.load(directory, engine=engine)
    assert (model.config.table_rate_factor, model.config.attention_dropout_rate) == (1, None)
    scores = [score["log_prob"] for score in model.score(list(SCORES))]
    assert scores == pytest.approx([*SCORES.values()], 1e-4)
    assert read_files(directory) == before


def test_format_1_resumes_as_format_2(tmp_path):
    directory = copy_with_best(tmp_path / "model")
    assert mtf_embed.train(directory, steps=21)["loss"] == pytest.approx(LOSS_AT_21, abs=1e-5)
    assert ModelDirectory(directory).read_manifest()["format_version"] == 2
    assert sorted(os.listdir(directory / "checkpoints")) == ["step-20", "step-21"]
    assert os.listdir(directory / "best") == ["step-20"]
    assert mtf_embed.train(directory, steps=22)["steps"] == 22
    assert mtf_embed.load(directory).config.table_rate_factor == 1


def test_migration_survives_a_kill_at_every_write(tmp_path):
    expected = read_everything(FORMAT_1 / "checkpoints")
    settings = load_settings(ModelDirectory(FORMAT_1).read_settings())
    vocabulary = ModelDirectory(FORMAT_1).read_vocabulary(settings.config)

    def migrate(directory, allowed_writes):
        counter = itertools.count()

        def guard(function):
            def call(*arguments):
                if next(counter) >= allowed_writes:
                    raise Killed
                return function(*arguments)

            return call

        with (
            mock.patch.multiple(
                files, write_bytes=guard(files.write_bytes), remove=guard(files.remove)
            ),
            mock.patch.object(checkpoints, "write_shards", guard(checkpoints.write_shards)),
            directory.replace_description(settings, vocabulary),
        ):
            pass

    def check_contents(directory):
        assert load_settings(directory.read_settings()).config == settings.config
        for path in directory.checkpoints, directory.best:
            assert checkpoints.list_steps(path) == [20]
            assert_all_close(read_everything(path), expected, 0)

    for allowed_writes in itertools.count():
        directory = ModelDirectory(copy_with_best(tmp_path / str(allowed_writes)))
        try:
            migrate(directory, allowed_writes)
            break
        except Killed:
            check_contents(directory)
        migrate(directory, 1000)
        check_contents(directory)
        assert checkpoints.format_1.list_steps(directory.checkpoints) == []
    assert allowed_writes > 15
