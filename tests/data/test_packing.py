import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_embed import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.packing import assign_rows


def count_first_fit_rows(lengths, capacity):
    totals = []
    for example in sorted(lengths.T, key=max, reverse=True):
        total = next((x for x in totals if max(x + example) <= capacity), None)
        if total is None:
            totals.append(example.copy())
        else:
            total += example
    return len(totals)


@settings(max_examples=100)
@given(st.integers(1, 2), st.integers(1, 600), st.integers(1, 20), st.integers(0, 99))
def test_rows_are_neither_empty_nor_overfull(sequence_count, example_count, capacity, seed):
    lengths = np.random.default_rng(seed).integers(1, capacity + 1, [sequence_count, example_count])
    rows = assign_rows(lengths, capacity)
    for sequence in lengths:
        totals = np.bincount(rows, sequence)
        assert 1 <= totals.min() <= totals.max() <= capacity


@pytest.mark.parametrize(("example_count", "tolerance"), [(150, 0), (1500, 0.025)])
def test_sorted_corpus_packs_like_first_fit_over_all_of_it(example_count, tolerance):
    rng = np.random.default_rng(0)
    lengths = np.sort(rng.integers(5, 30, example_count)) + rng.integers(0, 5, [2, example_count])
    expected = count_first_fit_rows(lengths, 64)
    assert assign_rows(lengths, 64).max() + 1 == pytest.approx(expected, rel=tolerance, abs=0)


def test_each_token_of_short_and_long_lines_is_scored_once():
    lengths = np.random.default_rng(0).integers(1, 20, 500)
    ids = np.arange(3, 3 + lengths.sum())
    ids[lengths.cumsum() - 1] = 1
    rows = get_converter(Config(sequence_length=8, pack_lines=True)).make_rows(ids, stride=3)
    targets = [rows[index]["targets"] for index in range(len(rows))]
    assert max(map(len, targets)) == 8
    assert sorted(x for x in np.concatenate(targets) if x > 0) == sorted(ids)
