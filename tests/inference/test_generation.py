"""Generation past `sequence_length`, and with constraints."""

from unittest import mock

import pytest

import mtf_embed
from mtf_embed.inference.batch_runner import BatchRunner
from tests import corpora, reference

LOCAL = {"decoder_layers": ["local_att", "drd", "local_att"], "local_attention_window_size": 4}
GREEDY = {"temperature": 0, "allow_unknown": True}


def extend_greedily(compute_log_probs, tokens, count, ngram_size):
    """Without the end token."""
    for _ in range(count):
        ngrams = set(zip(*(tokens[1 + i :] for i in range(ngram_size)), strict=False))
        ranking = compute_log_probs(tokens)[-1].argsort(descending=True).tolist()
        tokens.append(
            next(
                x
                for x in ranking
                if x > 1 and (*tokens[len(tokens) + 1 - ngram_size :], x) not in ngrams
            )
        )
    return tokens[-count:]


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_sliding_window_generation_equals_a_plain_loop(engine, create_random_model):
    model, plain = reference.load_pair(create_random_model(), engine=engine)
    prompts = [corpora.make_letters(count, count) for count in (2, 19)]
    outputs = model.generate_ids(prompts, 24, **GREEDY, min_tokens=24, no_repeat_ngram_size=2)
    for prompt, ids in zip(prompts, outputs, strict=True):
        tokens = [1, *model.vocabulary.encode(prompt)]
        assert ids == extend_greedily(
            lambda x: reference.compute_windowed_log_probs(plain, x, 16, 8), tokens, 24, 2
        )


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_local_attention_generates_past_the_length_in_one_call(engine, create_random_model):
    model, plain = reference.load_pair(create_random_model(**LOCAL), engine=engine)
    prompt, options = (
        corpora.make_letters(20),
        GREEDY | {"min_tokens": 30, "no_repeat_ngram_size": 3},
    )
    expected = extend_greedily(plain.log_probs, [1, *model.vocabulary.encode(prompt)], 30, 3)
    with mock.patch.object(
        BatchRunner, "run_rows", autospec=True, side_effect=BatchRunner.run_rows
    ) as spy:
        assert model.generate_ids([prompt], 30, **options) == [expected]
    assert spy.call_count == 1


def test_rounds_do_not_change_a_sample(create_random_model):
    model = mtf_embed.load(create_random_model(**LOCAL))
    options = {"max_tokens": 30, "min_tokens": 20, "seed": 1}
    generator = model.create_generator(**options)
    generations = generator.start([model.encoder.convert_prompt("", [3, 4])] * 2)
    for _ in range(10):
        generator.run_round(generations, 3)
    assert [x.new_ids for x in generations] == model.generate_ids(["a b"] * 2, **options)
    assert generations[0].new_ids != generations[1].new_ids


@pytest.mark.parametrize("engine", ["placement", "xla"])
def test_stop_string_ends_the_output_with_its_token(engine, language_model_dir, caplog):
    model = mtf_embed.load(language_model_dir, engine=engine)
    prompts = ["the old cat", "the old dog", "the old cow"]
    for options in {"temperature": 0}, {"beam_size": 2}:
        outputs = model.generate(prompts, **options, stop_strings=["eow", "dog b"])
        assert outputs == ["meows", "barks", "moos."]
    assert "stopped at" not in caplog.text


def test_hypotheses_are_ranked_and_have_the_scores_of_their_texts(create_random_model):
    model = mtf_embed.load(create_random_model(), length_penalty=0.0)
    for prompt, hypotheses in zip(
        ["a", "b c"], model.generate_hypotheses(["a", "b c"], 5, 4, max_tokens=3), strict=True
    ):
        texts, log_probs = ([x[name] for x in hypotheses] for name in ("text", "log_prob"))
        assert len(set(texts)) == 4 and log_probs == sorted(log_probs, reverse=True)
        expected = [model.score([x], prompt, len(x.split()) < 3)[0]["log_prob"] for x in texts]
        assert log_probs == pytest.approx(expected, abs=1e-4)
        assert model.generate([prompt], 3, beam_size=5) == texts[:1]


def test_beam_search_after_a_long_prompt_keeps_its_end(create_random_model, caplog):
    model, prompt = mtf_embed.load(create_random_model()), corpora.make_letters(40)
    ((best, _),) = model.generate_hypotheses([prompt], 2, max_tokens=99, min_tokens=99)
    assert len(best["text"].split()) == 9
    assert "stopped at the model's sequence_length" in caplog.text


def test_seq2seq_prompt_past_the_length_is_refused(translator):
    with pytest.raises(mtf_embed.UsageError, match="Text 2: 17 tokens, but sequence_length is 16"):
        translator.generate(["one", "one " * 16])
    with pytest.raises(mtf_embed.UsageError, match="target_prefix has 17 tokens"):
        translator.generate(["one"], target_prefix="eins " * 16)


def test_hypotheses_rank_by_the_length_penalty(create_random_model):
    model = mtf_embed.load(create_random_model(), length_penalty=2.0)
    (hypotheses,) = model.generate_hypotheses(["a"], 600, max_tokens=3)
    lengths = [min(len(x["text"].split()) + 1, 3) for x in hypotheses]
    scores = [x["log_prob"] / ((5 + n) / 6) ** 2 for x, n in zip(hypotheses, lengths, strict=True)]
    assert len(set(lengths)) > 1
    assert scores == pytest.approx(sorted(scores, reverse=True), abs=1e-5)


def test_end_token_may_follow_min_tokens(language_model):
    exact, longer = (
        language_model.generate_ids(["the old cat"], min_tokens=x, temperature=0)[0] for x in (2, 3)
    )
    assert exact.index(1) == 2 and 1 not in longer[:3]
