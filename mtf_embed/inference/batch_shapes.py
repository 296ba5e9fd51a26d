"""Groups rows into batches: of any shape where shapes are dynamic, else of a few static ones."""

import bisect
import itertools
from collections.abc import Iterator

from mtf_embed.config.schema import Config
from mtf_embed.inference.prefix_trees import MAX_TREE_TOKENS
from mtf_embed.mesh.layout import Layout
from mtf_embed.steps.signatures import ReadStep, ScoreStep, Step

Shape = tuple[int, int]

# Padding costs decoding less: a step reads the weights whatever its cache holds.
MIN_SCORE_LENGTH, MIN_DECODE_LENGTH = 32, 128
_LENGTH_RATIO = 4
_MAX_PADDING = 0.1
TOP_K_ROW_COUNTS = 1, 128


def list_static_shapes(
    config: Config, layout: Layout, step: Step, layers_accept_any_shape: bool, min_length: int = 0
) -> list[Shape]:
    """In rising order. Each length comes with the fewest rows that the mesh allows, and a batch.

    Lengths past `sequence_length` are added until one reaches `min_length`.
    """
    is_scoring, min_rows = isinstance(step, ScoreStep), layout.get_shard_count("batch")
    max_rows, max_length = config.batch_size, config.sequence_length
    if not layers_accept_any_shape or (layout.get_shard_count("length") > 1 and is_scoring):
        return [(max_rows, max_length)]
    first = MIN_SCORE_LENGTH if is_scoring else MIN_DECODE_LENGTH
    if isinstance(step, ScoreStep) and step.is_tree:
        first, max_rows, max_length = MIN_DECODE_LENGTH, min_rows, MAX_TREE_TOKENS
    series = (first * _LENGTH_RATIO**power for power in itertools.count())
    lengths = [*itertools.takewhile(lambda length: 2 * length <= max_length, series), max_length]
    while lengths[-1] < min_length:
        lengths.append(lengths[-1] * _LENGTH_RATIO)
    shapes = []
    for length in lengths:
        rows = max_rows * (max_length // length if is_scoring else 1)
        counts = {min_rows} if isinstance(step, ReadStep) else {min_rows, rows}
        shapes += [(count, length) for count in sorted(counts)]
    return shapes


def split_static(lengths: list[int], shapes: list[Shape]) -> Iterator[tuple[slice, Shape]]:
    """Cuts rising `lengths` into batches, each with the smallest of `shapes` that holds it."""
    start = 0
    for length, group in itertools.groupby(shapes, lambda shape: shape[1]):
        counts, stop = [rows for rows, _ in group], bisect.bisect_right(lengths, length)
        for first in range(start, stop, counts[-1]):
            size = min(counts[-1], stop - first)
            yield slice(first, first + size), (counts[bisect.bisect_left(counts, size)], length)
        start = stop


def split_dynamic(lengths: list[int], rows: int, max_tokens: int) -> Iterator[slice]:
    """Cuts rising `lengths` into batches of `rows`, or of more where that adds little padding."""
    start, tokens = 0, 0
    for index, length in enumerate(lengths):
        padded, tokens = (index + 1 - start) * length, tokens + length
        if index - start >= rows and padded > min(max_tokens, tokens * (1 + _MAX_PADDING)):
            yield slice(start, index)
            start, tokens = index, length
    if lengths:
        yield slice(start, len(lengths))
