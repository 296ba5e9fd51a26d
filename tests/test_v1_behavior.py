"""t5-style programs call `tf.disable_v2_behavior()`, which must change none of our results."""

import json
import subprocess
import sys

import pytest

import mtf_embed
from tests import corpora

SETTINGS = corpora.TINY | {
    "decoder_layers": ["att", "local_att", "compressed_att", "moe"],
    # Large enough for the fused loss and layers, which then stand inside the microbatch loop.
    "clusters": [{"token_count": 1100}, {"token_count": 103, "embedding_size": 4}],
    "batch_size": 256,
    "tokens_per_microbatch_per_replica": 2048,
}
PROGRAM = """
import json, sys
import tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
from tests.test_v1_behavior import compute_results
print(json.dumps(compute_results(*sys.argv[1:])))
"""


def compute_results(directory, corpus):
    loss = mtf_embed.train(directory, corpus, **SETTINGS, steps=2)["loss"]
    model, prompts = mtf_embed.load(directory), ["w1", "w2 w3 w4"]
    outputs = [model.generate_ids(prompts, **x) for x in ({"seed": 1}, {"beam_size": 2})]
    on_xla = mtf_embed.load(directory, engine="xla").score(prompts)[1]["log_prob"]
    return {"loss": loss + on_xla, "outputs": outputs}


def test_training_and_decoding_give_the_same(tmp_path, request):
    corpus = corpora.write(tmp_path / "words.txt", [f"w{i}" for i in range(1200)])
    command = [sys.executable, "-c", PROGRAM, tmp_path / "v1", corpus]
    printed = subprocess.check_output(command, cwd=request.config.rootpath)
    actual, expected = json.loads(printed), compute_results(tmp_path / "v2", corpus)
    assert actual["outputs"] == expected["outputs"]
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)
