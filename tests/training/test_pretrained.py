import numpy as np
import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.storage.checkpoints import read_weights
from tests import corpora

WORDS = ["the", "old", "young", *corpora.SOUNDS]
TABLE = dict(zip(WORDS, np.random.default_rng(0).normal(size=[8, 6]).round(3), strict=True))
TABLE |= {"kitten": TABLE["cat"], "puppy": TABLE["dog"]}


def write_vectors(path, table=TABLE):
    return corpora.write(path, [" ".join([word, *map(str, x)]) for word, x in table.items()])


def train(tmp_path, text_file, mode, steps):
    path = write_vectors(tmp_path / "vectors.txt")
    values = corpora.TINY | {"vectors_file": path, "vectors_mode": mode, "steps": steps}
    return mtf_embed.train(tmp_path / "model", text_file, **values)


@pytest.mark.parametrize("mode", ["frozen", "hybrid"])
def test_unseen_word_gets_its_own_vector(mode, text_file, tmp_path):
    assert train(tmp_path, text_file, mode, 200)["vector_coverage"]["words"] == 8 / 14
    model = mtf_embed.load(tmp_path / "model")
    scores = model.score([f"the old {word} barks." for word in ("puppy", "kitten", "zebra")])
    puppy, kitten, zebra = (score["token_log_probs"] for score in scores)
    assert [puppy[2], kitten[2]] == pytest.approx([zebra[2]] * 2)  # All are predicted as unknown.
    assert len({zebra[3], puppy[3], kitten[3]}) == 3
    if mode == "frozen":  # A hybrid model may have learned from its trained dimensions alone.
        assert puppy[3] > kitten[3]
        texts = model.generate(["the old kitten", "the old puppy"], temperature=0)
        assert texts == ["meows.", "barks."]
    tables = {k: v.shape for k, v in read_weights(tmp_path / "model/checkpoints").items()}
    assert tables.get("embedding_0") == ((17, 32) if mode == "hybrid" else None)


def test_moved_file_can_be_named_again_and_a_changed_one_is_refused(text_file, tmp_path):
    train(tmp_path, text_file, "frozen", 1)
    directory, moved = tmp_path / "model", tmp_path / "moved.txt"
    expected = mtf_embed.load(directory).score(["the kitten"])
    (tmp_path / "vectors.txt").rename(moved)
    with pytest.raises(UsageError, match="If it has moved"):
        mtf_embed.load(directory)
    assert mtf_embed.load(directory, vectors_file=moved).score(["the kitten"]) == expected
    write_vectors(moved, TABLE | {"cat": TABLE["dog"]})
    with pytest.raises(UsageError, match="not the vectors file"):
        mtf_embed.load(directory, vectors_file=moved)


def test_initial_values_set_their_rows_and_are_then_trained(text_file, tmp_path):
    train(tmp_path, text_file, "initial", 0)
    (tmp_path / "vectors.txt").unlink()
    ids = mtf_embed.load(tmp_path / "model").vocabulary.encode(" ".join(WORDS))
    table = read_weights(tmp_path / "model/checkpoints")["embedding_01"]
    np.testing.assert_allclose(table[ids], [TABLE[word] for word in WORDS], 1e-6)
    assert np.delete(table, ids, 0).std() == pytest.approx(6**-0.25, abs=0.2)
    mtf_embed.train(tmp_path / "model", steps=2)
    assert np.all(read_weights(tmp_path / "model/checkpoints")["embedding_01"][ids] != table[ids])
