"""The models that the benchmarks share, and their tokens."""

from typing import Any

import numpy as np

Settings = dict[str, Any]

D_MODEL = 512
COUNTS, WIDTHS = [20_000, 40_000, 207_735], [512, 128, 32]
VOCABULARY = sum(COUNTS)
CLUSTERS = [{"token_count": n, "embedding_size": w} for n, w in zip(COUNTS, WIDTHS, strict=True)]
MODEL = {
    "d_model": D_MODEL,
    "d_ff": 2048,
    "num_heads": 8,
    "d_kv": 64,
    "decoder_layers": ["att", "drd"] * 6,
    "clusters": CLUSTERS,
    "sequence_length": 256,
    "batch_size": 8,
    "dropout_rate": 0.0,
    "optimizer": "adam",  # The peers' step has neither Muon nor averaging.
    "average_weights": False,
}
SMALL = MODEL | {
    "d_model": 128,
    "d_ff": 512,
    "num_heads": 2,
    "decoder_layers": ["att", "drd"] * 2,
    "clusters": [{"token_count": 2000}, {"token_count": 8000, "embedding_size": 32}],
    "sequence_length": 64,
    "batch_size": 16,
}
SIZES = {"small": SMALL, "large": MODEL}


def get_token_counts(settings: Settings) -> list[int]:
    return [cluster["token_count"] for cluster in settings["clusters"]]


def sample_zipf_ids(shape: list[int], vocabulary: int = VOCABULARY, first: int = 1) -> np.ndarray:
    weights = 1 / np.arange(1, vocabulary - first + 1)
    ids = np.random.default_rng(0).choice(len(weights), shape, p=weights / weights.sum())
    return (ids + first).astype(np.int32)


def make_tables() -> dict[str, np.ndarray]:
    """The adaptive softmax's weights, the same for every implementation."""
    rng = np.random.default_rng(1)
    arrays = {"embedding_0": rng.standard_normal([COUNTS[0] + 2, D_MODEL], np.float32)}
    for index in 1, 2:
        width = WIDTHS[index]
        for part, shape in (1, [COUNTS[index], width]), (2, [width, D_MODEL]):
            arrays[f"embedding_{index}{part}"] = (
                rng.standard_normal(shape, np.float32) * width**-0.25
            )
    return arrays


def sample_zipf_lines(count: int, vocabulary: int) -> list[str]:
    """Lines of 5 to 60 words, where the word of id 7 is "w7"."""
    lengths = np.random.default_rng(3).integers(5, 61, count)
    ids = np.split(sample_zipf_ids([lengths.sum()], vocabulary, first=3), np.cumsum(lengths[:-1]))
    return [" ".join(f"w{i}" for i in line.tolist()) for line in ids]
