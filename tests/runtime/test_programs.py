"""`compile`, and the commands with --program_dir where TensorFlow can't be imported."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.cli.main import run
from mtf_embed.storage.checkpoints import read_weights
from tests import corpora
from tests.harness import assert_all_close

SETTINGS = corpora.TINY | {"decoder_layers": ["att"], "vocabulary_size": 80}


def run_without_tensorflow(*arguments):
    command = [sys.executable, "-m", "tests.runtime.worker", *arguments]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    lines = [f"{line} w{index % 90}" for index, line in enumerate(corpora.make_sentences(200))]
    return corpora.write(tmp_path_factory.mktemp("corpus") / "train.txt", lines)


@pytest.fixture(scope="module")
def program_dir(tmp_path_factory, corpus):
    directory = tmp_path_factory.mktemp("compiled")
    flags = f"--model_dir={directory / 'model'}", f"--program_dir={directory / 'programs'}"
    run(
        [
            "compile",
            *flags,
            f"--train_file={corpus}",
            "--beam_size=2",
            "--all_programs",
            *corpora.to_flags(SETTINGS),
        ]
    )
    assert os.listdir(directory) == ["programs"]
    return directory / "programs"


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory, program_dir, corpus):
    directory = tmp_path_factory.mktemp("model")
    flags = f"--model_dir={directory}", f"--program_dir={program_dir}", f"--valid_file={corpus}"
    run_without_tensorflow(
        "train", *flags, f"--train_file={corpus}", "--steps=3", *corpora.to_flags(SETTINGS)
    )
    run_without_tensorflow("train", *flags, "--steps=6")
    return directory


def test_training_and_resuming_equal_placement(model_dir, corpus, tmp_path):
    mtf_embed.train(tmp_path, corpus, **SETTINGS, steps=6)
    assert_all_close(*(read_weights(x / "checkpoints") for x in (model_dir, tmp_path)))


def test_inference_equals_placement(model_dir, program_dir, corpus):
    model, flags = (
        mtf_embed.load(model_dir),
        [f"--model_dir={model_dir}", f"--program_dir={program_dir}"],
    )
    (evaluation,) = run_without_tensorflow("eval", *flags, f"--input_file={corpus}")
    assert json.loads(evaluation) == pytest.approx(model.evaluate(corpus), rel=1e-5)
    scores = map(json.loads, run_without_tensorflow("score", *flags, f"--input_file={corpus}"))
    expected = [x["log_prob"] for x in model.score(corpus.read_text().splitlines())]
    assert [x["log_prob"] for x in scores] == pytest.approx(expected, rel=1e-5)
    texts = run_without_tensorflow("generate", *flags, "--prompt=the", "--top_k=7", "--seed=1")
    assert texts == model.generate(["the"], top_k=7, seed=1)
    (line,) = run_without_tensorflow("predict", *flags, "--prompt=the", "--top_k=3")
    assert [x["token"] for x in json.loads(line)] == [
        x["token"] for x in model.predict_next_tokens(["the"], 3)[0]
    ]
    compiled = mtf_embed.load(model_dir, program_dir=program_dir)
    for options in (
        {"temperature": 0},
        {"beam_size": 2},
        {"top_p": 0.5},
        {"top_k": 64},
        {"min_tokens": 5},
    ):
        assert compiled.generate_ids(["the"], 5, **options, seed=0) == model.generate_ids(
            ["the"], 5, **options, seed=0
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 8}, "batch_size is 4, not 8"),
        ({"dropout_rate": 0.3}, "dropout_rate is 0.1, not 0.3"),
        ({"activation_dtype": "bfloat16"}, "activation_dtype is 'float32', not 'bfloat16'"),
        ({"mesh_shape": "batch:2"}, "the mesh is 'one device', not 'mesh batch:2"),
    ],
)
def test_program_for_other_settings_is_refused(settings, message, model_dir, program_dir):
    for function in mtf_embed.train, mtf_embed.load:
        with pytest.raises(UsageError, match=message):
            function(model_dir, program_dir=program_dir, **settings)


def test_missing_or_damaged_program_is_named(model_dir, program_dir, tmp_path):
    with pytest.raises(UsageError, match="has no programs"):
        mtf_embed.load(model_dir, program_dir=tmp_path)
    copy = shutil.copytree(program_dir, tmp_path / "copy")
    model = mtf_embed.load(model_dir, program_dir=copy)
    with pytest.raises(UsageError, match=r"no program decode_beam3.*beam_size"):
        model.generate(["the"], beam_size=3)
    for path in copy.glob("score*"):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"score.* is damaged"):
        model.score(["the"])


def test_programs_stay_out_of_the_model_directory(tmp_path):
    with pytest.raises(UsageError, match="can't be in model_dir"):
        mtf_embed.compile(tmp_path, tmp_path / "programs")


def test_compiled_model_extends_its_cache_and_needs_no_tree_program(
    model_dir, program_dir, tmp_path
):
    copy = shutil.copytree(program_dir, tmp_path / "copy", ignore=shutil.ignore_patterns("*tree*"))
    model, compiled = (mtf_embed.load(model_dir, program_dir=x) for x in (None, copy))
    for context in "the", "the old":
        expected, actual = (
            [*x.predict_next_tokens([context])[0], *x.score(["cat", "dog"], context)]
            for x in (model, compiled)
        )
        assert [x["log_prob"] for x in actual] == pytest.approx(
            [x["log_prob"] for x in expected], 1e-5
        )
