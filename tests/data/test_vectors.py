from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mtf_embed
from mtf_embed import UsageError, Vectors


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_glove.txt", {"no_header": True}),
        ("EN.1-10.cbow1_wind5_hs0_neg10_size300_smpl1e-05.txt", {}),
        ("euclidean_vectors.bin", {"binary": True}),
        ("lee_fasttext.vec", {}),
    ],
)
def test_real_files_give_gensims_values(name, options):
    gensim = pytest.importorskip("gensim", reason="runs in `make test-estimator`")
    path = pytest.importorskip("gensim.test.utils").datapath(name)
    expected = gensim.models.KeyedVectors.load_word2vec_format(path, **options)
    vectors = Vectors(path)
    assert len(vectors) == len(expected)
    np.testing.assert_array_equal(
        [vectors[word] for word in expected.index_to_key], expected.vectors
    )


def test_word_with_spaces_or_a_repeated_word_shifts_no_row(tmp_path):
    (tmp_path / "a.txt").write_text("a 1 2\n. . . 3 4\na 5 6\nat 9 7 8\nb 9 0\n")
    vectors = Vectors(tmp_path / "a.txt")
    values = {word: vectors[word].tolist() for word in ("a", ". . .", "at 9", "b")}
    assert values == {"a": [1, 2], ". . .": [3, 4], "at 9": [7, 8], "b": [9, 0]}
    assert "c" not in vectors


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"a 1 2\nb 3\n", "line 2: expected a word and 2 numbers"),
        ("a.txt", b"a 1 2\nb nan 3\n", "'b' is not finite"),
        ("a.vec", b"3 2\na 1 2\n", "declares 3 vectors, but has 1"),
        ("a.bin", b"2 2\na 12345678b 1", "ends before the 2 vectors"),
    ],
)
def test_invalid_file_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Vectors(tmp_path / name)


def test_word_cut_inside_a_character_loads(tmp_path):
    (tmp_path / "a.vec").write_bytes(b"2 1\ncaf\xc3 1\nb 2\n")
    vectors = Vectors(tmp_path / "a.vec")
    assert (vectors["caf\ufffd"], vectors["b"]) == ([1], [2])


def test_cache_that_cannot_be_written_is_not_needed(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a 1 2\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.txt"))  # Root ignores permissions.
    assert Vectors(tmp_path / "a.txt")["a"].tolist() == [1, 2]


def test_eight_threads_get_the_serial_rows(tmp_path):
    words = [f"w{index}" for index in range(5000)]
    (tmp_path / "a.txt").write_text("".join(f"{word} 1\n" for word in words))
    vectors = Vectors(tmp_path / "a.txt")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: list(map(vectors.find_row, words)), range(8)))
    assert results == [list(range(len(words)))] * 8


def test_word2vec_export_has_the_models_vectors(language_model, language_model_dir, tmp_path):
    mtf_embed.export(language_model_dir, tmp_path / "x", export_format="word2vec")
    path = tmp_path / "x/vectors.bin"
    words = ["the", "owl", "hums"]
    expected = language_model.get_word_vectors(words)
    np.testing.assert_allclose([Vectors(path)[word] for word in words], expected, atol=1e-6)
    gensim = pytest.importorskip("gensim", reason="runs in `make test-estimator`")
    loaded = gensim.models.KeyedVectors.load_word2vec_format(path, binary=True)
    assert loaded.index_to_key == language_model.vocabulary.list_tokens()[3:]
    np.testing.assert_allclose(loaded[words], expected, atol=1e-6)
