import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed.config import clusters


def make_zipf_counts(size, power=1.0):
    return np.ceil(1e7 / np.arange(1, size + 1) ** power)


def compute_cost(stops, counts):
    bounds = itertools.pairwise([0, *stops])
    return sum(
        clusters.estimate_cluster_cost(index, b - a, counts[a:b].sum() / counts.sum(), 512, 2048)
        for index, (a, b) in enumerate(bounds)
    )


@given(st.integers(4, 500_000), st.floats(0, 2))
def test_plan_covers_the_vocabulary_and_never_costs_more_than_the_full_softmax(size, power):
    counts = make_zipf_counts(size, power)
    planned = clusters.parse_clusters(clusters.plan_clusters(counts, 512, 2048), size, 512)
    assert compute_cost([cluster.stop for cluster in planned], counts) <= compute_cost(
        [size], counts
    )


def test_plan_costs_no_more_than_a_grid_search():
    counts = make_zipf_counts(100_000)
    planned = np.cumsum([c["token_count"] for c in clusters.plan_clusters(counts, 512, 2048)])
    grid = [2048, 3000, 4500, 7000, 10_000, 15_000, 25_000, 40_000, 65_000]
    others = (x for tails in range(5) for x in itertools.combinations(grid, tails))
    assert compute_cost(planned, counts) <= min(
        compute_cost([*cuts, 100_000], counts) for cuts in others
    )


def test_small_vocabulary_gets_the_full_softmax():
    assert clusters.plan_clusters(make_zipf_counts(500), 64, 256) == [
        {"token_count": 500, "embedding_size": 64}
    ]


@pytest.mark.parametrize("counts", [[1, 1, 1, 2, 2, 2, 5, 6], [6, 5, 2, 2, 2, 1, 1, 1]])
def test_unsorted_ids_log_each_cluster_fraction(counts, caplog):
    parsed = clusters.parse_clusters([{"token_count": n} for n in (3, 3, 2)], 8, 4)
    clusters.warn_if_unsorted(parsed, np.array(counts))
    is_reversed = counts[0] < counts[-1]
    assert all(share in caplog.text for share in ("15.0%", "30.0%", "55.0%")) == is_reversed
    assert len(caplog.records) == is_reversed


def test_each_tail_is_half_as_wide_as_the_cluster_before():
    planned = clusters.plan_clusters(make_zipf_counts(800_000), 256, 2048)
    assert [x["embedding_size"] for x in planned] == [256, 128, 64, 32, 32][: len(planned)]
    assert len(planned) > 2


def test_accelerators_get_fewer_clusters_than_a_cpu():
    counts = make_zipf_counts(50_000)
    cpu, gpu, tpu = (clusters.plan_clusters(counts, 256, 2048, x) for x in ("cpu", "gpu", "tpu"))
    assert len(cpu) > max(len(gpu), len(tpu))
