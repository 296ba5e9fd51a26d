"""Whole searches against plain ones over the reference model."""

import numpy as np
import pytest

from tests import reference
from tests.harness import VOCAB, Harness, make_config

PROMPTS = [[3, 9], [4], [10, 5, 6, 2], [8], [7, 7, 3]]
MODELS = {
    "language model": {"decoder_layers": ["local_att", "compressed_att", "att", "drd"]},
    "encoder-decoder": {"encoder_layers": ["att"], "decoder_layers": ["att", "enc_att"]},
}
STEPS = 6


def run_reference_beam_search(model, prompt, beams, penalty):
    def extensions(score, ids):
        inputs = ([0, *ids], [*prompt, 1]) if model.config.encoder_layers else ([1, *prompt, *ids],)
        log_probs = model.log_probs(*inputs)[-1].tolist()
        return [(score + log_probs[id_], [*ids, id_]) for id_ in range(1, VOCAB)]

    live, finished = [(0.0, [])], []
    for length in range(1, STEPS + 1):
        divisor = ((5 + length) / 6) ** penalty
        ranked = sorted((x for hypothesis in live for x in extensions(*hypothesis)), reverse=True)
        finished += [(s / divisor, x) for s, x in ranked[:beams] if x[-1] == 1 or length == STEPS]
        live = [(score, ids) for score, ids in ranked if ids[-1] != 1][:beams]
        if len(finished) >= beams and live[0][0] / divisor <= max(finished)[0]:
            break
    return max(finished)[1]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("beams", "penalty"), [(1, 0.0), (3, 0.0), (4, 2.0)])
def test_batched_beam_search_equals_reference(kind, beams, penalty):
    harness = Harness(make_config(**MODELS[kind], length_penalty=penalty))
    model = reference.Transformer(harness.config, harness.weights)
    actual = harness.make_generator(beam_size=beams, temperature=0)(PROMPTS, STEPS)
    assert actual == [
        run_reference_beam_search(model, prompt, beams, penalty) for prompt in PROMPTS
    ]


def test_prompts_sample_does_not_depend_on_its_batch():
    generate = Harness(make_config(**MODELS["language model"])).make_generator()
    assert generate(PROMPTS) == [generate([prompt])[0] for prompt in PROMPTS]


def test_repeats_of_a_prompt_follow_the_models_distribution():
    harness = Harness(make_config(decoder_layers=["att"], batch_size=1000))
    expected = reference.Transformer(harness.config, harness.weights).log_probs([1, 4])[-1, 1:]
    ids = np.ravel(harness.make_generator()([[4]] * 4000, 1))
    fractions = np.bincount(ids, minlength=VOCAB)[1:] / len(ids)
    np.testing.assert_allclose(fractions, expected.softmax(0).detach(), atol=0.02)
