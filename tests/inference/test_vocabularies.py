"""What a trained model does with words that it has never seen."""

import math

import numpy as np
import pytest

import mtf_embed
from mtf_embed.compat import tf2 as tf
from tests import corpora

OPEN = corpora.TINY | {"byte_fallback": None, "sequence_length": 64}
NONSENSE = "blorf zzyzx quangle frimp snorgle vlat"


@pytest.fixture(scope="module")
def moby_dick_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("moby_dick")
    mtf_embed.train(directory, gin_file="demo", d_model=32, decoder_layers=["drd"], steps=150)
    return directory


def test_open_vocabulary_ranks_english_above_nonsense(moby_dick_dir):
    model = mtf_embed.load(moby_dick_dir)
    assert len(model.config.clusters) > 1
    english, nonsense = model.score(["the whale swam away from us", NONSENSE])
    assert english["log_prob"] > nonsense["log_prob"] + 50
    assert nonsense["unknown_count"] == 0
    # Bytes that training had never seen would cost about 10 nats each.
    assert nonsense["log_prob"] > -6 * len(NONSENSE)
    texts = model.generate(["The whale"] * 20, 30, seed=0) + model.generate(["The"], 9, 0)
    assert not any(token in text for text in texts for token in ("<unk>", "<eow>", "<0x"))


def test_export_of_an_open_vocabulary_scores_spelled_words(moby_dick_dir, tmp_path):
    model, export = (
        mtf_embed.load(moby_dick_dir),
        tf.saved_model.load(mtf_embed.export(moby_dick_dir, tmp_path / "x")),
    )
    tokens = (tmp_path / "x/vocabulary.txt").read_text("utf-8").splitlines()
    ids = [tokens.index(x) for x in ("the", "<0xC3>", "<0xA9>", "<0x71>", "<eow>")]
    (actual,) = export.signatures["score"](ids=tf.constant([ids]))["log_prob"]
    assert float(actual) == pytest.approx(model.score(["the éq"])[0]["log_prob"], rel=0.01)


def test_packed_lines_with_spelled_words_are_scored_alone(tmp_path):
    lines = [f"{line} name{index}" for index, line in enumerate(corpora.make_sentences(30))]
    path = corpora.write(tmp_path / "a.txt", lines)
    summary = mtf_embed.train(tmp_path, path, path, **OPEN, pack_lines=True, steps=5)
    log_prob = sum(x["log_prob"] for x in mtf_embed.load(tmp_path).score(lines))
    expected = -log_prob / math.log(2) / path.stat().st_size
    assert summary["validation"]["bits_per_byte"] == pytest.approx(expected, rel=1e-5)


def test_spelled_word_ends_with_its_frozen_vector(text_file, tmp_path):
    vectors = corpora.write(
        tmp_path / "vectors.txt", ["cat 1 0", "dog 0 1", "kitty 1 0", "puppy 0 1"]
    )
    mtf_embed.train(
        tmp_path, text_file, **OPEN, vectors_file=vectors, vectors_mode="frozen", steps=150
    )
    model = mtf_embed.load(tmp_path)
    assert model.vocabulary.decode(model.vocabulary.encode("the kitty.")) == "the kitty."
    kitty, puppy = model.score(["the old kitty barks.", "the old puppy barks."])
    assert kitty["tokens"] == puppy["tokens"] == 11
    assert puppy["token_log_probs"][8] > kitty["token_log_probs"][8] + 1


@pytest.mark.parametrize("head_size", [5, 3])
def test_closed_vocabulary_counts_unknown_words_and_generates_them_on_request(head_size, tmp_path):
    path = corpora.write(tmp_path / "a.txt", ["a <unk> <unk> b"] * 50)
    clusters = [{"token_count": head_size}, {"token_count": 6 - head_size}]
    mtf_embed.train(
        tmp_path, path, **corpora.TINY, vocabulary="whitespace", clusters=clusters, steps=60
    )
    model = mtf_embed.load(tmp_path)
    unseen, literal = model.score(["a zebra yak b", "a <unk> <unk> b"])
    assert unseen["token_log_probs"] == literal["token_log_probs"]
    assert unseen["unknown_count"] == 2
    assert model.evaluate(path)["unknown_count"] == 100
    assert model.generate(["a"], 1, 0, allow_unknown=True) == ["<unk>"]
    for options in {"temperature": 0}, {"temperature": 2.0}, {"beam_size": 2}, {"top_p": 0.9}:
        assert not np.isin(
            np.concatenate(model.generate_ids(["a"] * 20, 5, **options)), [2, 3]
        ).any()
