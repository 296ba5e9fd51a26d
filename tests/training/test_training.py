import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.compat import tf2
from mtf_embed.storage.checkpoints import list_steps, read_weights
from tests import corpora, reference
from tests.corpora import TINY
from tests.harness import Harness, assert_all_close, make_config, make_random_batch

TEXTS = ["the old cat meows.", "the young owl barks.", ""]


def read_latest_weights(directory):
    return read_weights(directory / "checkpoints")


def score_texts(directory, **values):
    return [score["log_prob"] for score in mtf_embed.load(directory, **values).score(TEXTS)]


@pytest.mark.parametrize("optimizer", ["muon", "adam", "adafactor"])
def test_resumed_and_moved_run_equals_an_uninterrupted_one(optimizer, tmp_path):
    text = corpora.write(tmp_path / "text", corpora.make_sentences(30))  # Under 3 batches an epoch.
    # Dropout starts after the interruption for Muon, and is on throughout for the others.
    values = TINY | {"optimizer": optimizer, "dropout_start_epoch": 2 * (optimizer == "muon")}
    baseline = mtf_embed.train(tmp_path / "whole", text, **values, steps=9)
    mtf_embed.train(tmp_path / "first", text, **values, steps=4)
    (tmp_path / "first").rename(tmp_path / "moved")
    text.unlink()
    assert mtf_embed.train(tmp_path / "moved", steps=9)["loss"] == baseline["loss"]
    assert_all_close(
        read_latest_weights(tmp_path / "moved"), read_latest_weights(tmp_path / "whole"), 0
    )


def test_same_seed_gives_the_same_losses_in_20_runs():
    config = make_config(decoder_layers=["att", "drd"], dropout_rate=0.1)
    train = Harness(config).make_trainer(make_random_batch(config))
    assert len({tuple(train(8)["losses"]) for _ in range(20)}) == 1


def test_seed_alone_sets_the_initial_weights(text_file, tmp_path):
    runs = {"a": {"seed": 1}, "b": {"seed": 1, "mesh_shape": "model:2"}, "c": {"seed": 2}}
    for name, values in runs.items():
        mtf_embed.train(tmp_path / name, text_file, **TINY, **values, steps=0)
    a, b, c = (read_latest_weights(tmp_path / name) for name in runs)
    assert_all_close(a, b, 0)
    assert not np.allclose(a["embedding_0"], c["embedding_0"])


def test_checkpoint_does_not_depend_on_the_mesh(text_file, tmp_path):
    sharded = {"mesh_shape": "batch:2,model:2"}
    for name, values in ("one", {}), ("four", sharded):
        mtf_embed.train(tmp_path / name, text_file, **TINY | values, steps=3)
    assert_all_close(*(read_latest_weights(tmp_path / name) for name in ("four", "one")))
    expected = score_texts(tmp_path / "one")
    assert score_texts(tmp_path / "one", **sharded) == pytest.approx(expected, 1e-5)


def test_checkpoint_does_not_depend_on_the_activation_dtype(trained, tmp_path):
    before, exact = read_latest_weights(trained), shutil.copytree(trained, tmp_path / "exact")
    mtf_embed.train(exact, steps=301)
    mtf_embed.train(trained, steps=301, activation_dtype="bfloat16")
    rounded = read_latest_weights(trained)
    for name, expected in read_latest_weights(exact).items():
        error, update = (np.linalg.norm(x[name] - expected) for x in (rounded, before))
        assert rounded[name].dtype == np.float32 and 0 < error < 0.15 * update, name


def test_packed_lines_do_not_attend_to_each_other(tmp_path):
    lines = ["a b c", "b", "c a", "a a b c b"]
    path, values = corpora.write(tmp_path / "a.txt", lines), TINY | {"dropout_rate": 0.0}
    mtf_embed.train(tmp_path, path, **values, pack_lines=True, steps=0)
    model = mtf_embed.load(tmp_path)
    plain = reference.Transformer(model.config, read_latest_weights(tmp_path))
    examples = [[*model.vocabulary.encode(line), 1] for line in lines]
    total = sum(plain.log_probs([0, *x[:-1]])[range(len(x)), x].sum().item() for x in examples)
    assert mtf_embed.train(tmp_path, steps=1)["loss"] == pytest.approx(-total / 15, 1e-5)


def test_decoder_with_loss_on_targets_only_learns_the_targets(pair_file, tmp_path):
    values = TINY | {"batch_size": 16, "dropout_rate": 0.0, "decoder_layers": ["att", "drd"] * 2}
    summary = mtf_embed.train(
        tmp_path, pair_file, pair_file, **values, loss_on_targets_only=True, steps=400
    )
    # The inputs are random, so a loss over them could not fall this low.
    assert summary["loss"] < 0.1 and summary["validation"]["loss"] < 0.1
    model = mtf_embed.load(tmp_path)
    assert model.generate(["one two", "five"]) == ["eins zwei", "fünf"]
    (score,) = model.score([("one two", "eins")])
    export = tf2.saved_model.load(mtf_embed.export(tmp_path, tmp_path / "export"))
    source, target = (tf2.constant([[*model.vocabulary.encode(x), 0]]) for x in ("one two", "eins"))
    (actual,) = export.signatures["score"](source_ids=source, ids=target)["token_log_probs"]
    assert score["tokens"] == 2
    assert actual.numpy() == pytest.approx(score["token_log_probs"], abs=1e-4)


def test_validation_writes_summaries_and_best_checkpoint(text_file, tmp_path):
    # A model that learns the training text gets ever worse at the same words in reverse.
    backwards = [" ".join(line.split()[::-1]) for line in corpora.make_sentences(9)]
    valid = corpora.write(tmp_path / "valid", backwards)
    values = TINY | {"validate_every": 10, "save_every": 10}
    summary = mtf_embed.train(tmp_path, text_file, valid, **values, steps=60)
    events = EventAccumulator(str(tmp_path / "summaries")).Reload()
    assert events.Scalars("train/loss")[-1].value == pytest.approx(summary["loss"])
    loss, step = min((x.value, x.step) for x in events.Scalars("validation/loss"))
    best = mtf_embed.load(tmp_path, checkpoint="best")
    assert best.step == step < 60
    assert best.evaluate(valid)["loss"] == pytest.approx(loss)
    assert list_steps(tmp_path / "checkpoints") == [60, 50]


def test_corpus_shorter_than_a_batch_trains_and_reports_dropped_tokens(tmp_path, caplog):
    tail = {"token_count": 5, "length_projection_factor": 0.125}
    text = corpora.write(tmp_path / "text", ["a b c d e"])
    summary = mtf_embed.train(tmp_path, text, **TINY, clusters=[{"token_count": 3}, tail], steps=2)
    assert summary["dropped_tokens"] == 3 * TINY["batch_size"] * 2
    assert "dropped 24 tail tokens" in caplog.text


def test_fine_tuning_starts_from_the_weights_and_leaves_them(language_model_dir, tmp_path):
    before, new = read_latest_weights(language_model_dir), tmp_path / "new"
    text = corpora.write(tmp_path / "text", [TEXTS[1]] * 20)
    mtf_embed.train(new, text, init_from=language_model_dir, steps=0)
    assert_all_close(read_latest_weights(new), before, 0)
    mtf_embed.train(new, text, init_from=language_model_dir, steps=30)
    assert score_texts(new)[1] > score_texts(language_model_dir)[1] + 3
    assert_all_close(read_latest_weights(language_model_dir), before, 0)


def test_url_serves_as_a_model_directory(text_file, tmp_path):
    url = f"file://{tmp_path}/remote"
    for steps in 2, 4:
        mtf_embed.train(url, f"file://{text_file}", **TINY, steps=steps)
    mtf_embed.train(tmp_path / "local", text_file, **TINY, steps=4)
    assert score_texts(url) == score_texts(tmp_path / "local")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_model": 64}, "d_model is 32, not 64"),
        ({"decoder_layers": ["att"]}, r"decoder_layers is \['att', 'drd'\], not \['att'\]"),
        ({"vocabulary": "whitespace"}, "vocabulary is 'words', not 'whitespace'"),
        ({"train_file": __file__}, "is not the corpus .* init_from"),
    ],
)
def test_resume_with_other_settings_is_refused(change, message, trained):
    def read_contents():
        return {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()}

    before = read_contents()
    with pytest.raises(UsageError, match=message):
        mtf_embed.train(trained, **change, steps=301)
    assert read_contents() == before


def test_another_vocabulary_of_the_same_size_is_refused(trained):
    path = trained / "vocabulary.txt"
    path.write_text(path.read_text().replace("cat", "rat"))
    with pytest.raises(UsageError, match="not the vocabulary that this model was trained with"):
        mtf_embed.load(trained)


def test_newer_format_is_refused(trained):
    path = trained / "mtf_embed.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UsageError, match=r"format version 99.*Upgrade"):
        mtf_embed.load(trained)


@pytest.mark.parametrize("line", ["import {module}", "include '{directory}/evil.gin'"])
def test_loading_runs_none_of_the_directorys_code(line, trained, monkeypatch):
    (trained / "evil.py").write_text(f"open({str(trained / 'ran')!r}, 'w')")
    (trained / "evil.gin").write_text("import evil")
    monkeypatch.syspath_prepend(trained)
    with open(trained / "config.gin", "a") as file:
        file.write(line.format(module="evil", directory=trained))
    with pytest.raises(UsageError, match="may not import or include"):
        mtf_embed.load(trained)
    assert not (trained / "ran").exists()


def test_foreign_files_are_not_modified(text_file, trained, tmp_path):
    foreign_files = [
        corpora.write(x, ["mine"]) for x in (tmp_path / "config.gin", trained / "checkpoints/x")
    ]
    with pytest.raises(UsageError, match=r"config\.gin would be overwritten"):
        mtf_embed.train(tmp_path, text_file)
    mtf_embed.train(trained, steps=302, save_every=1, keep_checkpoints=1)
    assert [path.read_text() for path in foreign_files] == ["mine\n"] * 2


@pytest.mark.parametrize(("content", "message"), [("", "is empty"), (" \n\n", "is empty")])
def test_empty_corpus_is_refused(content, message, tmp_path):
    (tmp_path / "text").write_text(content)
    with pytest.raises(UsageError, match=message):
        mtf_embed.train(tmp_path / "model", tmp_path / "text")
