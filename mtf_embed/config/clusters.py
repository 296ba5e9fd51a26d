"""How a vocabulary is cut into clusters: their specification, and a planner that picks one."""

import dataclasses
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_embed.errors import UsageError, make_unknown_name_error

ClusterSpec = Mapping[str, Any]

# The embeddings' names. A model with tied embeddings has only the first.
INPUT_EMBEDDING, OUTPUT_EMBEDDING = "embedding", "softmax"
_KEYS = ("token_count", "embedding_size", "length_projection_factor")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The ids from `start` up to `stop`, with vectors of `width` numbers."""

    start: int
    stop: int
    width: int
    length_projection_factor: float = 1.0

    @property
    def size(self) -> int:
        return self.stop - self.start


def parse_clusters(
    specs: Sequence[ClusterSpec], vocab_size: int, d_model: int, vocab_divisor: int = 1
) -> list[Cluster]:
    """Checks a user's list of dicts and gives each cluster its ids."""
    if not isinstance(specs, Sequence) or not all(isinstance(s, Mapping) for s in specs):
        raise UsageError(f"clusters must be a list of dicts with a token_count, not {specs!r}.")
    clusters: list[Cluster] = []
    start = 0
    for index, spec in enumerate(specs):
        for key in spec.keys() - _KEYS:
            raise make_unknown_name_error(f"key in cluster {index}:", str(key), _KEYS)
        count = _require_positive_int(index, "token_count", spec.get("token_count"))
        width = _require_positive_int(index, "embedding_size", spec.get("embedding_size", d_model))
        factor = spec.get("length_projection_factor", 1)
        if not isinstance(factor, numbers.Real) or not 0 < float(factor) <= 1:
            raise UsageError(
                f"length_projection_factor of cluster {index} must be in (0, 1], not {factor!r}."
            )
        if index == 0 and factor != 1:
            _log.warning("length_projection_factor has no effect on the head: every token uses it.")
        clusters.append(Cluster(start, start + count, width, float(factor) if index else 1.0))
        start += count
    if vocab_size not in (start, start + -start % vocab_divisor):
        raise UsageError(
            f"The clusters' token_count values {[c.size for c in clusters]} sum to {start}, "
            f"but the vocabulary has {vocab_size} ids."
        )
    return clusters


def _require_positive_int(index: int, key: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) <= 0:
        raise UsageError(f"{key} of cluster {index} must be a positive integer, not {value!r}.")
    return int(value)


class TableNames(NamedTuple):
    rows: str
    projection: str | None  # A table that is as wide as the model has none.


def list_table_names(name: str, widths: Sequence[int], d_model: int) -> list[TableNames]:
    """Upstream's names for the variables of the embedding `name`, whose clusters have `widths`."""
    names: list[TableNames] = []
    for index, width in enumerate(widths):
        stem = f"{name}_{index}"
        if width != d_model:
            names.append(TableNames(f"{stem}1", f"{stem}2"))
        else:  # Cluster 11's usual name is also that of a narrow cluster 1's table.
            names.append(TableNames(stem + "_wide" * any(stem in pair for pair in names), None))
    return names


def compute_token_fractions(clusters: Sequence[Cluster], counts: np.ndarray) -> list[float]:
    """The fraction of a corpus's tokens that falls in each cluster."""
    return [float(counts[c.start : c.stop].sum() / max(counts.sum(), 1)) for c in clusters]


def describe_clusters(clusters: Sequence[Cluster], fractions: Sequence[float] | None) -> list[str]:
    return [
        f"ids {c.start:,}-{c.stop - 1:,}, width {c.width}"
        + (f", {fractions[index]:.1%} of tokens" if fractions else "")
        for index, c in enumerate(clusters)
    ]


def warn_if_unsorted(clusters: Sequence[Cluster], counts: np.ndarray) -> None:
    """Frequent ids in a tail give right results, but slowly and through narrow vectors."""
    frequency = [counts[c.start : c.stop].mean() for c in clusters]
    if frequency != sorted(frequency, reverse=True):
        _log.warning(
            "The ids are not in order of falling frequency, which makes the adaptive softmax "
            "slow. Clusters: %s",
            "; ".join(describe_clusters(clusters, compute_token_fractions(clusters, counts))),
        )


def make_standard_clusters(vocab_size: int, d_model: int) -> list[dict[str, int]]:
    """For ids in order of frequency whose counts are unknown. Checkpoints rely on this rule."""
    stops = [stop for stop in (4096, 16384, 65536) if 2 * stop <= vocab_size] + [vocab_size]
    return [
        {"token_count": int(count), "embedding_size": max(d_model >> index, min(d_model, 32))}
        for index, count in enumerate(np.diff(stops, prepend=0))
    ]


class CostModel(NamedTuple):
    """A device's costs, in multiply-adds of the forward pass."""

    exponential: float  # For each logit: its exponential and its memory traffic.
    min_tokens: int  # A matmul with fewer tokens is bound by reading the table.
    cluster: float  # For each step: routing and launching one more cluster.
    update: float  # For each step and parameter: the optimizer's memory traffic.


# The accelerators' come from the ratios of their peak rates, and have not been measured.
COST_MODELS = {
    "cpu": CostModel(16, 32, 3e7, 80),
    "gpu": CostModel(128, 128, 5e9, 1000),
    "tpu": CostModel(256, 256, 5e9, 1000),
}
# A smaller head or narrower tails would save little beside the layers, and cost perplexity.
MIN_HEAD_SIZE = 2048
MIN_WIDTH = 32
MAX_CLUSTERS = 5
_CANDIDATE_CUTOFF_COUNT = 200


def get_planned_width(index: int, d_model: int) -> int:
    return max(d_model >> index, min(d_model, MIN_WIDTH))


def estimate_cluster_cost(
    index: int, size: Any, fraction: Any, d_model: int, batch_tokens: int, platform: str = "cpu"
) -> Any:
    """The cost per token of cluster `index`, which holds `fraction` of the tokens."""
    width, costs = get_planned_width(index, d_model), COST_MODELS[platform]
    tokens = np.maximum(fraction, costs.min_tokens / batch_tokens) if index else 1
    table = size * (tokens * (width + costs.exponential) + width * costs.update / batch_tokens)
    head_row_and_projection = d_model * (1 + width)
    return table + (head_row_and_projection + costs.cluster / batch_tokens if index else 0)


def plan_clusters(
    counts: np.ndarray, d_model: int, batch_tokens: int, platform: str = "cpu"
) -> list[dict[str, int]]:
    """The cheapest clusters for ids with these counts, after Grave et al. (2017).

    Each tail is half as wide as the one before. The cuts are found by dynamic programming.
    """
    vocab_size = len(counts)
    grid = np.geomspace(min(MIN_HEAD_SIZE, vocab_size), vocab_size, _CANDIDATE_CUTOFF_COUNT)
    cutoffs = np.unique(np.minimum(np.ceil(grid / 64 - 1e-9).astype(int) * 64, vocab_size))
    cumulative_fractions = np.cumsum(counts)[cutoffs - 1] / max(counts.sum(), 1)
    size, fraction = (
        cutoffs - cutoffs[:, None],
        cumulative_fractions - cumulative_fractions[:, None],
    )

    # cost[j] and path[j]: the best clusters so far that end at cuts[j].
    cost = estimate_cluster_cost(0, cutoffs, 1.0, d_model, batch_tokens, platform)
    path = [[int(cutoff)] for cutoff in cutoffs]
    finished = [(cost[-1], path[-1])]
    for index in range(1, MAX_CLUSTERS):
        added = estimate_cluster_cost(index, size, fraction, d_model, batch_tokens, platform)
        extended = np.where(size > 0, cost[:, None] + added, np.inf)
        cost = extended.min(0)
        path = [
            [*path[i], int(cutoff)] for i, cutoff in zip(extended.argmin(0), cutoffs, strict=True)
        ]
        finished.append((cost[-1], path[-1]))
    _, stops = min(finished)
    return [
        {"token_count": int(count), "embedding_size": get_planned_width(index, d_model)}
        for index, count in enumerate(np.diff(stops, prepend=0))
    ]
