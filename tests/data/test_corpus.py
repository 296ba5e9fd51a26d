"""Vocabularies, and the rows that a corpus's ids become."""

import io
import unicodedata

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_embed import Config, UsageError, WordVocabulary
from mtf_embed.config.gin_loader import load_settings
from mtf_embed.data import corpus
from mtf_embed.data.converters import get_converter
from mtf_embed.data.example import Example
from mtf_embed.data.pieces import PieceVocabulary
from mtf_embed.data.vocabulary import read_vocabulary
from tests import corpora

SCRIPTS = ["Grüße, „Welt“!", "नमस्ते दुनिया।", "你好，世界。", "مرحبا (بالعالم)", "a_b _, 👩‍👩‍👧 x"]  # noqa: RUF001
PAIRS = {"encoder_layers": ["att"], "decoder_layers": ["enc_att"], "byte_fallback": False}


@pytest.fixture
def tokenize(tmp_path):
    def tokenize(lines, **values):
        examples = [Example(f"line {i}", x.split("\t")) for i, x in enumerate(lines, start=1)]
        vocabulary = corpus.tokenize(lambda: examples, Config(**values), tmp_path / "ids")
        return vocabulary, np.fromfile(tmp_path / "ids", np.int32)

    return tokenize


def test_words_are_sorted_by_frequency_with_an_end_token_for_each_line(tokenize):
    vocabulary, ids = tokenize(["c a a", "b a b"], byte_fallback=False)
    assert ids.tolist() == [5, 3, 3, 1, 4, 3, 4, 1]
    assert vocabulary.serialize() == b"<pad>\n<eos>\n<unk>\na\nb\nc\n"


@pytest.mark.parametrize(
    "limit", [{"min_count": 2, "byte_fallback": False}, {"vocabulary_size": 5}]
)
def test_rare_words_become_unknown(limit, tokenize):
    assert tokenize(["c a a", "b a b"], **limit)[1].tolist() == [2, 3, 3, 1, 4, 3, 4, 1]


@pytest.mark.parametrize("kind", ["words", "whitespace", "sentencepiece"])
def test_every_script_and_reserved_word_round_trips(kind, tokenize, tmp_path):
    lines = [*SCRIPTS, "<pad> <eos> <unk>", "<pad> pad </s> <"]
    vocabulary, ids = tokenize(lines, vocabulary=kind)
    assert np.bincount(ids)[:2].tolist() == [0, len(lines)]
    (tmp_path / "saved").write_bytes(vocabulary.serialize())
    again = read_vocabulary(tmp_path / "saved", Config(vocabulary=kind))
    for line in lines:
        assert again.decode(vocabulary.encode(line)) == line
        assert again.encode(unicodedata.normalize("NFD", line)) == vocabulary.encode(line)


TEXTS = st.text(
    st.characters(exclude_categories=["Cs"]) | st.sampled_from("_,. a\ufeff\u0301<>\r"), min_size=1
).filter(lambda text: "\0" not in text)


def save_and_load(vocabulary, directory, config):
    (directory / "saved").write_bytes(vocabulary.serialize())
    return read_vocabulary(directory / "saved", config)


@settings(max_examples=300)
@given(TEXTS, TEXTS)
def test_any_text_round_trips_through_the_default_vocabulary(tmp_path_factory, seen, unseen):
    directory = tmp_path_factory.getbasetemp()
    examples = [Example("", (text,)) for text in (seen, seen[::2])]
    built = corpus.tokenize(lambda: examples, Config(), directory / "ids")
    loaded = save_and_load(built, directory, Config())
    for text in seen, unseen, f"{seen}{unseen} <0x41> <eow>":
        assert loaded.decode(built.encode(text)) == " ".join(
            unicodedata.normalize("NFC", text).split()
        )
    written = np.fromfile(directory / "ids", np.int32).tolist()
    assert written == [
        i for x in examples for i in corpus.encode_example(x, loaded.encode, Config(), False)[0]
    ]


@settings(max_examples=200)
@given(
    TEXTS,
    st.sampled_from([{}, {"min_count": 1}, {"byte_fallback": False}, {"vocabulary": "whitespace"}]),
)
def test_every_word_vocabulary_reads_back_equal(tmp_path_factory, text, values):
    directory, config = tmp_path_factory.getbasetemp(), Config(**values)
    built = corpus.tokenize(lambda: [Example("", (text,))] * 2, config, directory / "ids")
    loaded = save_and_load(built, directory, config)
    assert (loaded.serialize(), loaded.encode(text)) == (built.serialize(), built.encode(text))


def test_words_seen_once_are_spelled_and_ties_go_by_spelling(tokenize):
    vocabulary, ids = tokenize(["z y z y", "oo"])
    assert vocabulary.serialize().split()[2:7] == [b"<eow>", b"<0x6F>", b"y", b"z", b"<0x00>"]
    assert ids.tolist() == [5, 4, 5, 4, 1, 3, 3, 2, 1]


@pytest.mark.parametrize(
    ("values", "size", "is_open"),
    [
        ({"vocabulary_size": 600}, 3 + 256 + 100, True),
        ({"clusters": [{"token_count": 600}]}, 600, True),
        ({"vocabulary_size": 511}, 511, False),
        ({"vocabulary": "whitespace"}, 703, False),
    ],
)
def test_size_of_an_open_vocabulary(values, size, is_open, tokenize):
    vocabulary, _ = tokenize([f"w{i % 700}" for i in range(800)], **values)
    assert (len(vocabulary), vocabulary.is_open) == (size, is_open)


def test_unseen_words_get_the_corpus_own_unknown_token(tokenize):
    vocabulary, ids = tokenize(["a a <unk> <unk> b"], vocabulary="whitespace", min_count=2)
    assert ids.tolist() == [4, 4, 3, 3, 3, 1]
    assert vocabulary.encode("zebra") == vocabulary.encode("<unk>") == [3]


def test_fairseq_dictionary_is_a_word_list(tmp_path):
    (tmp_path / "dict.txt").write_text("the 90\n, 7\ncat 3 #fairseq:overwrite\n")
    assert WordVocabulary.read(tmp_path / "dict.txt", False).encode("the cat , sat") == [3, 5, 4, 2]


@pytest.mark.parametrize("character_count", [3000, 9000])
def test_sentencepiece_trains_on_one_unspaced_line(character_count, tokenize, tmp_path):
    codes = np.random.default_rng(0).integers(0x4E00, 0x4E00 + character_count, 200_000)
    text, config = "".join(map(chr, codes)), Config(vocabulary="sentencepiece")
    vocabulary, ids = tokenize([text], vocabulary="sentencepiece")
    assert len(vocabulary) <= 8000 and 2 not in ids
    loaded = save_and_load(vocabulary, tmp_path, config)
    assert loaded.decode(vocabulary.encode(f"{text} Ω🐋")) == f"{text} Ω🐋"


def test_any_tokenizer_json_is_a_vocabulary_file(tokenize, tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpora.make_sentences(50), 300, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = load_settings(vocabulary_file=tmp_path / "tokenizer.json").config
    vocabulary, ids = tokenize(
        ["the old Ω!"], vocabulary=config.vocabulary, vocabulary_file=config.vocabulary_file
    )
    assert ids.tolist() == [*(id_ + 3 for id_ in tokenizer.encode("the old Ω!").ids), 1]
    assert save_and_load(vocabulary, tmp_path, config).decode(ids.tolist()) == "the old Ω!"


def test_word_list_is_usable_alone(tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeffthe\r\n\r\ncat\r\n".encode())
    assert WordVocabulary.read(tmp_path / "words.txt").encode("the cat sat") == [3, 4, 2]
    (tmp_path / "words.txt").write_text("the\ncat\nthe\n")
    with pytest.raises(UsageError, match="line 3"):
        WordVocabulary.read(tmp_path / "words.txt")


def test_sentencepiece_model_whose_id_0_is_unknown():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpora.make_sentences(50)), model_writer=model, vocab_size=28
    )
    assert sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).unk_id() == 0
    vocabulary = PieceVocabulary(model.getvalue())
    assert min(vocabulary.encode("the Ω cat")) == 2
    assert vocabulary.decode(vocabulary.encode("the old cat")) == "the old cat"


@pytest.mark.parametrize("length", [1, 3, 8, 50])
def test_each_token_of_a_stream_is_a_target_once(length, tokenize):
    _, ids = tokenize(["c a a", "b a b"])
    rows = get_converter(Config(sequence_length=length)).make_rows(ids)
    joined = {k: np.concatenate([rows[i][k] for i in range(len(rows))]) for k in rows[0]}
    assert joined["targets"].tolist() == ids.tolist()
    assert joined["inputs"].tolist() == [1, *ids[:-1]]


def test_pairs_are_packed_while_both_sides_fit(tokenize):
    _, ids = tokenize(["a a\tb", "a\tb b", "a\tb"], **PAIRS)
    rows = get_converter(Config(sequence_length=6, **PAIRS)).make_rows(ids)
    assert len(rows) == 2
    assert {name: x.tolist() for name, x in rows[0].items()} == {
        "encoder_inputs": [3, 3, 1, 3, 1],
        "encoder_positions": [0, 1, 2, 0, 1],
        "encoder_segments": [1, 1, 1, 2, 2],
        "inputs": [0, 4, 0, 4, 4],
        "targets": [4, 1, 4, 4, 1],
        "positions": [0, 1, 0, 1, 2],
        "segments": [1, 1, 2, 2, 2],
    }


def test_decoder_only_seq2seq_scores_only_the_target(tokenize):
    _, ids = tokenize(["a a\tb"], loss_on_targets_only=True, byte_fallback=False)
    row = get_converter(Config(loss_on_targets_only=True)).make_rows(ids)[0]
    assert (row["inputs"].tolist(), row["targets"].tolist()) == (
        [0, 3, 3, 1, 4],
        [-3, -3, -1, 4, 1],
    )


def test_long_pair_is_refused_or_counted(tokenize, caplog):
    lines, values = ["a\tb", "a\tb b b b"], PAIRS | {"sequence_length": 4}
    with pytest.raises(UsageError, match="line 2: 5 tokens, but sequence_length is 4"):
        tokenize(lines, **values)
    assert len(tokenize(lines, **values, skip_long_examples=True)[1]) == 4
    assert "Skipped 1" in caplog.text
