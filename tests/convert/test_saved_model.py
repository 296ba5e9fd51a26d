import json
import subprocess
import sys

import numpy as np
import pytest

import mtf_embed
from tests import corpora

SERVER = """
import json, sys
sys.modules["mtf_embed"] = sys.modules["mesh_tensorflow"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
for name, inputs in json.load(sys.stdin):
    outputs = model.signatures[name](**{k: tf.constant(v) for k, v in inputs.items()})
    print(json.dumps({k: v.numpy().tolist() for k, v in outputs.items()}))
"""
NEUTRAL = {"max_tokens": 8, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "seed": 5}
SAMPLING = [
    {"temperature": 0.0},
    {"temperature": 3.0},
    {"temperature": 3.0, "top_k": 4, "top_p": 0.9},
]


def pad_rows(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


def strip_padding(rows):
    return [[x for x in row if x] for row in rows]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("language_model", ["the old cat meows.", "the", "the young"]),
        ("translator", [("one two", "eins zwei"), ("five", "drei"), ("four one two", "")]),
    ],
)
def test_export_alone_gives_the_loaded_models_results(name, texts, request, tmp_path):
    model, directory = (request.getfixturevalue(x) for x in (name, f"{name}_dir"))
    path = mtf_embed.export(directory, tmp_path / "export", beam_size=2, mesh_shape="model:2")
    requests, expected = [], []
    for batch in texts[:1], texts:
        columns = list(zip(*batch, strict=True)) if model.config.encoder_layers else [batch]
        ids = [pad_rows(list(map(model.vocabulary.encode, column))) for column in columns]
        requests += [
            ("score", dict(zip(["source_ids", "ids"][-len(ids) :], ids, strict=True))),
            ("beam_search", {"ids": ids[0], "max_tokens": 8}),
            *(("generate", NEUTRAL | options | {"ids": ids[0]}) for options in SAMPLING),
        ]
        expected += [model.score(batch), model.generate_ids(columns[0], 8, beam_size=2)]
        expected += [model.generate_ids(columns[0], **NEUTRAL | options) for options in SAMPLING]
    served = subprocess.check_output(
        [sys.executable, "-c", SERVER, path], input=json.dumps(requests), text=True
    )
    for outputs, expected_outputs in zip(
        map(json.loads, served.splitlines()), expected, strict=True
    ):
        if "ids" in outputs:
            assert strip_padding(outputs["ids"]) == expected_outputs
        else:
            values = pad_rows([score["token_log_probs"] for score in expected_outputs])
            np.testing.assert_allclose(outputs["token_log_probs"], values, atol=1e-5)
            np.testing.assert_allclose(outputs["log_prob"], np.sum(values, 1), atol=1e-4)
    assert (tmp_path / "export/vocabulary.txt").read_bytes() == model.vocabulary.serialize()


def test_export_overwrites_nothing(language_model_dir, tmp_path):
    corpora.write(tmp_path / "mine", ["mine"])
    with pytest.raises(mtf_embed.UsageError, match="is not empty"):
        mtf_embed.export(language_model_dir, tmp_path)
