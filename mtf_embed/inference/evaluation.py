"""The loss of a model on held-out rows."""

import math
from collections.abc import Iterator

import numpy as np

from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.held_out import HeldOut, count_unknown
from mtf_embed.data.rows import FeatureArrays
from mtf_embed.inference.batch_runner import BatchRunner

# "tokens", "loss" in nats a token and "perplexity". For text, also "bits_per_byte" and
# "unknown_count"; for images, "bits_per_dimension".
Evaluation = dict[str, float]


def evaluate_held_out(scorer: BatchRunner, data: HeldOut, config: Config) -> Evaluation:
    rows, tokens, unknown_count = data.rows, 0, 0

    def iterate_batches() -> Iterator[list[FeatureArrays]]:
        nonlocal tokens, unknown_count
        for start in range(0, len(rows), config.batch_size):
            batch = [rows[index] for index in range(len(rows))[start : start + config.batch_size]]
            targets = np.concatenate([row["targets"] for row in batch])
            tokens += int(np.sum(targets > 0))
            unknown_count += count_unknown(targets, data.unknown_ids, config.token_count)
            yield batch

    total = float(
        -sum(x["log_probs"].sum(dtype=np.float64) for x in scorer.run_batches(iterate_batches()))
    )
    loss = total / tokens
    evaluation = {"tokens": tokens, "loss": loss, "perplexity": math.exp(min(loss, 700))}
    return evaluation | get_converter(config).compute_metrics(
        loss, tokens, data.byte_count, unknown_count
    )
