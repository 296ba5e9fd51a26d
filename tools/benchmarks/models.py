"""Model directories with random weights that behave as trained ones do."""

import pathlib
from collections.abc import Callable, Iterable

import numpy as np

from mtf_embed.special_tokens import FIRST_ORDINARY_ID
from tools.benchmarks.shapes import Settings, get_token_counts

BEAMS = 4
_CONSTANT = 100.0


def bias_weights_to_zipf(
    weights: dict[str, np.ndarray], counts: list[int], tail_fraction: float = 1.0
) -> None:
    """To a Zipf distribution with `tail_fraction` of the tails' usual mass, and no line ends.

    Left alone, the weights would never pick a tail. So every input vector has a large feature 0
    that no layer changes, which turns the head's column 0 into a bias.
    """
    for name, value in weights.items():
        if name.endswith(("/o", "/wo")):
            value[0] = 0
    for tail in range(1, len(counts)):
        weights[f"embedding_{tail}1"][:, 0] = 1
        weights[f"embedding_{tail}2"][:, 0] = 0
        weights[f"embedding_{tail}2"][0, 0] = _CONSTANT
    ranks = np.arange(1, sum(counts) - FIRST_ORDINARY_ID + 1)
    mass = np.concatenate([[1e-20] * FIRST_ORDINARY_ID, 1 / ranks])
    head, *tails = np.split(mass, np.cumsum(counts[:-1]))
    tail_mass = [x.sum() * tail_fraction for x in tails]
    weights["embedding_0"][:, 0] = _CONSTANT + np.log([*head, *tail_mass])


def format_ids(ids: Iterable[int]) -> str:
    """The text that `write_model`'s vocabulary encodes as `ids`."""
    return " ".join(f"w{id_}" for id_ in ids)


def write_model(
    directory: pathlib.Path, settings: Settings, tail_fraction: float = 1.0, has_export: bool = True
) -> None:
    """With `bias_weights_to_zipf`."""
    import mtf_embed
    from mtf_embed.storage.checkpoints import read_weights, write_arrays

    counts = get_token_counts(settings)
    directory.mkdir()
    words = range(FIRST_ORDINARY_ID, sum(counts))
    (path := directory / "words.txt").write_text("\n".join(f"w{i}" for i in words))
    mtf_embed.train(directory, path, steps=0, vocabulary_file=path, **settings)
    weights = read_weights(directory / "checkpoints")
    bias_weights_to_zipf(weights, counts, tail_fraction)
    write_arrays(directory / "checkpoints", weights)
    np.savez(directory / "weights.npz", **weights)
    if has_export:
        mtf_embed.export(directory, directory / "export", beam_size=BEAMS)


def load_signature(directory: pathlib.Path, signature: str) -> Callable[..., np.ndarray]:
    """A signature of the export, as a function of arrays and numbers."""
    from mtf_embed.compat import tf2

    model = tf2.saved_model.load(str(directory / "export"))
    output = "log_prob" if signature == "score" else "ids"

    def call(**inputs: object) -> np.ndarray:
        to_tensors = {name: tf2.constant(value) for name, value in inputs.items()}
        return model.signatures[signature](**to_tensors)[output].numpy()

    return call
