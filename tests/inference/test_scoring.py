"""Contexts, shared prefixes, windows and offsets."""

import json
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import mtf_embed
from mtf_embed import Config, UsageError
from mtf_embed.cli.main import run
from mtf_embed.data import corpus
from mtf_embed.data.example import Example
from mtf_embed.data.pieces import PieceVocabulary
from mtf_embed.data.tokenizer_json import TokenizerVocabulary
from mtf_embed.inference import prefix_trees
from mtf_embed.inference.text_encoder import TextEncoder
from tests import corpora, reference

LOCAL = {"decoder_layers": ["local_att", "att", "moe"], "local_attention_window_size": 3}
N_BEST = ["a b c d", "a b c e f", "a b", "a g c d", "a b c d", "h", "", "a b c e g h"]


def get_values(scores):
    return np.concatenate([score["token_log_probs"] for score in scores])


@pytest.mark.parametrize(
    ("context", "text", "joined"),
    [
        ("a b c", "d e", "a b c d e"),
        ("a b\n", "c", "a b\nc"),
        ("a", "\nb\nc", "a\nb\nc"),
        ("", "a", "a"),
    ],
)
def test_context_and_continuation_obey_the_chain_rule(context, text, joined, create_random_model):
    model = mtf_embed.load(create_random_model())
    parts = model.score([context], include_eos=False) + model.score([text], [context])
    (expected,) = model.score([joined])
    np.testing.assert_allclose(get_values(parts), expected["token_log_probs"], atol=1e-5)
    assert sum(x["log_prob"] for x in parts) == pytest.approx(expected["log_prob"], abs=1e-4)
    assert [x for part in parts for x in part["token_strings"]] == expected["token_strings"]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (LOCAL, {}),
        (LOCAL | {"positions": "relative"}, {"mesh_shape": "batch:2,model:2"}),
        (LOCAL | {"positions": "learned", "pack_lines": True}, {"engine": "xla"}),
        ({"encoder_layers": ["att"], "decoder_layers": ["att", "enc_att"]}, {}),
        ({"loss_on_targets_only": True}, {}),
    ],
    ids=["rotary", "relative, sharded", "learned, xla", "encoder-decoder", "decoder-only pairs"],
)
def test_shared_prefixes_equal_separate_texts(values, options, create_random_model):
    model = mtf_embed.load(create_random_model(**values), **options)
    texts, contexts = N_BEST * 2, ["i j k l"] * 8 + ["i j"] * 7 + [None]
    if model.config.task.name == "SEQ2SEQ":
        texts = [(["m n", "o"][index % 3 == 0], text) for index, text in enumerate(texts)]
    expected = [
        model.score([text], [context])[0] for text, context in zip(texts, contexts, strict=True)
    ]
    with mock.patch.object(prefix_trees, "_merge_rows", wraps=prefix_trees._merge_rows) as merge:
        actual = model.score(texts, contexts)
    assert 0 < merge.call_count <= 2
    np.testing.assert_allclose(get_values(actual), get_values(expected), atol=2e-5)


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.integers(2, 3), min_size=1, max_size=12), min_size=1, max_size=12),
    st.integers(6, 40),
)
def test_tree_mask_gives_each_token_exactly_its_prefix(examples, capacity):
    rows = [
        {
            "targets": np.array(x),
            "inputs": np.array([1, *x[:-1]]),
            "positions": np.arange(len(x)),
            "segments": np.ones(len(x)),
        }
        for x in examples
    ]
    with mock.patch.multiple(prefix_trees, MAX_TREE_TOKENS=capacity, _MIN_SAVING=-1):
        trees = prefix_trees.build_trees(rows)
    assert sorted(i for tree in trees for i in tree.paths) == [
        i for i, x in enumerate(examples) if len(x) <= capacity
    ]
    for row, paths in trees:
        prefixes = {tuple(examples[i][: n + 1]) for i in paths for n in range(len(examples[i]))}
        assert len(row["targets"]) == len(prefixes) <= capacity
        for index, path in paths.items():
            assert row["targets"][path].tolist() == examples[index]
            for depth, query in enumerate(path):
                visible = np.flatnonzero(row["subtree_ends"][: query + 1] > query)
                assert visible.tolist() == path[: depth + 1].tolist()


def test_compressed_attention_scores_shared_contexts_separately(create_random_model):
    model, plain = reference.load_pair(create_random_model(decoder_layers=["compressed_att"]))
    for text, score in zip(N_BEST, model.score(N_BEST, "i j k"), strict=True):
        ids = [*model.vocabulary.encode(f"i j k {text}"), 1]
        expected = plain.log_probs([1, *ids[:-1]])[range(len(ids)), ids][3:].tolist()
        assert score["token_log_probs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "pack_lines"), [("placement", False), ("placement", True), ("xla", False)]
)
def test_strided_windows_equal_a_plain_loop(engine, pack_lines, create_random_model, tmp_path):
    model, plain = reference.load_pair(create_random_model(pack_lines=pack_lines), engine=engine)
    for count, stride in (15, 5), (16, 16), (61, 5), (61, 16), (31, None):
        path = corpora.write(tmp_path / "a.txt", [text := corpora.make_letters(count)])
        ids = [*model.vocabulary.encode(text), 1]
        inputs = [int(not pack_lines), *ids[:-1]]
        expected = reference.compute_windowed_log_probs(plain, inputs, 16, stride or 8)[
            range(len(ids)), ids
        ]
        np.testing.assert_allclose(
            get_values(model.score([text], stride=stride)), expected, atol=1e-4
        )
        evaluation = model.evaluate(path, stride or 8)
        assert (evaluation["tokens"], evaluation["loss"]) == pytest.approx(
            (count + 1, -expected.mean().item()), 1e-5
        )
        after_context = model.score([text[-5:]], text[:-6], stride=stride)
        np.testing.assert_allclose(get_values(after_context), expected[-4:], atol=1e-4)


def test_long_line_among_packed_lines_is_evaluated(create_random_model, tmp_path):
    model = mtf_embed.load(create_random_model(pack_lines=True))
    lines = [corpora.make_letters(count, count) for count in (3, 40, 17, 4, 5, 33)]
    evaluation, values = (
        model.evaluate(corpora.write(tmp_path / "a.txt", lines), 4),
        get_values(model.score(lines, stride=4)),
    )
    assert (evaluation["tokens"], evaluation["loss"]) == pytest.approx(
        (len(values), -values.mean()), 1e-5
    )


def test_hidden_states_and_word_vectors_equal_the_reference(create_random_model):
    for engine in "placement", "xla":
        model, plain = reference.load_pair(create_random_model(), engine=engine)
        for text, states in zip(N_BEST, model.compute_hidden_states(N_BEST), strict=True):
            expected = plain.hidden([1, *model.vocabulary.encode(text)])[1:].detach()
            np.testing.assert_allclose(states, expected, atol=1e-4)
        table = plain.table.detach().numpy()
        expected = [*table[3:], *table[3:], table[[3, 17]].mean(0)]
        np.testing.assert_allclose(
            model.get_word_vectors([*corpora.LETTERS * 2, "a o"]), expected, atol=1e-5
        )


def test_offsets_index_the_text_as_it_was_given():
    vocabulary = mtf_embed.WordVocabulary.build(
        {"caf\xe9": 2, "_,": 2, "a": 2}, 2, None, True, True
    )
    text = "  cafe\u0301,  a\n\nx\xe9!"
    spans = list(TextEncoder(Config(), vocabulary).locate_tokens(text, []))
    assert [text[a:b] for a, b in spans] == [
        "cafe\u0301",
        ",",
        "a",
        "\n",
        "x",
        "",
        "\xe9",
        "",
        "",
        "!",
        "",
        "",
    ]
    assert (spans[0], spans[-1]) == ((2, 7), (len(text), len(text)))


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    lines, tokenizer = corpora.make_sentences(50), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, 300, show_progress=False)
    path, examples = tmp_path_factory.mktemp("ids") / "ids", [Example("", (x,)) for x in lines]
    return [
        *(
            corpus.tokenize(lambda: examples, Config(vocabulary=x), path)
            for x in ("words", "whitespace")
        ),
        PieceVocabulary.train(lines, 300, byte_fallback=True),
        TokenizerVocabulary(tokenizer.to_str().encode()),
    ]


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(["the", "cat", " ", "  ", "\n", ".", "_", "e\u0301", "語", "🐋", "\t"]),
        max_size=9,
    )
)
def test_every_token_has_a_span_and_the_spans_cover_the_text(vocabularies, parts):
    text = "".join(parts)
    for vocabulary in vocabularies:
        encoder = TextEncoder(Config(), vocabulary)
        spans = list(encoder.locate_tokens(text, []))
        assert len(spans) == len(encoder.encode(text, include_eos=True))
        covered = "".join(text[i] for i in sorted({i for span in spans for i in range(*span)}))
        assert "".join(covered.split()) == "".join(text.split())


def test_score_command_reads_a_context_field(create_random_model, tmp_path):
    directory, records = create_random_model(), [{"text": "a b", "context": "c"}, {"text": "d"}]
    path = corpora.write(tmp_path / "a.jsonl", map(json.dumps, records))
    flags = (
        f"--model_dir={directory}",
        f"--input_file={path}",
        "--include_eos=false",
        "--noper_token",
    )
    expected = mtf_embed.load(directory).score(["a b", "d"], ["c", None], False, per_token=False)
    assert list(map(json.loads, run(["score", *flags]))) == expected
    assert [list(x) for x in expected] == [["log_prob", "tokens", "unknown_count"]] * 2
    with pytest.raises(UsageError, match="not both"):
        list(run(["score", *flags, "--context=a"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 17}, "stride must be from 1 to sequence_length, 16"),
        ({"contexts": ["a", "b"]}, "contexts has 2 items"),
        ({"contexts": [3]}, "contexts is not text"),
    ],
)
def test_invalid_scoring_option_is_refused(options, message, language_model):
    with pytest.raises(UsageError, match=message):
        language_model.score(["the"], **options)
