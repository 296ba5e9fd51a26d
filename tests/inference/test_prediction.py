import json
from unittest import mock

import numpy as np
import pytest

from mtf_embed.cli.main import run
from mtf_embed.inference import prediction
from tests import corpora, reference

TOKENS = ["<pad>", "<eos>", "<unk>", *corpora.LETTERS]
EVERY_CACHE = {
    "decoder_layers": ["att", "local_att", "compressed_att", "drd"],
    "local_attention_window_size": 3,
}


def assert_top_k(predictions, log_probs, k):
    ids = (log_probs[1:].argsort(descending=True)[:k] + 1).tolist()
    assert [x["token"] for x in predictions] == [TOKENS[id_] for id_ in ids]
    np.testing.assert_allclose(
        [x["log_prob"] for x in predictions], log_probs[ids].detach(), atol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"mesh_shape": "batch:2,model:2"}, {"engine": "xla", "mesh_shape": "model:2"}],
    ids=str,
)
def test_growing_context_reuses_its_cache_and_equals_the_full_distribution(
    options, create_random_model
):
    model, plain = reference.load_pair(create_random_model(**EVERY_CACHE), **options)
    words = corpora.make_letters(21).split()
    expected = reference.compute_windowed_log_probs(plain, [1, *map(TOKENS.index, words)], 16, 8)
    counts = [0, 1, 2, 2, 5, 6, 4, 15, 16, 17, 21]
    with mock.patch.object(model._engine, "get_compiled", wraps=model._engine.get_compiled) as spy:
        for count in counts:
            assert_top_k(
                *model.predict_next_tokens([" ".join(words[:count])], 5), expected[count], 5
            )
    # The first call, the shorter context, and the second window.
    assert sum(str(call.args[0]).startswith("prefill") for call in spy.call_args_list) == 3
    for count, row in zip(
        counts, model.predict_next_tokens([" ".join(words[:x]) for x in counts], 99), strict=True
    ):
        assert_top_k(row, expected[count], 17)


def test_long_extension_is_read_in_one_pass(create_random_model, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_EXTENSION", 2)
    model, plain = reference.load_pair(create_random_model(**EVERY_CACHE))
    for text in "a", "a b c d":
        assert_top_k(
            *model.predict_next_tokens([text]),
            plain.log_probs([1, *model.vocabulary.encode(text)])[-1],
            10,
        )
    assert not any(str(step).startswith("extend") for step in model._engine._compiled_steps)


def test_encoder_decoder_predicts_after_a_target_prefix(create_random_model):
    model, plain = reference.load_pair(
        create_random_model(encoder_layers=["att"], decoder_layers=["att", "enc_att"])
    )
    for source, target in ("a b", ""), ("a b", "c"), ("a d", "c e"):
        inputs = [0, *model.vocabulary.encode(target)], [*model.vocabulary.encode(source), 1]
        assert_top_k(
            *model.predict_next_tokens([(source, target)], 3), plain.log_probs(*inputs)[-1], 3
        )


def test_prefix_keeps_the_matching_tokens_with_their_log_probs(language_model, language_model_dir):
    (everything,) = language_model.predict_next_tokens(["the old"], 99)
    for prefix in "c", "o", "meows", "z", "<":
        expected = [x for x in everything if x["token"].startswith(prefix) and prefix != "<"][:2]
        (actual,) = language_model.predict_next_tokens(["the old"], 2, prefix)
        assert [x["token"] for x in actual] == [x["token"] for x in expected]
        assert [x["log_prob"] for x in actual] == pytest.approx(
            [x["log_prob"] for x in expected], 1e-5
        )
    (line,) = run(
        ["predict", f"--model_dir={language_model_dir}", "--prompt=the old", "--prefix=c"]
    )
    assert [x["token"] for x in json.loads(line)] == ["cat", "cow"]
