"""Trains, evaluates and decodes small models of every layer, to compare two engines or devices."""

import itertools
import json
import pathlib
from typing import Any

import numpy as np

import mtf_embed
from mtf_embed.storage.checkpoints import read_weights

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
STEPS, BEAM_SIZE = 4, 2

_SMALL = {"d_model": 64, "d_ff": 128, "num_heads": 2, "d_kv": 32, "num_experts": 4}
_SMALL |= {"sequence_length": 64, "batch_size": 4, "local_attention_window_size": 16}
_SMALL |= {"vocabulary_size": 500, "warmup_steps": 0, "dropout_start_epoch": 0}
_SMALL["learning_rate"] = 0.002  # Larger steps would amplify the rounding that is compared.
_SMALL["clusters"] = [{"token_count": 100}, {"token_count": 400, "embedding_size": 16}]
MODELS: dict[str, dict[str, Any]] = {
    "decoder": _SMALL | {"decoder_layers": ["att", "local_att", "compressed_att", "drd", "moe"]},
    "encoder_decoder": _SMALL
    | {
        "encoder_layers": ["att", "gated_gelu"],
        "decoder_layers": ["att", "enc_att"],
        "positions": "relative",
        "label_smoothing": 0.1,
        "optimizer": "adafactor",
    },
}


def write_corpus(text_file: pathlib.Path, path: pathlib.Path) -> None:
    """JSON Lines with a field for each kind of model, from the first lines of `text_file`."""
    with open(text_file, encoding="utf-8") as file:
        texts = [line.strip()[:56] for line in itertools.islice(file, 600) if line.strip()]
    records = ({"text": x, "input": x[:28], "target": x[28:]} for x in texts)
    path.write_text("\n".join(map(json.dumps, records)))


def run_model(
    name: str, corpus: pathlib.Path, directory: pathlib.Path, **options: Any
) -> dict[str, Any]:
    """`options` choose the engine and the activation type."""
    loss = mtf_embed.train(directory, corpus, **MODELS[name], **options, steps=STEPS)["loss"]
    model, prompts = mtf_embed.load(directory, **options), ["the", "a word", "of", "to be"]
    ids = [
        model.generate_ids(prompts, 8, **x)
        for x in ({"temperature": 1.0, "seed": 0}, {"beam_size": BEAM_SIZE})
    ]
    return {"losses": [loss, model.evaluate(corpus)["loss"]], "ids": ids}


def is_resume_exact(
    name: str, corpus: pathlib.Path, directory: pathlib.Path, **options: Any
) -> bool:
    """Whether a run in two parts ends with the weights that `run_model` left in `directory`."""
    resumed = directory.with_name(f"{directory.name}_resumed")
    for steps in STEPS // 2, STEPS:
        mtf_embed.train(resumed, corpus, **MODELS[name], **options, steps=steps)
    expected, actual = (read_weights(x / "checkpoints") for x in (directory, resumed))
    return all(np.array_equal(actual[key], expected[key]) for key in expected)
