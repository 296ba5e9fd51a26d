import concurrent.futures
import dataclasses
import math
from unittest import mock

import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.inference import batch_runner
from mtf_embed.storage.checkpoints import read_weights
from tests import corpora, reference
from tests.harness import needs_native_bfloat16

PROMPTS = ["the old cat", "the young dog", "the cow", "the old cat meows. the young owl", "the bee"]


def test_scores_equal_the_reference(language_model, language_model_dir):
    weights = read_weights(language_model_dir / "checkpoints")
    model = reference.Transformer(language_model.config, weights)
    texts = [*PROMPTS, "", "an unseen word"]
    for text, score in zip(texts, language_model.score(texts), strict=True):
        ids = [*language_model.vocabulary.encode(text), 1]
        expected = model.log_probs([1, *ids[:-1]])[range(len(ids)), ids].tolist()
        assert score["token_log_probs"] == pytest.approx(expected, abs=1e-4)
        assert (score["tokens"], score["log_prob"]) == pytest.approx(
            (len(ids), sum(expected)), 1e-4
        )


def test_short_lines_share_large_batches_and_keep_their_scores(language_model, monkeypatch):
    monkeypatch.setattr("mtf_embed.inference.prefix_trees._MIN_SAVING", 1)
    texts = ["the cow", "the bee", "the old cat meows. the young owl"] * 30
    alone = [language_model.score([text])[0]["log_prob"] for text in texts[:3]]
    with mock.patch.object(batch_runner, "stack_rows", wraps=batch_runner.stack_rows) as stack:
        scores = language_model.score(texts)
    assert [score["log_prob"] for score in scores] == pytest.approx(alone * 30, abs=1e-4)
    batches = [call.args[0] for call in stack.call_args_list]
    assert max(map(len, batches)) > 4
    assert max(len(rows) * len(rows[-1]["inputs"]) for rows in batches) <= 4 * 16


def test_evaluation_is_the_mean_of_the_scores(translator, tmp_path):
    lines = corpora.make_pairs(70, seed=1)
    scores = translator.score(lines)
    tokens, log_prob = (sum(score[name] for score in scores) for name in ("tokens", "log_prob"))
    expected = {
        "tokens": tokens,
        "loss": -log_prob / tokens,
        "perplexity": math.exp(-log_prob / tokens),
        "bits_per_byte": -log_prob
        / math.log(2)
        / sum(len(x.split("\t")[1].encode()) + 1 for x in lines),
        "unknown_count": 0,
    }
    actual = translator.evaluate(corpora.write(tmp_path / "test.tsv", lines))
    assert actual == pytest.approx(expected, abs=1e-5)


def test_outputs_keep_their_order_across_batches(language_model):
    prompts = [f"the old {animal}" for animal in corpora.SOUNDS]
    expected = [f"{sound}." for sound in corpora.SOUNDS.values()]
    assert language_model.generate(prompts, temperature=0) == expected


@pytest.mark.parametrize("options", [{}, {"beam_size": 3}, {"top_k": 2, "temperature": 0.1}])
def test_seq2seq_model_generates_targets(options, translator):
    inputs, targets = zip(*(x.split("\t") for x in corpora.make_pairs(20, seed=2)), strict=True)
    assert translator.generate(inputs, **options, seed=0) == list(targets)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"beam_size": 3}])
def test_bfloat16_decoding_matches_training_data(options, language_model_dir):
    model = mtf_embed.load(language_model_dir, activation_dtype="bfloat16")
    prompts = [f"the old {animal}" for animal in corpora.SOUNDS]
    assert model.generate(prompts, **options) == [f"{x}." for x in corpora.SOUNDS.values()]


@needs_native_bfloat16
def test_only_first_decoding_strategy_packs_weights(language_model_dir):
    model, counts = mtf_embed.load(language_model_dir, activation_dtype="bfloat16"), []
    for top_k in 1, 2:
        model.generate(PROMPTS, top_k=top_k)
        counts.append(str(model._engine.graph.as_graph_def()).count("_MklNativeFusedMatMul"))
    assert counts[0] == counts[1] > 0


def test_later_calls_add_no_graph_operations(language_model):
    first = language_model.generate(PROMPTS, seed=1)
    version = language_model._engine.graph.version
    assert language_model.generate(PROMPTS[:1], seed=1) == first[:1]
    assert language_model.generate(PROMPTS * 2, 3, temperature=3.0, seed=1)[:5] != first
    assert language_model._engine.graph.version == version


def test_calls_from_four_threads_give_the_serial_results(language_model_dir, language_model):
    def call(model, seed):
        options = {"beam_size": 2} if seed % 2 else {"temperature": 2.0, "seed": seed}
        return model.generate(PROMPTS[seed % 5 :], **options), model.score(PROMPTS[seed % 5 :])

    fresh = mtf_embed.load(language_model_dir)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, [fresh] * 40, range(40)))
    assert results == [call(language_model, seed) for seed in range(40)]


def test_output_that_the_model_length_cuts_is_reported(language_model, caplog):
    assert len(language_model.generate_ids(["the " * 14 + "old"], temperature=0)[0]) == 1
    assert "stopped at the model's sequence_length" in caplog.text
    assert language_model.generate(["the"], max_tokens=0) == [""]
    assert language_model.generate([]) == language_model.score([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["the"], {"min_tokens": 3, "max_tokens": 2}, "min_tokens must be from 0 to 2"),
        (["the"], {"stop_strings": [""]}, "stop_strings must be texts"),
        ("the", {}, "a list of texts"),
        (["the"], {"temperature": -1}, "temperature must be"),
        (["the"], {"top_p": 0}, "top_p must be"),
        (["the"], {"beam_size": 2, "top_k": 5}, "Beam search does not sample"),
    ],
)
def test_invalid_request_is_refused(prompts, options, message, language_model):
    with pytest.raises(UsageError, match=message):
        language_model.generate(prompts, **options)


def test_text_with_line_breaks_is_scored_as_its_file_is(language_model, tmp_path):
    (tmp_path / "a.txt").write_text(text := "the old cat\n\nthe owl hoots.\n")
    (score,), evaluation = language_model.score([text]), language_model.evaluate(tmp_path / "a.txt")
    assert score["tokens"] == evaluation["tokens"] == 9
    assert score["log_prob"] == pytest.approx(-9 * evaluation["loss"], rel=1e-5)


def test_keep_blank_lines_counts_an_end_token_for_each(language_model_dir, tmp_path):
    path = corpora.write(tmp_path / "a.txt", ["the cat", "", " ", "the owl"])
    assert mtf_embed.load(language_model_dir, keep_blank_lines=True).evaluate(path)["tokens"] == 8


def test_tiny_top_p_gives_the_greedy_token(language_model):
    greedy = language_model.generate(PROMPTS, temperature=0)
    assert language_model.generate(PROMPTS, temperature=5.0, top_p=1e-50) == greedy


def test_values_of_top_k_share_one_program(language_model):
    def sample(top_k):
        return set(language_model.generate(["the"] * 200, 1, temperature=1e3, top_k=top_k, seed=0))

    assert len(sample(2)) == 2
    version = language_model._engine.graph.version
    assert [len(sample(top_k)) for top_k in range(3, 12)] == list(range(3, 12))
    assert language_model._engine.graph.version == version


def test_seed_setting_applies_to_generation(language_model_dir, language_model):
    prompts = ["the"] * 20
    for seed in 0, 3:
        model = mtf_embed.load(language_model_dir, gin_param=f"seed = {seed}")
        assert model.generate(prompts, 5, 3.0) == language_model.generate(
            prompts, 5, 3.0, seed=seed
        )
    assert language_model.generate(prompts, 5, 3.0) != language_model.generate(prompts, 5, 3.0)


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_longer_length_attends_over_windows_of_the_trained_length(engine, language_model_dir):
    model = mtf_embed.load(language_model_dir, sequence_length=64, engine=engine)
    config = dataclasses.replace(
        model.config, decoder_layers=["local_att", "drd"], local_attention_window_size=16
    )
    windowed = reference.Transformer(config, read_weights(language_model_dir / "checkpoints"))
    ids = [*model.vocabulary.encode(text := " ".join(corpora.make_sentences(8))), 1]
    expected = windowed.log_probs([1, *ids[:-1]])[range(len(ids)), ids].tolist()
    assert model.score([text])[0]["token_log_probs"] == pytest.approx(expected, abs=1e-4)
    best = windowed.log_probs([1, *ids[:-1]])[-1, 1:].argmax().item() + 1
    assert model.generate_ids([text], 1, 0, allow_unknown=True) == [[best]]
